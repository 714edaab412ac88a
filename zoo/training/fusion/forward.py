"""The methods that take the place of a model's `forward` in training."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.pytorch_utils import Conv1D

from zoo import compat, ops
from zoo.errors import InputError, UnsupportedError
from zoo.inference.request import given_arguments, parameter_names
from zoo.inject.injection import Fallback
from zoo.ops.training import LazyLogits, lazy_logits, linear_cross_entropy, project
from zoo.parallel import exchanges
from zoo.parallel.layers import part_of
from zoo.parallel.trained_layers import TrainedPart
from zoo.training.fusion.call import compute_dtype, is_packed, read_call
from zoo.training.fusion.stack import run_stack, shared
from zoo.training.fusion.state import DeferredHead, Training, deferred_head, training_of
from zoo.training.pipeline.turn import Outline, current_turn, require_held

unread: ContextVar[list[weakref.ref[LazyLogits]] | None] = ContextVar("zoo_unread", default=None)
outer_positions: ContextVar[Tensor | None] = ContextVar("zoo_outer_positions", default=None)


def position_keeping_forward(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A model with no use for position_ids, such as BLOOM, drops them. They still mark the documents."""
    if training_of(model) is None:
        return original(model, *args, **kwargs)
    with compat.set_to(outer_positions, kwargs.get("position_ids")):
        return original(model, *args, **kwargs)


def backbone_forward(original: Callable[..., Any], backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (training := training_of(backbone)) is None:
        return original(backbone, *args, **kwargs)
    given = given_arguments(parameter_names(original), args, kwargs)
    position_ids = kwargs.get("position_ids", outer_positions.get())
    if position_ids is not None and "position_ids" not in parameter_names(original):
        given["position_ids"] = position_ids
    if turn := current_turn() if training.stages else None:
        require_held(*given.values())
    unembedded_on = training.layout.world.device if turn and turn.stage != 0 else None
    try:
        stack = training.backbones[id(backbone)].stack(backbone)
        call = read_call(stack, training.kernels, given, training.checkpointing == "selective", unembedded_on)
    except Fallback as reason:
        if turn:
            raise UnsupportedError(
                f"pp_size works on the fused blocks, and this call cannot be fused: {reason}. Change that."
            ) from None
        if is_packed(given):
            raise UnsupportedError(
                f"position_ids mark packed documents, which the original code might let attend to each other, and "
                f"this call cannot be fused: {reason}. Change that, or pad the documents instead."
            ) from None
        if training.layer_drop and backbone.training and torch.is_grad_enabled():
            raise UnsupportedError(
                f"progressive_layer_drop works on the fused blocks, and this call cannot be fused: {reason}. "
                "Change that, or switch it off."
            ) from None
        training.count(str(reason))
    else:
        call = shared(training, call)
        if turn:
            turn.begin(Outline.of(call.context.rows, call.hidden_states, call.router_logits, given))
        return run_stack(training, stack, call, training.layer_drop if backbone.training else None, turn)
    return original(backbone, *args, **kwargs)


def linear_forward(original: Callable[..., Tensor], layer: Any, /, x: Tensor) -> Tensor:
    """For a head, and for the layers inside an adapter."""
    training = training_of(layer)
    is_watched = compat.intercepting_mode(counts_dispatch_modes=False)
    is_plain = type(x) is Tensor and x.numel() and x.device == layer.weight.device and not is_watched
    if training is None or not is_plain or (dtype := compute_dtype(layer.weight)) not in ops.DTYPES:
        return original(layer, x)
    linear = ops.Linear(layer.weight.t() if isinstance(layer, Conv1D) else layer.weight, layer.bias)
    part = cast(TrainedPart | None, part_of(layer))
    if (head := deferred_head.get()) and layer is head.layer:
        linear = linear if head.weight is None else ops.Linear(head.weight, linear.bias)
        head.logits.append(lazy_logits(training.kernels, x.to(dtype), linear, part))
        return head.logits[-1]
    return project(training.kernels, x.to(dtype), [linear])[0]


def causal_forward(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With labels, the head puts its logits off, and the loss is made from what they would be made of."""
    if (training := training_of(model)) is None:
        return original(model, *args, **kwargs)
    if (dict(zip(parameter_names(original), args, strict=False)) | kwargs).get("labels") is None:
        return original(model, *args, **kwargs)
    if not compat.has_causal_loss(model):
        training.count("the model has a loss function of its own")
        return original(model, *args, **kwargs)
    token = deferred_head.set(head := DeferredHead(model.get_output_embeddings(), training.stages is None))
    try:
        with compat.loss_replaced(model, functools.partial(_causal_loss, training)):
            return original(model, *args, **kwargs)
    finally:
        deferred_head.reset(token)
        for source in filter(None, (logits.source for logits in head.logits)):
            source.is_open = False
        if (waiting := unread.get()) is not None and torch.is_grad_enabled():
            waiting += map(weakref.ref, head.logits)
        else:
            for logits in head.logits:
                logits.keep_weights()


@contextmanager
def dropping_outputs() -> Iterator[None]:
    """For a caller that keeps only the loss: logits that are gone by the end need no copy of the head."""
    waiting: list[weakref.ref[LazyLogits]] = []
    token = unread.set(waiting)
    try:
        yield
    finally:
        unread.reset(token)
        for logits in [reference() for reference in waiting]:
            if logits is not None:
                logits.keep_weights()


def _causal_loss(training: Training, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
    if not isinstance(logits, LazyLogits) or (source := logits.source) is None or logits.shape[-1] != vocab_size:
        training.count("the loss needs the full logits")
        return ForCausalLMLoss(logits, labels, vocab_size, **options)
    ignored, shifted = options.get("ignore_index", -100), options.get("shift_labels")
    if shifted is None and getattr(labels, "shape", None) != logits.shape[:-1]:
        found = tuple(labels.shape) if isinstance(labels, Tensor) else f"a {type(labels).__name__}"
        raise InputError(f"labels must be a tensor shaped like input_ids, {tuple(logits.shape[:-1])}, not {found}.")
    shifted = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored) if shifted is None else shifted
    shifted, divisor = shifted.flatten().to(logits.device), options.get("num_items_in_batch")
    divisor = divisor.to(logits.device) if isinstance(divisor, Tensor) else divisor
    layout, operands = training.layout, (source.kernels, source.x, source.head, shifted)
    part = layout.sequence.rank, layout.sequence.size
    loss = linear_cross_entropy(*operands, ignored, divisor, logits.shaping, source.vocabulary, part)
    for mesh in (layout.along("tensor") if source.vocabulary else None, layout.along("sequence")):
        if mesh is not None:
            loss = exchanges.all_reduce(loss, mesh).clone()  # a view would lose FSDP2's hook to `+=`
    return loss

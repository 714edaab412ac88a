"""Which weights of a model are quantized, and putting their codes in their place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zoo.compat.experts import DOWN, GATE_UP, are_plain
from zoo.compat.lora import base_of, is_adapter
from zoo.errors import InputError, UnsupportedError
from zoo.inject.match import Match, find_block_models, find_matches, join, parts_of
from zoo.inject.placement import memory_for_codes
from zoo.inject.swap import original_class
from zoo.ops import DTYPES
from zoo.ops.quantized import Quantized
from zoo.ops.quantized.making import quantize_rows
from zoo.policies.blocks.form import BlockPolicy
from zoo.policies.blocks.layers import LAYERS
from zoo.policies.decoder import DecoderPolicy, count_blocks
from zoo.policies.reader import Reader, is_linear
from zoo.policies.seq2seq import Seq2SeqPolicy


@dataclass(frozen=True)
class Scheme:
    layers: int  # the bits of linear layers and experts
    vocabulary: int  # of the head and the token table, whose errors reach the logits undamped


SCHEMES = {"int8": Scheme(layers=8, vocabulary=8), "int4": Scheme(layers=4, vocabulary=6)}


@dataclass(frozen=True)
class Planned:
    bits: int
    is_transposed: bool  # the parameter is [width, features], as a Conv1D's


GUARDED = "_zoo_guards_loading"
Found = Iterator[tuple[Tensor, Planned]]


def parse_scheme(value: object) -> str | None:
    if value is None or value is False:
        return None
    if not isinstance(value, str) or value not in SCHEMES:
        raise InputError(f"quantize cannot be {value!r}. Use {' or '.join(map(repr, SCHEMES))}, or leave it out.")
    return value


def schemes_in(model: Any) -> list[str]:
    """Of a module or a pipeline, whose parts may have been quantized one by one."""
    weights = (weight for part in parts_of(model).values() for weight in part.parameters())
    bits = {weight.bits for weight in weights if isinstance(weight, Quantized)}
    return [name for name, scheme in SCHEMES.items() if not bits.isdisjoint(astuple(scheme))]


def scheme_of(model: Any) -> str | None:
    if len(schemes := schemes_in(model)) > 1:
        raise InputError(f"Parts of this model are quantized to {' and to '.join(schemes)}. Pass one part at a time.")
    return next(iter(schemes), None)


def plan(model: nn.Module, scheme: str) -> dict[str, Planned]:
    """By parameter name, with all names of a tied one. It reads no weight, so they may be on the meta device."""
    planned = {id(weight): how for weight, how in _find(model, SCHEMES[scheme], {})}
    return {name: planned[id(x)] for name, x in model.named_parameters(remove_duplicate=False) if id(x) in planned}


def require_quantizable(model: Any, scheme: str) -> None:
    """`model` is a module or a pipeline."""
    if others := [name for name in schemes_in(model) if name != scheme]:
        raise InputError(
            f"This model is quantized to {others[0]} already, so quantize cannot be {scheme!r}. "
            "Leave it out, or start from the original weights."
        )
    reasons: dict[str, str] = {}
    if not [found for part in parts_of(model).values() for found in _find(part, SCHEMES[scheme], reasons)]:
        reason = next(iter(reasons.values()), "it holds no model that has a policy and linear layers")
        raise UnsupportedError(f"Nothing in {type(model).__name__} can be quantized: {reason}. Leave quantize out.")


def require_kernel_types(model: nn.Module, prefix: str) -> None:
    for name, weight in model.named_parameters(prefix):
        if isinstance(weight, Quantized) and weight.dtype not in DTYPES:
            raise UnsupportedError(f"{name} is {weight.dtype}. To quantize it, pass a dtype such as float32.")


@contextmanager
def quantized(model: nn.Module, scheme: str, device: torch.device, prefix: str = "") -> Iterator[None]:
    """Gives `model` its codes, on `device`. The old parameters are held until the end, and come back on an error."""
    planned, names = plan(model, scheme), dict(model.named_parameters())
    due = {name: x for name, x in names.items() if name in planned and not isinstance(x, Quantized)}
    if due:
        _require_merged(model)
    empty = memory_for_codes([(_rows(x, planned[name]).shape, planned[name].bits) for name, x in due.items()], device)
    codes = {id(x): _quantize(join(prefix, name), x, planned[name], device, empty) for name, x in due.items()}
    slots = [(module, name, x) for module in model.modules() for name, x in module.named_parameters("", False, False)]
    others = (x for x in (*names.values(), *model.buffers()) if due and id(x) not in codes)
    pinning = [(x, x.data) for x in others if _pins_memory(x)]
    try:
        for module, name, weight in slots:
            module.register_parameter(name, codes.get(id(weight), weight))
        for small, data in pinning:
            with torch.inference_mode(data.is_inference()):
                small.data = data.clone()
        yield
    except BaseException:
        for module, name, weight in slots:
            module.register_parameter(name, weight)
        for small, data in pinning:
            small.data = data
        raise


def guard_loading(model: nn.Module) -> None:
    """`load_state_dict` would overwrite all other weights, and only then report the quantized ones."""
    for module in model.modules():
        can_load = module is model or isinstance(module, PreTrainedModel)
        if can_load and schemes_in(module) and GUARDED not in vars(module):
            vars(module)[GUARDED] = True
            module.register_load_state_dict_pre_hook(_refuse_overwriting)


def _refuse_overwriting(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    for name, weight in model.named_parameters(remove_duplicate=False):
        if isinstance(weight, Quantized) and prefix + name in state and not metadata.get("assign_to_params_buffers"):
            raise UnsupportedError(
                f"{prefix}{name} is quantized, and cannot be overwritten. Load the state into the original model, "
                "and quantize that; or pass assign=True to replace the parameters."
            )


def _pins_memory(x: Tensor) -> bool:
    """A norm's few bytes would keep all of an earlier arena, or of a mapped file."""
    if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or not x.is_cpu or x.is_shared():
        return False
    return not x.untyped_storage().resizable() or x.untyped_storage().nbytes() > x.nbytes


def _rows(weight: Tensor, how: Planned) -> Tensor:
    return weight.detach().t() if how.is_transposed else weight.detach()


def _quantize(name: str, weight: Tensor, how: Planned, device: torch.device, empty: Any) -> nn.Parameter:
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or not weight.is_floating_point():
        raise UnsupportedError(f"{name} is no ordinary float tensor, and cannot be quantized. Load the plain model.")
    rows = _rows(weight, how)
    with torch.inference_mode(False):
        result = Quantized.allocate(rows.shape, how.bits, weight.dtype, empty)
        for first, piece in quantize_rows(rows.flatten(0, -2).to(device), how.bits, name):
            result.write_rows(first, piece)
        return nn.Parameter(result.t() if how.is_transposed else result, requires_grad=False)


def _require_merged(model: nn.Module) -> None:
    for match in find_matches(model, {}):
        if adapted := [path for path, module in match.backbone.named_modules() if is_adapter(module)]:
            raise InputError(
                f"An adapter wraps {adapted[0]}, and could not be merged into quantized weights. "
                "Call merge_and_unload() first."
            )


def _find(model: nn.Module, scheme: Scheme, reasons: dict[str, str]) -> Found:
    for path, found, block_policy in find_block_models(model):
        if refusal := block_policy.refusal(found):
            reasons[path] = refusal
        else:
            yield from _in_blocks(found, block_policy, scheme)
    for match in find_matches(model, reasons):
        policy = match.policy(match.backbone.config)
        try:
            count_blocks(policy, Reader(match.backbone))
            yield from list(_in_decoder(match, policy, scheme))
        except UnsupportedError as error:
            reasons[match.root_path] = str(error)


def _in_decoder(match: Match, policy: DecoderPolicy, scheme: Scheme) -> Found:
    reader, names, stack = Reader(match.backbone), policy.weights, policy.stack
    attention = [*astuple(names.qkv), names.attn_out]
    attention += [*astuple(policy.cross.qkv), policy.cross.out] if isinstance(policy, Seq2SeqPolicy) else []
    mlp = [*([names.mlp_in] if isinstance(names.mlp_in, str) else astuple(names.mlp_in)), names.mlp_out]
    for block in map(Reader, reader.find(policy.blocks)):
        experts = names.experts if block.has_experts(names.experts) else None
        for path in attention if experts else attention + mlp:
            yield from _of_linear(block.find(path), scheme.layers)
        if experts and are_plain(module := base_of(block.find(experts.experts))):
            yield from ((getattr(module, name), Planned(scheme.layers, False)) for name in (GATE_UP, DOWN))
    for path in filter(None, (stack.project_in, stack.project_out)):
        yield from _of_linear(reader.find(path), scheme.layers)
    if isinstance(table := base_of(reader.find(stack.tokens)), nn.Embedding):
        yield table.weight, Planned(scheme.vocabulary, False)
    own_head = None if match.backbone is match.root else match.root.get_output_embeddings()
    yield from _of_linear(match.outer_head[1] if match.outer_head else own_head, scheme.vocabulary)


def _in_blocks(model: Any, policy: type[BlockPolicy], scheme: Scheme) -> Found:
    holders = list(map(model.get_submodule, policy.entries))
    if is_encoder := isinstance(model, PreTrainedModel):  # outside its layers it has only small heads
        kinds = {form.block for form in policy.forms if form not in LAYERS}
        holders = [module for entry in holders for module in entry.modules() if type(module).__name__ in kinds]
    for holder in holders:
        for module in _outside_adapters(holder):
            yield from _of_linear(module, scheme.layers)
    if is_encoder:
        yield from _of_linear(model.get_output_embeddings(), scheme.vocabulary)


def _outside_adapters(module: nn.Module) -> Iterator[nn.Module]:
    yield (module := base_of(module))
    for child in module.children():
        yield from _outside_adapters(child)


def _of_linear(module: Any, bits: int) -> Found:
    if (module := base_of(module)) is not None and is_linear(original_class(module)) and module.weight.numel():
        yield module.weight, Planned(bits, isinstance(module, Conv1D))

"""A language model inside a larger model, such as LLaVA.

The larger model embeds the tokens itself, and some prepare the masks too. Where that comes to the same as the ids and
the padding that it was given, the fused `forward` gets those instead, so that a step is replayed.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.compat.masks import is_usual_mask
from zoo.inference.request import INDEX_DTYPES, parameter_names
from zoo.inject.origin import has_method_from
from zoo.inject.swap import Override
from zoo.inject.watch import is_patched

_outer_inputs: ContextVar[dict[str, Tensor] | None] = ContextVar("zoo_outer_inputs", default=None)
_as_given: ContextVar[dict[str, Any] | None] = ContextVar("zoo_arguments_as_given", default=None)


def holder_forward(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(model, *args, **kwargs)
    given = dict(zip(parameter_names(original), args, strict=False)) | kwargs
    found = {name: x for name in ("input_ids", "attention_mask") if isinstance(x := given.get(name), Tensor)}
    with compat.set_to(
        _outer_inputs, (_outer_inputs.get() or {}) | {name: x for name, x in found.items() if x.ndim == 2}
    ):
        return original(model, *args, **kwargs)


def around(fused: Override) -> tuple[Override, ...]:
    """For the backbone. If `fused` falls back, the original code gets the arguments as they were."""
    return ("forward", _restoring_forward), fused, ("forward", _simplifying_forward)


def _restoring_forward(original: Callable[..., Any], backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    given = None if torch.compiler.is_compiling() else _as_given.get()
    return original(backbone, *args, **(kwargs if given is None else given))


def _simplifying_forward(original: Callable[..., Any], backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(backbone, *args, **kwargs)
    outer, embeds, plain = _outer_inputs.get(), kwargs.get("inputs_embeds"), dict(kwargs)
    if outer is not None and isinstance(embeds, Tensor) and embeds.ndim == 3 and not compat.intercepting_mode(False):
        if _stands_for(outer.get("attention_mask"), backbone, kwargs):
            plain["attention_mask"] = outer.get("attention_mask")
        if not args and kwargs.get("input_ids") is None and _are_embedded(outer.get("input_ids"), backbone, embeds):
            plain |= {"input_ids": outer["input_ids"], "inputs_embeds": None}
    with compat.set_to(_as_given, kwargs):
        return original(backbone, *args, **plain)


def _stands_for(padding: Tensor | None, backbone: Any, kwargs: dict[str, Any]) -> bool:
    prepared, embeds = kwargs.get("attention_mask"), kwargs["inputs_embeds"]
    if not (isinstance(prepared, dict) or getattr(prepared, "ndim", 0) == 4):
        return False
    cache = next((kwargs[name] for name in compat.CACHE_NAMES if kwargs.get(name) is not None), None)
    past = 0 if cache is None else cache.get_seq_length()
    if padding is not None and padding.shape != (len(embeds), past + embeds.shape[1]):
        return False
    return is_usual_mask(prepared, padding, backbone.config, embeds, cache, kwargs.get("position_ids"))


def _are_embedded(ids: Tensor | None, backbone: Any, embeds: Tensor) -> bool:
    """Only a step gains by it."""
    if ids is None or ids.shape != (len(embeds), 1) or ids.dtype not in INDEX_DTYPES or embeds.requires_grad:
        return False
    table = backbone.get_input_embeddings()
    if not isinstance(table, nn.Embedding) or compat.has_user_hooks(table) or is_patched(table, "forward"):
        return False
    is_known = ids.device == table.weight.device and all(0 <= x < len(table.weight) for (x,) in ids.tolist())
    return is_known and has_method_from(table, "forward") and torch.equal(table(ids), embeds)

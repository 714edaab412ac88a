"""The `forward` of a whole model, or of each half of a VAE."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.inject.blocks.forward import blocks_fused, mode_in_force
from zoo.inject.blocks.state import Fusion, fusion_of


def entry_forward(original: Callable[..., Any], entry: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (fusion := fusion_of(entry)) is None:
        return original(entry, *args, **kwargs)
    if fusion.trains:  # each block decides for itself, as it must when it is recomputed
        return _dense(original(entry, *args, **kwargs))
    if reason := _need_for_original(fusion, entry, compat.tensors_in((args, kwargs))):
        fusion.count(reason)
    with blocks_fused(reason is None):
        return _dense(original(entry, *args, **kwargs))


def forget_recordings(model: nn.Module) -> None:
    pass


def is_replayed(model: nn.Module) -> bool:
    return False


def _need_for_original(fusion: Fusion, entry: nn.Module, inputs: list[Tensor]) -> str | None:
    if inputs and (mode := mode_in_force(fusion, inputs[0].device)):
        return mode
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *entry.parameters())):
        return "gradients are needed"  # the fused ops have no second derivatives
    return None


def _dense(result: Any) -> Any:
    """Channels are last only within the model. Callers get the layout that diffusers gives."""
    return compat.map_tensors(lambda x: x.contiguous() if x.ndim == 4 else x, result)

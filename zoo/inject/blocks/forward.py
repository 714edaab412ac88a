"""A block's `forward`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat, ops
from zoo.errors import UnsupportedError
from zoo.inject.blocks.padding import PACKING
from zoo.inject.blocks.state import Block, Fusion, block_of
from zoo.policies.blocks.form import Form, Run

Kept = dict[tuple[nn.Module, torch.dtype, torch.device], Form]  # read and proven for such an input

_is_fused: ContextVar[bool | None] = ContextVar("zoo_blocks_are_fused", default=None)
_kept: ContextVar[Kept | None] = ContextVar("zoo_kept_forms", default=None)


@contextmanager
def blocks_fused(is_fused: bool, kept: Kept | None = None) -> Iterator[None]:
    """For the call of a whole model, which has looked at the modes in force, so that its blocks need not."""
    with compat.set_to(_is_fused, is_fused), compat.set_to(_kept, kept):
        yield


def mode_in_force(fusion: Fusion, device: torch.device) -> str | None:
    """Training runs under autocast, and torch's checkpointing sets dispatch modes."""
    return compat.intercepting_mode(counts_dispatch_modes=False) if fusion.trains else compat.ambient_mode(device)


def block_forward(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    packing = kwargs.pop(PACKING, None)
    if not torch.compiler.is_compiling() and _is_fused.get() is not False and (block := block_of(module)):
        try:
            return _fused(block, module, args, kwargs, packing)
        except UnsupportedError as reason:
            block.fusion.count(str(reason))
    return original(module, *args, **kwargs)


def _fused(block: Block, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], packing: Any) -> Any:
    fusion, x = block.fusion, next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if x is None or x.dtype not in ops.DTYPES or x.is_meta:
        raise UnsupportedError("the input is no tensor of float32, bfloat16 or float16")
    device = x.device
    casts = torch.is_autocast_enabled(device.type)
    if (_is_fused.get() is None or casts) and (mode := mode_in_force(fusion, device)):
        raise UnsupportedError(mode)
    dtype = torch.get_autocast_dtype(device.type) if casts else x.dtype
    kept = _kept.get() if block.form.is_reusable else None
    if kept is None or (form := kept.get((module, dtype, device))) is None:
        form, reader = block.read(module)
        mixes = casts or form.mixes_types
        if any(weight.device != device or (weight.dtype != dtype and not mixes) for weight in reader.weights):
            raise UnsupportedError("the input and the weights differ in type or device")
        fusion.prove(block, module, dtype, device)
        if kept is not None:
            kept[module, dtype, device] = form
    return form.forward(Run(fusion.ops_on(device), dtype, casts, packing), *args, **kwargs)

"""Lays parameters out as the kernels read them. Values, names and shapes stay, and there is still one copy."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from zoo import compat
from zoo.ops.cpu.memory import HAS_HUGE_PAGES, HUGE_PAGE, Arena, allocator, is_in_arena, return_freed_memory
from zoo.ops.diffusion.stacking import is_stacked, stack_into, whole_of
from zoo.ops.quantized import GROUP, PANEL, Quantized

CHANNELS_LAST = (0, 2, 3, 1)


def place(
    module: nn.Module, huge_pages: bool, channels_last: Iterable[Tensor] = (), stacks: Iterable[Sequence[Any]] = ()
) -> None:
    """Makes each matrix dense with one row per output, which transposes a Conv1D's memory.

    The weights in each of `stacks` come to lie one after another.
    """
    parameters, last = list(_parameters(module)), set(map(id, channels_last))
    moving = _movable([parameter for parameter, _ in parameters]) if huge_pages and HAS_HUGE_PAGES else {}
    arena = Arena.holding(list(moving.values())) if sum(moving.values()) >= HUGE_PAGE else None

    def memory_for(parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        first = parts[0]
        sizes = [moving.pop(id(part), None) for part in parts]
        if arena is not None and all(sizes):
            return arena.empty(torch.Size(shape), first.dtype)
        fresh = torch.empty(shape, dtype=first.dtype, device=first.device)
        return fresh.share_memory_() if first.is_shared() else fresh

    for weights in filter(_can_stack, stacks):
        if whole_of(weights) is not None and (arena is None or moving.keys().isdisjoint(map(id, weights))):
            continue
        with torch.inference_mode(weights[0].is_inference()):
            stack_into(memory_for(weights, (sum(map(len, weights)), weights[0].shape[1])), weights)
    for parameter, transposed in parameters:
        order = (1, 0) if transposed else CHANNELS_LAST if id(parameter) in last else tuple(range(parameter.ndim))
        with torch.inference_mode(parameter.is_inference()):
            rows = parameter.data.permute(order)
            if not rows.is_contiguous() or (arena is not None and id(parameter) in moving):
                parameter.data = memory_for([parameter], rows.shape).copy_(rows).movedim(tuple(range(rows.ndim)), order)
    if arena is not None:
        return_freed_memory()
    if huge_pages and HAS_HUGE_PAGES:
        _move_codes([weight for weight in module.parameters() if isinstance(weight, Quantized) and weight.is_cpu])


def memory_for_codes(weights: Iterable[tuple[Sequence[int], int]], device: torch.device) -> Callable[..., Tensor]:
    """The `empty` with which to allocate quantized weights of these shapes and bits."""
    sizes: list[int] = []
    for (*stack, width), bits in weights:
        groups = -(-math.prod(stack) // PANEL) * PANEL * -(-width // GROUP)
        sizes += groups * GROUP * bits // 8, groups * torch.float16.itemsize
    return allocator(device, sizes)


def _move_codes(weights: list[Quantized]) -> None:
    """Those of a copy of a model, or of one that came back from a GPU."""
    weights = [weight for weight in weights if not (is_in_arena(weight.words) or weight.words.is_shared())]
    sizes = [tensor.nbytes for weight in weights for tensor in (weight.words, weight.scales)]
    if sum(sizes) >= HUGE_PAGE:
        arena = Arena.holding(sizes)
        for weight in weights:
            with torch.inference_mode(False):
                moved = [arena.empty(x.shape, x.dtype).copy_(x) for x in (weight.words, weight.scales)]
            weight.words, weight.scales = moved
        return_freed_memory()


def allocate(module: nn.Module, device: torch.device) -> None:
    """Gives parameters on the meta device memory that is laid out as `place` wants it, so that it copies nothing."""
    parameters = [(parameter, transposed) for parameter, transposed in _parameters(module) if parameter.is_meta]
    empty = allocator(device, [parameter.nbytes for parameter, _ in parameters])
    for parameter, transposed in parameters:
        rows = empty(parameter.shape[::-1] if transposed else parameter.shape, parameter.dtype)
        compat.give_memory(parameter, rows.t() if transposed else rows)


def unplace(module: nn.Module, channels_last: Iterable[Tensor] = ()) -> None:
    """Contiguous again, and in whole storages, as CUDA shares no part of one with another process."""
    last = set(map(id, channels_last))
    for parameter, transposed in _parameters(module):
        with torch.inference_mode(parameter.is_inference()):
            if is_stacked(parameter):
                parameter.data = parameter.data.clone()
            elif transposed or id(parameter) in last:
                parameter.data = parameter.data.contiguous()


def _parameters(module: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    transposed = {id(part.weight) for part in module.modules() if type(part) is Conv1D}
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.numel():
            yield parameter, id(parameter) in transposed


def _can_stack(weights: Sequence[Any]) -> bool:
    if any(type(weight) is not nn.Parameter or weight.layout != torch.strided for weight in weights):
        return False
    alike = len({(w.dtype, w.device, w.shape[1:], w.is_inference()) for w in weights}) == 1 and weights[0].ndim == 2
    # A part of a storage cannot be sent to another process.
    is_private = weights[0].is_cuda or (weights[0].is_cpu and not any(w.is_shared() for w in weights))
    return alike and is_private and len(set(map(Tensor.data_ptr, weights))) == len(weights)


def _movable(parameters: list[Tensor]) -> dict[int, int]:
    """Sizes by id. Memory that anything else can see stays, such as a `state_dict` that the user holds."""
    addresses = Counter(parameter.data_ptr() for parameter in parameters)
    owners = Counter(parameter.untyped_storage().data_ptr() for parameter in parameters)

    def is_private(p: Tensor) -> bool:
        alone = addresses[p.data_ptr()] == 1 and compat.storage_users(p) <= owners[p.untyped_storage().data_ptr()]
        return alone and not p.is_shared()

    return {id(p): p.nbytes for p in parameters if p.is_cpu and is_private(p) and not is_in_arena(p)}

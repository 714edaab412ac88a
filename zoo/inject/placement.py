"""Lays parameters out as the kernels read them. Values, names and shapes stay, and there is still one copy."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from zoo import compat
from zoo.ops.cpu.memory import HAS_HUGE_PAGES, HUGE_PAGE, Arena, is_in_arena, return_freed_memory


def place(module: nn.Module, huge_pages: bool) -> None:
    """Makes each matrix dense with one row per output, which transposes a Conv1D's memory."""
    parameters = list(_parameters(module))
    moving = _movable([parameter for parameter, _ in parameters]) if huge_pages and HAS_HUGE_PAGES else {}
    arena = Arena.holding(list(moving.values())) if sum(moving.values()) >= HUGE_PAGE else None
    for parameter, transposed in parameters:
        with torch.inference_mode(parameter.is_inference()):
            rows = parameter.data.t() if transposed else parameter.data
            if arena is not None and id(parameter) in moving:
                rows = arena.empty(rows.shape, rows.dtype).copy_(rows)
            elif rows.is_contiguous():
                continue
            rows = rows.contiguous().share_memory_() if parameter.is_shared() else rows.contiguous()
            parameter.data = rows.t() if transposed else rows
    if arena is not None:
        return_freed_memory()


def allocate(module: nn.Module, device: torch.device) -> None:
    """Gives parameters on the meta device memory that is laid out as `place` wants it, so that it copies nothing."""
    parameters = [(parameter, transposed) for parameter, transposed in _parameters(module) if parameter.is_meta]
    sizes = [parameter.nbytes for parameter, _ in parameters]
    arena = Arena.holding(sizes) if device.type == "cpu" and HAS_HUGE_PAGES and sum(sizes) >= HUGE_PAGE else None
    for parameter, transposed in parameters:
        shape, dtype = torch.Size(reversed(parameter.shape)) if transposed else parameter.shape, parameter.dtype
        rows = torch.empty(shape, dtype=dtype, device=device) if arena is None else arena.empty(shape, dtype)
        compat.give_memory(parameter, rows.t() if transposed else rows)


def unplace(module: nn.Module) -> None:
    for parameter, transposed in _parameters(module):
        if transposed:
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.contiguous()


def _parameters(module: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    transposed = {id(part.weight) for part in module.modules() if type(part) is Conv1D}
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.numel():
            yield parameter, id(parameter) in transposed


def _movable(parameters: list[Tensor]) -> dict[int, int]:
    """Sizes by id. Memory that anything else can see stays, such as a `state_dict` that the user holds."""
    addresses = Counter(parameter.data_ptr() for parameter in parameters)
    owners = Counter(parameter.untyped_storage().data_ptr() for parameter in parameters)

    def is_private(p: Tensor) -> bool:
        alone = addresses[p.data_ptr()] == 1 and compat.storage_users(p) <= owners[p.untyped_storage().data_ptr()]
        return alone and not p.is_shared()

    return {id(p): p.nbytes for p in parameters if p.is_cpu and is_private(p) and not is_in_arena(p)}

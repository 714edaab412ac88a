"""Lays parameters out as the kernels read them. Values, names and shapes stay, and there is still one copy."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

HUGE_PAGE = 2 << 20
ALIGNMENT = 64


class Arena(mmap.mmap):
    """Memory on huge pages. Streaming weights through small ones spends much of its time on address translation."""

    addresses: range
    used: int

    @classmethod
    def of_size(cls, size: int) -> "Arena":
        arena = cls(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            arena.madvise(mmap.MADV_HUGEPAGE)
        start = torch.frombuffer(arena, dtype=torch.uint8).data_ptr()
        arena.addresses, arena.used = range(start, start + len(arena)), -start % HUGE_PAGE
        _arenas.add(arena)
        return arena

    def hold(self, tensor: Tensor) -> Tensor:
        # Each tensor gets a storage of its own, so that nothing takes the parameters for views of one another.
        copy = torch.frombuffer(self, dtype=tensor.dtype, count=tensor.numel(), offset=self.used)
        self.used += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        return copy.view(tensor.shape).copy_(tensor)


_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()


def place(module: nn.Module, huge_pages: bool) -> None:
    """Makes each matrix dense with one row per output, which transposes a Conv1D's memory."""
    parameters = list(_parameters(module))
    # Parameters that alias one another, or that another process sees, must keep their memory.
    owners = [parameter.untyped_storage().data_ptr() for parameter, _ in parameters]
    shared = {owner for owner in owners if owners.count(owner) > 1}
    moving = {
        id(parameter): parameter.nbytes + ALIGNMENT
        for (parameter, _), owner in zip(parameters, owners, strict=True)
        if huge_pages and owner not in shared and _may_move(parameter)
    }
    size = sum(moving.values())
    arena = Arena.of_size(size) if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") else None
    for parameter, transposed in parameters:
        with torch.inference_mode(parameter.is_inference()):
            rows = parameter.data.t() if transposed else parameter.data
            if arena is not None and id(parameter) in moving:
                rows = arena.hold(rows)
            elif rows.is_contiguous():
                continue
            rows = rows.contiguous()
            parameter.data = rows.t() if transposed else rows
    if arena is not None:
        _return_freed_memory()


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


def _may_move(parameter: Tensor) -> bool:
    placed = any(parameter.data_ptr() in arena.addresses for arena in list(_arenas))
    return parameter.is_cpu and not placed and not parameter.is_shared()


def _return_freed_memory() -> None:
    with contextlib.suppress(AttributeError):  # only glibc keeps freed memory, and only it has this call
        ctypes.CDLL(None).malloc_trim(0)

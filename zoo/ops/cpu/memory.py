"""Memory on huge pages. Streaming weights through small ones spends much of its time on address translation."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
ALIGNMENT = 64
TOUCH_BYTES = 32 * HUGE_PAGE
MAPPED_BYTES = 32 << 20  # from this size on, glibc never reuses freed memory
HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


class Arena(mmap.mmap):
    """Hands out tensors one after another, and is unmapped with the last of them."""

    addresses: range
    end: int
    used: int
    touched: int

    @classmethod
    def holding(cls, sizes: list[int]) -> "Arena":
        total = sum(sizes) + ALIGNMENT * len(sizes) + HUGE_PAGE
        arena = cls(-1, total, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError, AttributeError):  # a system without huge pages
            arena.madvise(mmap.MADV_HUGEPAGE)
        start = torch.frombuffer(arena, dtype=torch.uint8).data_ptr()
        arena.addresses, arena.used = range(start, start + total), -start % HUGE_PAGE
        arena.touched, arena.end = arena.used, arena.used + total - HUGE_PAGE
        _arenas.add(arena)
        return arena

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        # Each tensor gets a storage of its own, so that nothing takes parameters for views of one another.
        tensor = torch.frombuffer(self, dtype=dtype, count=shape.numel(), offset=self.used)
        self.used += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        if self.used > self.touched:  # threads that fill one small tensor would queue for the same page
            size = min(max(self.used - self.touched, TOUCH_BYTES), self.end - self.touched)
            torch.frombuffer(self, dtype=torch.uint8, count=size, offset=self.touched).zero_()
            self.touched += size
        return tensor.view(shape)


_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()


def allocator(device: torch.device, sizes: list[int] | None = None) -> Callable[..., Tensor]:
    """An `empty(shape, dtype)`. Given the sizes of all that it is to make, it uses an arena where that pays."""
    if sizes and device.type == "cpu" and HAS_HUGE_PAGES and sum(sizes) >= HUGE_PAGE:
        return Arena.holding(sizes).empty
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


def is_in_arena(tensor: Tensor) -> bool:
    return any(tensor.data_ptr() in arena.addresses for arena in list(_arenas))


def return_freed_memory() -> None:
    with contextlib.suppress(AttributeError):  # only glibc has this call
        ctypes.CDLL(None).malloc_trim(0)


def on_huge_pages(fresh: Tensor, least_bytes: int = MAPPED_BYTES) -> Tensor:
    """For a tensor not yet written to. A large one is fresh from the system, and each page will fault."""
    if fresh.is_cpu and fresh.nbytes >= least_bytes and HAS_HUGE_PAGES:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(fresh.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return fresh

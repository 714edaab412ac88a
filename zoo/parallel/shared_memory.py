"""Collectives for CPU ranks on one host. gloo sends whole copies through sockets, and this copies memory once."""

import mmap
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from zoo.observe.collectives import through_shared_memory

FOLDER = Path("/dev/shm")
SLOT_BYTES = 4 << 20


class SharedMemory:
    """Each rank writes its slot, all wait on the group, and then all read. Waiting on gloo brings its time-out.

    There are two sets of slots, used by turns, so that nobody has to wait for the readers as well.
    """

    def __init__(self, group: dist.ProcessGroup, memory: mmap.mmap) -> None:
        self._group, self._rank, self._size = group, group.rank(), group.size()
        self._slots = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, self._size, SLOT_BYTES))

    @classmethod
    def connect(cls, group: dist.ProcessGroup) -> "SharedMemory | None":
        """Collective. None on all ranks if one is on another host, or there is no room."""
        if (shared := share_file(group, 2 * group.size() * SLOT_BYTES)) is None:
            return None
        os.close(shared[0])
        return cls(group, shared[1])

    def all_gather(self, out: Tensor, mine: Tensor) -> None:
        """`mine` may be this rank's part of `out`."""
        with through_shared_memory("all_gather", out.nbytes):
            self._all_gather(out, mine)

    def reduce_scatter(self, out: Tensor, whole: Tensor) -> None:
        """The sum of every rank's `whole`, of which `out` gets this rank's part."""
        with through_shared_memory("reduce_scatter", whole.nbytes):
            self._reduce_scatter(out, whole)

    def _all_gather(self, out: Tensor, mine: Tensor) -> None:
        for part, slots in self._rounds(mine, SLOT_BYTES):
            piece = mine[part]
            slots[self._rank, : len(piece)] = piece
            _all_agree(True, self._group)
            out.view(self._size, -1)[:, part] = slots[:, : len(piece)]

    def _reduce_scatter(self, out: Tensor, whole: Tensor) -> None:
        parts, others = whole.view(self._size, -1), [rank for rank in range(self._size) if rank != self._rank]
        for part, slots in self._rounds(out, SLOT_BYTES // self._size):
            total = out[part]
            letters = slots[:, : self._size * len(total)].unflatten(1, (self._size, -1))  # [from, to, elements]
            for rank in others:
                letters[self._rank, rank] = parts[rank, part]
            _all_agree(True, self._group)
            total.copy_(parts[self._rank, part])
            for rank in others:
                total += letters[rank, self._rank]

    def _rounds(self, like: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
        step = size // like.element_size()
        for first in range(0, len(like), step):
            self._slots.reverse()
            yield slice(first, first + step), self._slots[0].view(like.dtype)


def share_file(group: dist.ProcessGroup, size: int) -> tuple[int, mmap.mmap] | None:
    """Collective. A descriptor and the memory of a file of zeros, which is unlinked once all ranks have it open."""
    names, shared = [f"zoo-{uuid.uuid4().hex}"], None
    dist.broadcast_object_list(names, group=group, group_src=0, device=torch.device("cpu"))
    path = FOLDER / names[0]
    try:
        if group.rank() == 0:
            with suppress(OSError, AttributeError), open(path, "xb", opener=_private) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # or a full folder would be a bus error later
        _all_agree(True, group)
        with suppress(OSError, ValueError), open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), size)
            shared = os.dup(file.fileno()), memory
        if _all_agree(shared is not None, group):
            return shared
        if shared is not None:
            os.close(shared[0])
        return None
    finally:
        with suppress(OSError):  # every rank tries, as rank 0 may be the one that died
            path.unlink()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _all_agree(value: bool, group: dist.ProcessGroup) -> bool:
    flag = torch.tensor([value], dtype=torch.int32, device="cpu")
    dist.all_reduce(flag, dist.ReduceOp.MIN, group)
    return bool(flag)

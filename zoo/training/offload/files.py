"""Nameless files whose space is reserved before it is used. They are written in place, past the page cache."""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from zoo import disk
from zoo.errors import DiskError, UnsupportedError
from zoo.ops.cuda.compiler import cache_folder

ADVICE = "Free some space, or pass offload_folder= (in a config, nvme_path) a writable folder on another disk."


def choose_folder(chosen: str | None) -> Path:
    if not (disk.IS_SUPPORTED and hasattr(os, "posix_fallocate")):
        raise UnsupportedError('Training offloads to disk only on Linux, which can reserve the space. Pass "cpu".')
    return Path(os.path.expanduser(chosen)) if chosen else cache_folder().parent


class WorkFile(disk.UncachedFile):
    """Its space comes back with its last user, or with the process, however that ends."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.size = folder, 0
        self._mapping: mmap.mmap | None = None
        with self._doing("write to"):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, prefix="zoo-") as named:
                self._open_twice(named.name, os.O_RDWR)

    def require_room(self, size: int) -> None:
        with self._doing(f"reserve {size / 1e9:,.2f} GB in"):
            if (free := shutil.disk_usage(self.folder).free) < size:
                raise OSError(f"only {free / 1e9:,.2f} GB are free")

    def reserve(self, size: int) -> int:
        """Adds whole blocks of zeros, and returns their offset. A mapped page without space would kill the process."""
        offset, size = self.size, disk.whole_blocks(size)
        with self._doing(f"reserve {size / 1e9:,.2f} GB in"):
            try:
                if size:
                    os.posix_fallocate(self._cached, offset, size)
            except OSError:
                os.ftruncate(self._cached, offset)  # it keeps what it got
                raise
        self.size += size
        return offset

    def view(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        """The file itself, as a tensor. Reserve all that is needed first."""
        if self._mapping is None:
            with self._doing("map a file in"):
                self._mapping = mmap.mmap(self._cached, self.size)
                self._mapping.madvise(mmap.MADV_SEQUENTIAL)
        return torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=offset)

    def move(self, memory: memoryview, offset: int, writes: bool) -> None:
        """Whole blocks. Threads may move different parts at once, while nobody touches a view of the file."""
        with self._doing("write to" if writes else "read from"):
            while len(memory):
                if not (count := self._move_some(memory, offset, writes)):
                    raise OSError("the file was shortened")
                memory, offset = memory[count:], offset + count

    def evict(self) -> None:
        """Lets go of what was touched through views. Pages that changed are only sent on their way."""
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        disk.evict(self._cached)

    def flush(self) -> None:
        with self._doing("write to"):
            os.fdatasync(self._cached)
        self.evict()

    @contextlib.contextmanager
    def _doing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(f"Could not {what} the offload folder {self.folder}: {error}. {ADVICE}") from error


@dataclass(frozen=True)
class Piece:
    """Bytes of a file that are moved as one. They start at a block, and have their last block to themselves."""

    file: WorkFile
    offset: int
    size: int = field(compare=False)  # a place that is used again is the same piece

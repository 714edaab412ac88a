"""Reads and writes files past the page cache, which would otherwise grow to hold all that was meant to stay on disk."""

import contextlib
import errno
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from zoo.errors import DiskError

BLOCK = 4096  # direct I/O moves whole blocks, between addresses and offsets that are multiples of this
DIRECT = getattr(os, "O_DIRECT", 0)
IS_SUPPORTED = hasattr(os, "preadv")  # not on Windows
PIECE = 64 << 20  # the most that one call moves, and so the most that the page cache holds


def whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def aligned_bytes(size: int, pinned: bool = False) -> Tensor:
    if not pinned:  # not from the heap, where the holes that large reads leave add up
        return torch.frombuffer(mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY), dtype=torch.uint8)[:size]
    # torch rounds a pinned size up to a power of two, so a spare block could double it.
    if not (memory := torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)).data_ptr() % BLOCK:
        return memory
    memory = torch.empty(size + BLOCK, dtype=torch.uint8, device="cpu", pin_memory=True)
    return memory[-memory.data_ptr() % BLOCK :][:size]


class UncachedFile:
    """Open twice: for direct I/O, and in the usual way for a file system or a buffer that cannot take that."""

    def _open_twice(self, path: str, flags: int) -> None:
        self._cached = self._open(path, flags)
        self._direct: int | None = None
        with contextlib.suppress(OSError):
            self._direct = self._open(path, flags | DIRECT) if DIRECT else None

    def _open(self, path: str, flags: int) -> int:
        weakref.finalize(self, os.close, descriptor := os.open(path, flags))
        return descriptor

    def _move_some(self, memory: memoryview, offset: int, writes: bool) -> int:
        call = os.pwritev if writes else os.preadv
        if (direct := self._direct) is not None:
            try:
                return call(direct, [memory], offset)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):  # larger blocks, or memory that a driver owns
                    raise
                self._direct = None
        count = call(self._cached, [memory], offset)
        if writes:
            os.fdatasync(self._cached)  # only clean pages can be evicted
        evict(self._cached)
        return count


class DiskFile(UncachedFile):
    """It stays open, so a file that is deleted or replaced still gives the old bytes. One that is edited raises."""

    def __init__(self, path: str, description: str | None = None) -> None:
        self._name = description or path
        with self._reading():
            self._open_twice(path, os.O_RDONLY)
            self._stamp = self._current_stamp()
        if sys.platform == "darwin":  # its form of direct I/O
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(self._cached, fcntl.F_NOCACHE, 1)
        if hasattr(os, "posix_fadvise"):  # or the system would read on, past what is then evicted
            os.posix_fadvise(self._cached, 0, 0, os.POSIX_FADV_RANDOM)

    @property
    def size(self) -> int:
        return self._stamp[0]

    def read_into(self, buffer: Tensor, offset: int, least: int) -> None:
        """Both are aligned to blocks. The file may end before the buffer does, but not within `least` bytes."""
        memory, done = buffer.numpy().data, 0
        with self._reading():
            while done < least and (count := self._move_some(memory[done:][:PIECE], offset + done, writes=False)):
                done += count
            stamp = self._current_stamp()
        if done < least or stamp != self._stamp:
            what = "shortened" if done < least or stamp[0] < self.size else "changed"
            raise DiskError(f"{self._name} was {what} while in use. Restore it, and load the model again.")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._cached)
        return status.st_size, status.st_mtime_ns

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(f"Could not read {self._name}: {error}. Check the file and its disk.") from error


@dataclass(frozen=True)
class Extent:
    """A run of a file's bytes."""

    file: DiskFile
    offset: int
    size: int

    @property
    def lead(self) -> int:
        """Where they start in a buffer that they are read into."""
        return self.offset % BLOCK

    def part(self, start: int, size: int) -> "Extent":
        return Extent(self.file, self.offset + start, size)

    def read_into(self, buffer: Tensor) -> None:
        end = self.lead + self.size
        self.file.read_into(buffer[: whole_blocks(end)], self.offset - self.lead, end)

    def read(self) -> Tensor:
        self.read_into(buffer := aligned_bytes(whole_blocks(self.lead + self.size)))
        return buffer[self.lead :][: self.size]


class ScratchFile(DiskFile):
    """It has no name, so its space comes back with its last extent, or with the process, however that ends."""

    def __init__(self, folder: Path, size: int, advice: str) -> None:
        """`size` is about what will be written, and `advice` tells a user how to choose another folder."""
        self._problem = f"Could not write {size / 1e9:,.2f} GB to {folder}", advice
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(folder).free) < size:
                raise OSError(f"only {free / 1e9:,.2f} GB are free")
            with tempfile.NamedTemporaryFile(dir=folder, prefix="zoo-") as named:
                self._writer = self._open(named.name, os.O_WRONLY)
                super().__init__(named.name, f"zoo's file in {folder}")

    def append(self, data: Tensor) -> Extent:
        """`data` is contiguous, and on the CPU."""
        memory, offset, done = data.view(-1).view(torch.uint8).numpy().data, whole_blocks(self.size), 0
        with self._writing():
            while done < len(memory):
                done += os.pwrite(self._writer, memory[done : done + PIECE], offset + done)
                os.fsync(self._writer)  # only clean pages can be evicted, and a full disk may show only now
                evict(self._writer)
            self._stamp = self._current_stamp()
        return Extent(self, offset, done)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(f"{self._problem[0]}: {error}. {self._problem[1]}") from error


class ReadAhead:
    """For items that are used in a circle, by one thread at a time. Item i belongs in buffer i % BUFFERS."""

    BUFFERS = 2

    def __init__(self, count: int) -> None:
        self._count = count
        self._start_worker()

    def wait_for(self, index: int, fill: Callable[[int], None]) -> None:
        """Gives up the item before. When it returns, `fill(index)` has run, and the next one's is under way."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._start_worker()
        job, following = self._request(index, fill), (index + 1) % self._count
        if following % self.BUFFERS != index % self.BUFFERS:
            self._request(following, fill)
        try:
            job.result()
        except BaseException:
            self._jobs.clear()  # so that the next call tries again
            raise

    def _request(self, index: int, fill: Callable[[int], None]) -> Future[None]:
        buffer = index % self.BUFFERS
        if buffer not in self._jobs or self._jobs[buffer][0] != index:
            self._jobs.pop(buffer, None)  # first, in case of Ctrl-C
            self._jobs[buffer] = index, self._worker.submit(fill, index)
        return self._jobs[buffer][1]

    def _start_worker(self) -> None:
        # One, so that a job that nobody waits for any more cannot overwrite a later one's result.
        self._worker, self._process = ThreadPoolExecutor(1, "zoo-read-ahead"), os.getpid()
        self._jobs: dict[int, tuple[int, Future[None]]] = {}


def evict(descriptor: int) -> None:
    """All of the file, as the system keeps a large page that a range covers only in part."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

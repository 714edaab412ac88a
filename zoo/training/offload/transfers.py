"""Moves pieces between files and reused buffers, on threads: reads run ahead of their use, and writes behind."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.disk import aligned_bytes, whole_blocks
from zoo.errors import DiskError
from zoo.ops.cpu.memory import on_huge_pages
from zoo.training.config import DiskSpec
from zoo.training.offload.files import Piece, WorkFile

PIECE_BYTES = 8 << 20
STREAM_BYTES = 64 << 20  # read ahead within one stream of pieces
BEHIND_BYTES = 256 << 20  # not yet written


@dataclass
class _Transfer:
    buffer: Tensor
    requests: list[Future[None]]

    def error(self) -> str | None:
        return next((str(error) for request in self.requests if (error := request.exception())), None)


class Transfers:
    """For one thread at a time. A buffer that `take` or `buffer` gave goes back through `write` or `release`."""

    def __init__(self, spec: DiskSpec, pinned: bool = False) -> None:
        self._spec, self._pinned, self._process = spec, pinned, 0
        self.piece_bytes = max(1, PIECE_BYTES // spec.block_size) * spec.block_size
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self._reads: dict[Piece, _Transfer] = {}
        self._writes: dict[Piece, _Transfer] = {}  # the oldest first
        self._behind = 0
        self._lost: dict[Piece, str] = {}  # why its last write failed

    def pieces(self, file: WorkFile, offset: int, size: int) -> list[Piece]:
        starts = range(0, size, self.piece_bytes)
        return [Piece(file, offset + start, min(self.piece_bytes, size - start)) for start in starts]

    def capacity(self, size: int) -> int:
        """There are few different ones, so that what is freed can be used again."""
        return min(self.piece_bytes, whole_blocks(1 << (size - 1).bit_length()))

    def buffer(self, size: int) -> Tensor:
        if free := self._free[capacity := self.capacity(size)]:
            return free.pop()
        with torch.inference_mode(False):
            buffer = aligned_bytes(capacity, self._pinned)
        return buffer if self._pinned else on_huge_pages(buffer, 2 << 20)

    def release(self, buffer: Tensor) -> None:
        self._free[len(buffer)].append(buffer)

    def hint(self, pieces: Iterable[Piece], left: int) -> None:
        """Starts to read the first of them, up to about `left` bytes."""
        for piece in pieces:
            if left <= 0:
                return
            self._read(piece)
            left -= piece.size

    def take(self, piece: Piece) -> Tensor:
        """A buffer that starts with the piece's bytes."""
        self._read(piece)
        wait((transfer := self._reads[piece]).requests)
        del self._reads[piece]
        if error := self._lost.get(piece) or transfer.error():
            raise DiskError(error)
        return transfer.buffer

    def stream(self, groups: Sequence[Sequence[Piece]]) -> Iterator[list[Tensor]]:
        """Each group's buffers in turn."""
        started = ahead = 0
        for group in groups:
            ahead -= sum(piece.size for piece in group)
            while started < len(groups) and ahead < max(STREAM_BYTES, self._spec.block_size * self._spec.queue_depth):
                for piece in groups[started]:
                    self._read(piece)
                    ahead += piece.size
                started += 1
            yield [self.take(piece) for piece in group]

    def write(self, piece: Piece, buffer: Tensor) -> None:
        """If it fails, `check` raises, and so does a read of this piece."""
        self.forget(piece)
        self._end_write(piece)
        self._lost.pop(piece, None)
        self._writes[piece] = self._start(piece, buffer, writes=True)
        self._behind += len(buffer)
        while self._writes:
            oldest, transfer = next(iter(self._writes.items()))
            if self._behind <= BEHIND_BYTES and not all(request.done() for request in transfer.requests):
                break
            self._end_write(oldest)

    def load(self, pieces: Sequence[Piece], target: Tensor, dtype: torch.dtype) -> None:
        """Fills the flat `target`, on any device, from numbers that are stored as `dtype`."""
        parts = target.split(self.piece_bytes // dtype.itemsize)
        for part, (buffer,) in zip(parts, self.stream([[piece] for piece in pieces]), strict=True):
            part.copy_(buffer.view(dtype)[: len(part)])
            self.release(buffer)

    def store(
        self,
        pieces: Sequence[Piece],
        source: Tensor,
        dtype: torch.dtype,
        adds: bool = False,
        see: Callable[[Tensor], None] | None = None,
    ) -> None:
        """Writes the flat `source` as `dtype`, or adds it to what is there. It is free for other uses on return.

        `see` is shown each piece's numbers as they go out.
        """
        old = self.stream([[piece] for piece in pieces])
        for piece, part in zip(pieces, source.split(self.piece_bytes // dtype.itemsize), strict=True):
            buffer = next(old)[0] if adds else self.buffer(piece.size)
            numbers = buffer.view(dtype)[: len(part)]
            numbers.add_(part.cpu()) if adds else numbers.copy_(part)
            if see:
                see(numbers)
            self.write(piece, buffer)

    def forget(self, piece: Piece) -> None:
        """Drops what was read ahead of it."""
        if transfer := self._reads.pop(piece, None):
            wait([request for request in transfer.requests if not request.cancel()])
            self.release(transfer.buffer)

    def settle(self) -> None:
        """Nothing is under way afterwards, and nothing is held that was read ahead."""
        for piece in reversed(list(self._reads)):
            self.forget(piece)
        for piece in list(self._writes):
            self._end_write(piece)

    def mark_lost(self, piece: Piece, error: str) -> None:
        self._end_write(piece)
        self._lost[piece] = error

    def check(self) -> None:
        for error in self._lost.values():
            raise DiskError(error)

    def start_over(self) -> None:
        """Once nobody needs what the failed writes held."""
        self.settle()
        self._lost.clear()

    def _read(self, piece: Piece) -> None:
        if piece not in self._reads:
            self._end_write(piece)
            self._reads[piece] = self._start(piece, self.buffer(piece.size), writes=False)

    def _end_write(self, piece: Piece) -> None:
        if transfer := self._writes.get(piece):
            if error := transfer.error():  # waits, and first, in case of Ctrl-C
                self._lost[piece] = error
            del self._writes[piece]
            self._behind -= len(transfer.buffer)
            self.release(transfer.buffer)

    def _start(self, piece: Piece, buffer: Tensor, writes: bool) -> _Transfer:
        if self._process != os.getpid():  # threads do not survive a fork
            self._workers, self._process = ThreadPoolExecutor(self._spec.queue_depth, "zoo-disk"), os.getpid()
        memory, block = buffer.numpy().data[: whole_blocks(piece.size)], self._spec.block_size
        starts, submit = range(0, len(memory), block), self._workers.submit
        return _Transfer(
            buffer, [submit(piece.file.move, memory[s : s + block], piece.offset + s, writes) for s in starts]
        )

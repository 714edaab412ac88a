"""The ranks that share one model, and the one exchange that they need: a sum."""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import DistributedError, InputError
from zoo.ops.abi import abi

# A mailbox is a header of int64 counters, as exchange.cpp names them, and then two slots.
ROUND, ABANDONED, HEADER_WORDS, SLOT_FLOATS = 0, 1, 16, 1 << 16
MAILBOX_BYTES = 8 * HEADER_WORDS + 2 * 4 * SLOT_FLOATS


@dataclass(eq=False)
class Team:
    rank: int
    size: int
    group: Any  # torch.distributed's
    timeout: float  # in seconds
    guard: Any  # makes a context that turns a lost connection into a DistributedError
    mailboxes: Tensor | None = None  # int64 [size, words], in memory that CPU ranks on one host share
    descriptor: int = -1  # of that memory's file, in which each rank locks a byte for as long as it lives
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _calls: int = 0
    _depth: int = 0

    def __deepcopy__(self, memo: Any) -> "Team":
        return self

    def __reduce__(self) -> Any:
        raise InputError("A model that is split over ranks cannot be pickled. Use save_pretrained on all ranks.")

    def packed(self) -> Any:
        assert self.mailboxes is not None
        return abi.Team(self.rank, self.size, self.mailboxes.data_ptr(), SLOT_FLOATS, self.descriptor, self.timeout)

    def sum_into(self, out: Tensor, x: Tensor, first: int = 0) -> Tensor:
        """`ops.all_reduce` through torch.distributed."""
        out.copy_(x if x.shape == out.shape else F.pad(x, (first, out.shape[-1] - first - x.shape[-1])))
        with self.guard():
            dist.all_reduce(out, group=self.group)
        return out

    def largest(self, *values: int) -> list[int]:
        """Over the ranks, on the host."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        with self.guard():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    @contextmanager
    def call(self, what: str, arguments: Callable[[], str]) -> Iterator[None]:
        """Around a call that all ranks make. With other arguments, they would add up what does not belong together."""
        with self._lock:
            if not self._depth:
                self._begin(what, zlib.crc32(f"{what} {arguments()}".encode()))
            self._depth += 1
            try:
                yield
            except BaseException:
                if self.mailboxes is not None and self._depth == 1:  # so that nobody waits out the time-out
                    self.mailboxes[self.rank, ABANDONED] = self._calls
                raise
            finally:
                self._depth -= 1

    def _begin(self, what: str, code: int) -> None:
        highest, lowest, self._calls = self.largest(code, -code, self._calls + 1)
        if self.mailboxes is not None:  # rounds are counted from the call, as a failed one leaves them uneven
            self.mailboxes[self.rank, ROUND] = self._calls << 32
        if highest != -lowest:
            raise InputError(
                f"The ranks that share this model called {what} with different arguments, or made different calls. "
                "Give all of them the same inputs, options and hooks."
            )


def lost_rank(rank: int, status: int) -> DistributedError:
    what = {
        abi.RUN_RANK_DIED: "died. Look for the cause in its output",
        abi.RUN_RANK_FAILED: "left this call with an error. Look for it in its output",
        abi.RUN_RANK_LATE: "did not answer in time. If it is only slow, set ZOO_TIMEOUT to more seconds",
        abi.RUN_RANK_DIFFERS: "is running something else. Make the same calls on all ranks",
    }
    error = DistributedError(f"Rank {rank} of those that share this model {what[status]}.")
    error.failed_rank = rank  # type: ignore[attr-defined]
    return error

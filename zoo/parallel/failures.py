"""Tells a rank's own error from the echo of another's, and carries an error from one process to the next."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from zoo import errors
from zoo.errors import DistributedError, ZooError
from zoo.observe import cap

# gloo raises plain RuntimeErrors.
TRANSPORT = re.compile(r"gloo[/\\]transport|Gloo connectFullMesh|Application timeout caused pair closure")


class Failure(NamedTuple):
    """An error as plain data, since exceptions do not always survive pickling."""

    kind: str  # the zoo error to raise elsewhere
    text: str
    is_echo: bool = False  # another rank's failure caused it

    @classmethod
    def of(cls, error: BaseException, text: str | None = None) -> "Failure":
        ours = (base.__name__ for base in type(error).__mro__ if base.__module__ == errors.__name__)
        kind = next(ours) if isinstance(error, ZooError) else DistributedError.__name__
        is_echo = lost_contact(error) or hasattr(error, "failed_rank")
        return cls(kind, text or f"{type(error).__name__}: {error}", is_echo)

    def error(self, rank: int) -> Exception:
        error = getattr(errors, self.kind)(f"Rank {rank} failed: {self.text}")
        error.failed_rank = rank
        return error


def root_cause(failures: dict[int, Failure]) -> Exception:
    """The error of the first rank that failed on its own account."""
    rank = min(failures, key=lambda rank: failures[rank].is_echo)
    return failures[rank].error(rank)


def lost_contact(error: BaseException | None) -> bool:
    if isinstance(error, DistributedError):
        return lost_contact(error.__cause__)
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and bool(TRANSPORT.search(str(error))))


@contextmanager
def guard(rank: int, timeout: timedelta) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        cap.explain(error)
        raise
    except RuntimeError as error:
        cap.explain(error)
        if isinstance(error, ZooError) or not lost_contact(error):
            raise
        raise DistributedError(
            f"Rank {rank} lost contact with another rank, which died or did not answer within "
            f"{timeout.total_seconds():g} s. Look for the cause in the other ranks' output. "
            f"If a rank is only slow, set ZOO_TIMEOUT to more seconds. torch.distributed said: {error}"
        ) from error

"""What a monitor's client does, and is given."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

PREFIX = "Train/Samples/"
LOSS = PREFIX + "train_loss"  # as in DeepSpeed, it lies at the samples before its step, and all else at those after


class Row(NamedTuple):
    samples: int  # the x axis
    time: float
    values: dict[str, float]  # by tag


class Client:
    """One thread makes all calls of these methods. They may raise, and take any time."""

    package: str | None = None  # to install, if `load` cannot import it
    api_key: str | None = None  # the config's, to be kept out of the log

    def load(self) -> None:
        """Imports what it needs, and makes no file or connection yet."""

    def open(self, flush: Callable[[], object]) -> None:
        """`flush` waits, on another thread, for the rows that are still to come."""

    def write(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def rewind(self, samples: int) -> None:
        """The run goes on from a checkpoint, so the figures of later steps are void."""

    def close(self) -> None:
        """It may be opened again."""


def precede(instance: Any, method: str, first: Callable[[], object]) -> None:
    """Scripts end a service's run themselves, when the last rows are still on their way."""
    original = getattr(instance, method)

    @functools.wraps(original)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        first()
        return original(*args, **kwargs)

    setattr(instance, method, preceded)

"""Keeps recordings between calls."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
MAX_IDLE = 8


class Pool:
    """A recording owns its buffers, so it is lent to one caller at a time. The least recently used are dropped."""

    def __init__(self) -> None:
        self._idle: list[tuple[Hashable, Any]] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._idle)

    @contextmanager
    def lend(self, key: Hashable, build: Callable[[], T]) -> Iterator[T]:
        if (item := self.take(key)) is None:
            item = build()
        yield item  # after an exception its state is unknown, and it is not taken back
        self.put(key, item)

    def take(self, key: Hashable) -> Any:
        """None if none is idle."""
        with self._lock:
            index = next((i for i, (found, _) in enumerate(self._idle) if found == key), None)
            return None if index is None else self._idle.pop(index)[1]

    def put(self, key: Hashable, item: object) -> None:
        with self._lock:
            self._idle = [(key, item), *self._idle][:MAX_IDLE]

"""Times the phases of steps and tallies the collectives, cheaply enough to stay on for a whole run."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from zoo.observe import clock, marks
from zoo.observe import collectives as exchanges


@dataclass
class Traffic:
    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0  # from each call until it is through, so with the wait for the other ranks

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.calls + other.calls, self.bytes + other.bytes, self.seconds + other.seconds)


@dataclass(frozen=True)
class Reading:
    phases: dict[str, float]  # seconds
    collectives: dict[tuple[str, str], Traffic]  # by name and transport


class Meter:
    """Listens inside `with`, which may be nested."""

    def __init__(self, device: torch.device, collectives: bool = False) -> None:
        self._device, self._depth, self.thread = device, 0, threading.get_ident()
        self._interception = exchanges.intercept() if collectives else None
        self._spans: deque[tuple[str, clock.Moment, clock.Moment]] = deque()
        self._exchanges: deque[exchanges.Exchange] = deque()

    def __enter__(self) -> "Meter":
        if not self._depth:
            self.thread = threading.get_ident()
            marks.listeners.append(self)
            if self._interception:
                exchanges.receivers.append(self._exchanges.append)
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            marks.listeners.remove(self)
            if self._interception:
                exchanges.receivers.remove(self._exchanges.append)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = clock.now(self._device)
        try:
            yield
        finally:
            self._spans.append((name, start, clock.now(self._device)))

    def take(self) -> Reading:
        """What has come since the last call. It waits for the GPU, but not for other ranks."""
        phases, traffic = defaultdict[str, float](float), defaultdict[tuple[str, str], Traffic](Traffic)
        while self._spans:
            name, start, end = self._spans.popleft()
            phases[name] += clock.seconds_between(start, end)
        while self._exchanges:
            each = self._exchanges.popleft()
            seconds = 0.0 if each.end is None else clock.seconds_between(each.start, each.end)
            traffic[each.name, each.transport] += Traffic(1, each.bytes, seconds)
        return Reading(dict(phases), dict(traffic))

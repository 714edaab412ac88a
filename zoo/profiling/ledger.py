"""Books time and work to the place at which the program is."""

import itertools
import time
from collections import Counter
from typing import NamedTuple

import torch

from zoo.observe import clock
from zoo.profiling.owners import Shares
from zoo.profiling.work import Work

ROOT: Shares = (("", 1.0),)


class Place(NamedTuple):
    phase: str
    shares: Shares = ROOT


class Ledger:
    """The profile does its own work inside `with`, where the host's clock stands still."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.place = device, Place("other")
        self.flops, self.flops_by_dtype, self.bytes_read = Counter[Place](), Counter[torch.dtype | None](), 0
        self.is_stopped = 0  # the depth of `with`
        self._stopped_at, self._left_out = 0.0, time.perf_counter()
        self._moves: list[tuple[Place, clock.Moment]] = []

    def __enter__(self) -> None:
        if not self.is_stopped:
            self._stopped_at = time.perf_counter()
        self.is_stopped += 1

    def __exit__(self, *error: object) -> None:
        self.is_stopped -= 1
        if not self.is_stopped:
            self._left_out += time.perf_counter() - self._stopped_at

    def host_time(self) -> float:
        return (self._stopped_at if self.is_stopped else time.perf_counter()) - self._left_out

    def move(self, place: Place) -> None:
        self.place = place
        self._moves.append((place, clock.now(self._device) if self._device.type == "cuda" else self.host_time()))

    def add(self, work: Work) -> None:
        if work.flops:
            self.flops[self.place] += work.flops
            self.flops_by_dtype[work.dtype] += work.flops
            self.bytes_read += work.bytes_read

    def seconds(self) -> dict[Place, float]:
        """From the first move to the last. A GPU may come to one early, on a side stream such as ZeRO's."""
        totals: dict[Place, float] = {}
        reached = 0.0
        for (place, _), (_, end) in itertools.pairwise(self._moves):
            before, reached = reached, max(reached, clock.seconds_between(self._moves[0][1], end))
            totals[place] = totals.get(place, 0.0) + (reached - before)
        return totals

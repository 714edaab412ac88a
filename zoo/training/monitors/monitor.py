"""All monitors of an engine, as one."""

import random
import reprlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from zoo.observe.logs import log
from zoo.parallel import World
from zoo.training.monitors.channel import EXIT_SECONDS, Channel, wait
from zoo.training.monitors.client import Client, Row
from zoo.training.monitors.files import CsvClient, TensorBoardClient
from zoo.training.monitors.services import CometClient, WandbClient

CLIENTS: dict[str, Callable[[Any], Client]] = {
    "tensorboard": TensorBoardClient,
    "csv_monitor": CsvClient,
    "wandb": WandbClient,
    "comet": CometClient,
}
IMPORT_SECONDS = 10.0


class Monitor:
    """`engine.monitor`. Any rank may call it, and rank 0 writes. No call raises or needs another rank."""

    def __init__(self, sections: dict[str, Any], world: World) -> None:
        self.enabled = bool(sections)
        self._has_refused = self._is_paused = False
        self._channels = [Channel(name, CLIENTS[name](each)) for name, each in sections.items() if world.rank == 0]
        if self._channels:
            weakref.finalize(self, _retire, self._channels)
            self._load(min(IMPORT_SECONDS, world.timeout.total_seconds() / 4))

    def write_events(self, events: Iterable[tuple[str, Any, int]]) -> None:
        """Each is a tag, a number and the samples so far, as in DeepSpeed. Returns at once."""
        for event in events if self._channels and not self._is_paused else ():
            try:
                tag, value, samples = event
                row = Row(int(samples), time.time(), {tag.encode(errors="replace").decode(): float(value)})
                if not (tag and 0 <= row.samples < 2**63):
                    raise ValueError
            except (TypeError, ValueError, AttributeError, OverflowError, RuntimeError):
                if not self._has_refused:
                    log.warning(f"Events such as {reprlib.repr(event)} are left out. Pass (tag, number, samples).")
                self._has_refused = True
            else:
                self.put([row])

    def flush(self, timeout: float = EXIT_SECONDS) -> None:
        """Waits, for `timeout` seconds at most, until the clients have started and taken all figures so far."""
        wait({channel: channel.flush() for channel in self._channels}, timeout)

    def close(self, timeout: float = EXIT_SECONDS) -> None:
        """Also ends the runs that zoo began, as the end of the program does. Later figures begin new ones."""
        wait({channel: channel.close() for channel in self._channels}, timeout)

    # ---- For zoo's own use ----

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Drops the events written meanwhile, such as the loss of an evaluation that is only a probe."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def put(self, rows: list[Row]) -> None:
        for channel in self._channels:
            channel.put(rows)

    def rewind(self, samples: int) -> None:
        for channel in self._channels:
            channel.rewind(samples)

    def hurry(self) -> None:
        for channel in self._channels:
            channel.hurry()

    def _load(self, seconds: float) -> None:
        """An import may draw from Python's generator, which can be put right only while the script waits."""
        state, deadline = random.getstate(), time.monotonic() + seconds
        for done in [channel.load() for channel in self._channels]:
            done.wait(max(0.0, deadline - time.monotonic()))
        random.setstate(state)


def _retire(channels: list[Channel]) -> None:
    for channel in channels:
        channel.is_retired = True

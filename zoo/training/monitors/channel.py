"""Runs a client on a thread of its own, so that nothing it does can stop or hold up training."""

import atexit
import functools
import os
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from zoo.observe.logs import log
from zoo.training.monitors.client import Client, Row

INTERVAL = 2.0  # seconds between writes: a batch of rows costs less than the rows one by one
PATIENCE = 120.0  # seconds in one call, after which a client counts as hung
EXIT_SECONDS = 30.0
BACKLOG = 100_000  # rows that wait for a hung client; then the oldest go
KEY_VARIABLES = ("COMET_API_KEY", "WANDB_API_KEY")

Job = Row | Callable[[], None]
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    def __init__(self, name: str, client: Client) -> None:
        self.name, self._client = name, client
        self.is_retired = False  # its engine is gone
        self._jobs: deque[Job] = deque(maxlen=BACKLOG)
        self._wake, self._awaited = threading.Event(), weakref.WeakSet[threading.Event]()
        self._is_open = self._has_failed = self._was_late = False
        self._busy_since: float | None = None
        self._hung_since: float | None = None  # the start of the last call that took too long
        self._thread = threading.Thread(target=self._serve, name=f"zoo-{name}", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:  # as under a cap on memory
            self._fail(error)
        _channels.add(self)
        _close_at_exit()

    def put(self, rows: Iterable[Row]) -> None:
        if self._has_failed:
            return
        self._jobs.extend(rows)
        if (since := self._busy_since) is None:
            if not self._is_open:
                self.hurry()
        elif time.monotonic() - since > PATIENCE:
            self.report_late(PATIENCE)

    def rewind(self, samples: int) -> None:
        self._jobs.extend((self._open, functools.partial(self._client.rewind, samples)))

    def hurry(self) -> None:
        self._wake.set()

    # Each of these returns at once, with an event that is set when the work is done or has failed.

    def load(self) -> threading.Event:
        return self._soon(self._client.load)

    def flush(self) -> threading.Event:
        return self._soon(self._open)

    def close(self) -> threading.Event:
        return self._soon(self._close)

    def report_late(self, seconds: float) -> None:
        self._hung_since = self._busy_since
        if not (self._was_late or self._has_failed):
            self._was_late = True
            log.warning(
                f"The monitor {self.name} has not answered for {seconds:g} s. Nothing waits for it, and it catches "
                "up if it answers before the program ends. Check its disk or its connection."
            )

    def _soon(self, job: Callable[[], None]) -> threading.Event:
        self._awaited.add(done := threading.Event())
        self._jobs.extend((job, done.set))
        self.hurry()
        is_hung = self._busy_since is not None and self._busy_since == self._hung_since
        # A forked process has no threads, and the client may call back from this one.
        if self._has_failed or is_hung or not self._thread.is_alive() or self._thread is threading.current_thread():
            done.set()
        return done

    def _serve(self) -> None:
        try:
            while not self.is_retired:
                self._wake.wait(INTERVAL)
                self._wake.clear()
                self._work()
            self._jobs.append(self._close)
            self._work()
        except BaseException as error:  # some clients call sys.exit
            self._fail(error)

    def _work(self) -> None:
        rows: list[Row] = []
        for _ in range(len(self._jobs)):
            if isinstance(job := self._jobs.popleft(), Row):
                rows.append(job)
            else:
                self._write(rows)
                self._call(job)
                rows = []
        self._write(rows)

    def _write(self, rows: list[Row]) -> None:
        if rows:
            self._call(self._open)
            self._call(functools.partial(self._client.write, rows))

    def _call(self, job: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        job()
        self._busy_since = None

    def _open(self) -> None:
        if not self._is_open:
            self._client.open(lambda: wait({self: self._soon(lambda: None)}, EXIT_SECONDS))
            self._is_open = True

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._client.close()

    def _fail(self, error: BaseException) -> None:
        self._has_failed = True
        if isinstance(error, ImportError) and self._client.package:
            fix = f"Install it with `pip install {self._client.package}`"
        else:
            fix = "Mend that for the next run"
        cause, where = f"{type(error).__name__}: {error}".rstrip("."), "".join(traceback.format_exception(error))
        # Comet's errors quote the key, wherever it came from.
        for key in (self._client.api_key, getattr(error, "api_key", None), *map(os.environ.get, KEY_VARIABLES)):
            if key and isinstance(key, str):
                cause, where = cause.replace(key, "<API key>"), where.replace(key, "<API key>")
        log.warning(
            f"The monitor {self.name} failed, and training goes on without it. {cause}. "
            f"{fix}, or set {self.name}.enabled to false."
        )
        log.debug(f"Where {self.name} failed:\n{where}")
        self._jobs.clear()
        for done in list(self._awaited):
            done.set()
        with suppress(BaseException):
            self._close()


def wait(events: dict[Channel, threading.Event], seconds: float) -> None:
    """For `seconds` in all. A channel that takes longer is reported."""
    deadline = time.monotonic() + seconds
    for channel, done in events.items():
        if not done.wait(max(0.0, deadline - time.monotonic())):
            channel.report_late(seconds)


@functools.cache
def _close_at_exit() -> None:
    def close() -> None:
        wait({channel: channel.close() for channel in list(_channels)}, EXIT_SECONDS)

    # The clients' own handlers in atexit would run first, and multiprocessing's workers run none. The hook that
    # concurrent.futures uses comes before all that.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(close)  # type: ignore[attr-defined]
    atexit.register(close)  # for a thread that trains on after the main one has ended

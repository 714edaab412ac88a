"""`profile`, and what it gives."""

import gzip
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from zoo.compat.profiling import is_profiler_on
from zoo.errors import ArgumentError, InputError
from zoo.observe import marks
from zoo.observe.meter import Meter, Traffic
from zoo.profiling import drawing, tables
from zoo.profiling.ceiling import Rates, ceiling
from zoo.profiling.subject import Subject
from zoo.profiling.summary import ModuleCost, PhaseCost, Summary, summarize
from zoo.profiling.tensors import Allocation
from zoo.profiling.trace import require_whole, torch_profiler, trace_of, write_whole
from zoo.profiling.watching import Watch

SHOWN_DEPTH = 5


def profile(model_or_engine: Any, *, trace: bool = True) -> "Profile":
    """A context manager that measures all that this thread runs inside of it, and books it to the model's modules.

    Without `trace`, torch's profiler stays off, and there is no Chrome trace.
    """
    return Profile(model_or_engine, trace)


class Profile:
    """Has its figures once the `with` block has ended. They are this rank's, and nothing here is collective."""

    def __init__(self, model_or_engine: Any, trace: bool) -> None:
        if not isinstance(trace, bool):
            raise ArgumentError(f"trace must be True or False, not {trace!r}. Give a path to export_chrome_trace.")
        self._subject: Subject | None = Subject(model_or_engine)
        self._traces, self._trace = trace, b""
        self._running: tuple[ExitStack, Watch, Meter, Any] | None = None
        self._summary: Summary | None = None
        self._ceiling: Rates | None = None

    def __enter__(self) -> "Profile":
        if self._subject is None:
            raise InputError("A profile runs once. Call zoo.profile again.")
        if marks.watcher is not None:
            raise InputError("Another zoo.profile is on, perhaps that of the config's flops_profiler. End it first.")
        if self._traces and is_profiler_on():
            raise InputError("torch's profiler is on already. End it first, or pass trace=False to zoo.profile.")
        device = self._subject.device
        with ExitStack() as stack:
            profiler = stack.enter_context(torch_profiler(device)) if self._traces else None
            meter, watch = stack.enter_context(Meter(device, collectives=True)), Watch(self._subject)
            stack.enter_context(watch.running())
            self._running, self._subject = (stack.pop_all(), watch, meter, profiler), None
        return self

    def __exit__(self, *error: object) -> None:
        if self._running is None:
            return
        stack, watch, meter, profiler = self._running
        if watch.thread != threading.get_ident():
            raise InputError("A profile must end in the thread that began it.")
        self._running = None
        stack.close()
        self._summary = summarize(watch, meter.take().collectives)
        self._trace = trace_of(profiler) if profiler else b""

    @property
    def parameters(self) -> int:
        return self.modules[""].parameters

    @property
    def flops(self) -> int:
        return sum(phase.flops for phase in self.phases.values())

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases.values())

    @property
    def phases(self) -> dict[str, PhaseCost]:
        return self._figures.phases

    @property
    def modules(self) -> dict[str, ModuleCost]:
        """By path. The model's is ""."""
        return self._figures.modules

    @property
    def collectives(self) -> dict[tuple[str, str], Traffic]:
        """By name and transport."""
        return self._figures.collectives

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of each kind of tensor, at that kind's peak."""
        return self._figures.most

    @property
    def peak_bytes(self) -> int:
        return sum(self._figures.peak.values())

    @property
    def largest_tensors(self) -> list[Allocation]:
        """Of those that were alive at the peak."""
        return self._figures.largest

    @property
    def utilization(self) -> Rates | None:
        """FLOPs and bytes a second, as shares of the ceiling. The first use in a process measures that."""
        if (best := self._best) is None:
            return None
        return Rates(self.flops / self.seconds / best.flops, self._figures.bytes_read / self.seconds / best.bytes)

    def table(self, depth: int | None = None, top: int | None = None, detailed: bool = True) -> str:
        """Down to `depth` levels of modules. Numbered ones share a row, unless only the `top` slowest are shown."""
        for name, value, least in (("depth", depth, 0), ("top", top, 1)):
            if value is not None and (type(value) is not int or value < least):
                raise InputError(f"{name} is {value!r}. Pass a whole number from {least} on, or None for all.")
        return tables.as_text(tables.sections(self._figures, self._best, depth, top, detailed))

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> Path:
        """For Perfetto or chrome://tracing. A name that ends in .gz is compressed."""
        if not isinstance(path, (str, os.PathLike)):
            raise ArgumentError(f"export_chrome_trace() takes the path of a file, not {type(path).__name__}.")
        if self._figures and not self._traces:
            raise InputError("This profile has no trace. Leave trace=False out.")
        require_whole(self._trace)
        return write_whole(path, gzip.compress(self._trace) if os.fspath(path).endswith(".gz") else self._trace)

    def __repr__(self) -> str:
        return self.table(SHOWN_DEPTH) if self._summary else "<a zoo.profile that has not ended>"

    def _repr_html_(self) -> str | None:
        if self._summary is None:
            return None
        return drawing.as_html(tables.sections(self._summary, self._best, SHOWN_DEPTH, None, True), self._summary)

    @property
    def _figures(self) -> Summary:
        if self._summary is None:
            raise InputError("A profile has its figures once it has ended. Read them after `with zoo.profile(model):`.")
        return self._summary

    @property
    def _best(self) -> Rates | None:
        if self._ceiling is None:
            with marks.unwatched():
                self._ceiling = ceiling(self._figures.device, self._figures.dtype)
        return self._ceiling

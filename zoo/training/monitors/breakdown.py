"""What `wall_clock_breakdown`, `memory_breakdown`, `comms_logger` and `flops_profiler` switch on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from zoo.observe import memory
from zoo.observe.collectives import OPERATORS
from zoo.observe.logs import log, show
from zoo.observe.meter import Meter, Reading, Traffic
from zoo.training.config import WatchSpec

PHASES = {"forward": "forward", "backward": "backward", "optimizer": "step"}  # as DeepSpeed calls them
Figures = dict[str, float]


class Breakdown:
    """Measures this rank's part of each step."""

    def __init__(self, spec: WatchSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._has_timers = spec.wall_clock_breakdown or bool(spec.flops_profiler)
        self._meter = Meter(device, bool(spec.comms_logger)) if self._has_timers or spec.comms_logger else None
        self._profile: Any = None
        self._profiling = ExitStack()

    def listening(self) -> AbstractContextManager[Any]:
        return self._meter or nullcontext()

    def begin(self, engine: Any) -> None:
        if (wanted := self._spec.flops_profiler) and engine.global_step == wanted.profile_step:
            with _tolerating("flops_profiler"):
                from zoo.profiling import profile  # slow to import, and most runs do without

                self._profile = self._profiling.enter_context(profile(engine, trace=False))

    def abandon(self) -> None:
        self._profile = None
        with _tolerating("flops_profiler"):
            self._profiling.close()
        if self._meter:
            self._meter.take()

    def end(self, step: int, is_shown: bool) -> Figures:
        spec, figures, parts = self._spec, Figures(), []
        reading = self._meter.take() if self._meter else None
        if reading and self._has_timers:
            times = {name: 1e3 * reading.phases.get(phase, 0.0) for phase, name in PHASES.items()}
            figures |= {f"elapsed_time_ms_{name}": time for name, time in times.items()}
            if is_shown and spec.wall_clock_breakdown:
                parts += [f"{name} {time:.1f} ms" for name, time in zip(PHASES, times.values(), strict=True)]
        if spec.memory_breakdown:
            now, peak = (size / 2**30 for size in memory.usage(self._device))
            figures |= {"memory_gib": now, "peak_memory_gib": peak}
            if is_shown:
                parts.append(f"memory {now:.2f} GiB (peak {peak:.2f})")
        if reading and spec.comms_logger:
            for name, each in self._chosen(reading).items():
                figures |= {f"{name}_calls": each.calls, f"{name}_bytes": each.bytes, f"{name}_ms": 1e3 * each.seconds}
                if is_shown or spec.comms_logger.verbose:
                    parts.append(f"{each.calls} x {name} {each.bytes / 1e6:.3g} MB {1e3 * each.seconds:.1f} ms")
        if parts:
            show("  ".join([f"breakdown of step {step}:", *parts]))
        if self._profile is not None:
            with _tolerating("flops_profiler"):
                self._report(step, figures)
        return figures

    def _chosen(self, reading: Reading) -> dict[str, Traffic]:
        """Over all transports. DeepSpeed's names for one may be longer, as is all_gather_into_tensor."""
        wanted, chosen = self._spec.comms_logger, dict[str, Traffic]()
        assert wanted is not None
        asked = {max((name for name in OPERATORS if name in op), key=len, default=op) for op in wanted.prof_ops}
        for (name, _), traffic in reading.collectives.items():
            if wanted.prof_all or name in asked:
                chosen[name] = chosen[name] + traffic if name in chosen else traffic
        return chosen

    def _report(self, step: int, figures: Figures) -> None:
        wanted, found, self._profile = self._spec.flops_profiler, self._profile, None
        assert wanted is not None
        self._profiling.close()
        figures |= {"flops": float(found.flops), "parameters": float(found.parameters)}
        depth = None if wanted.module_depth < 0 else wanted.module_depth
        table = found.table(depth, None if wanted.detailed else max(1, wanted.top_modules))
        text = f"profile of step {step}:\n{table}"
        if not wanted.output_file:
            return show(text)
        from zoo.profiling.trace import write_whole

        path = Path(wanted.output_file).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, f"{text}\n".encode())
        return None


@contextmanager
def _tolerating(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"{key} failed, and training goes on without it. {type(error).__name__}: {error}")

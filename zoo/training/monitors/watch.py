"""Watches an engine's steps: counts their samples and tokens, times them, and tells the log and the monitors."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from zoo.observe.logs import log, show
from zoo.parallel import World
from zoo.training import batches
from zoo.training.config import Settings, WatchSpec
from zoo.training.monitors.breakdown import Breakdown
from zoo.training.monitors.client import LOSS, PREFIX, Row
from zoo.training.monitors.monitor import Monitor
from zoo.training.update import StepResult

_LABELS = ("labels", "shift_labels", "ignore_index")


class Watch:
    """It takes part in no exchange, so no rank ever waits for it."""

    def __init__(self, model: nn.Module, settings: Settings, world: World) -> None:
        spec, self._settings, self._is_first = settings.watch, settings, world.rank == 0
        if spec.log_level:
            log.setLevel(spec.log_level.upper())
        for fault in spec.faults if self._is_first else ():
            log.warning(fault)
        self.monitor = Monitor(spec.monitors, world)
        self._breakdown = Breakdown(spec if self._is_first else WatchSpec(), world.device)
        self._shifts_labels = batches.predicts_next_token(model)
        self._call: tuple[int, dict[str, Any]] = 1, {}  # the rows and labels of the latest forward pass
        self._calls: list[tuple[int, dict[str, Any]]] = []  # those that had a backward pass in this step
        self._start: float | None = None
        self._has_resumed = self._lacks_samples = False

    @contextmanager
    def working(self, engine: Any, is_whole_step: bool = False) -> Iterator[None]:
        """Around each call that is part of a step. The first begins it, and one that fails ends it."""
        if is_whole_step and self._start is not None:  # after a forward pass that led to no step
            self.abandon()
        if self._start is None:
            self._breakdown.begin(engine)
            self._start = time.perf_counter()
        try:
            with self._breakdown.listening():
                yield
        except BaseException:
            self._start = None
            self._breakdown.abandon()
            raise

    def abandon(self) -> None:
        self._start, self._calls = None, []
        self._breakdown.abandon()

    # ---- Counting ----

    def forward(self, engine: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        if not torch.is_grad_enabled():
            return nullcontext()
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim)
        self._call = next(map(len, tensors), 1), {name: kwargs[name] for name in _LABELS if name in kwargs}
        return self.working(engine)

    def backward(self) -> None:
        self._calls.append(self._call)

    def take_counts(self) -> tuple[int, int]:
        """The rows and labelled tokens of this rank's backward passes. As in DeepSpeed, a configured size counts."""
        calls, self._calls = self._calls, []
        rows = sum(self._settings.micro_batch_size or rows for rows, _ in calls)
        return rows, sum(batches.weigh(labels, self._shifts_labels) for _, labels in calls if _are_ids(labels))

    def saving(self, engine: Any) -> dict[str, int]:
        """The counters for a checkpoint. The figures that lead up to it are written now, in case the job is killed."""
        self.monitor.hurry()
        return {} if self._lacks_samples else {"global_samples": engine.global_samples}

    def resume(self, engine: Any, counters: dict[str, int]) -> None:
        """An older checkpoint holds no samples. Its steps are taken to have had the size of the next one."""
        self.abandon()
        samples = counters.get("global_samples")
        self._has_resumed, self._lacks_samples = True, samples is None
        size = (self._settings.micro_batch_size or 0) * self._settings.accumulation * engine.dp_size
        engine.global_samples = engine.global_step * size if samples is None else samples

    # ---- Telling ----

    def stepped(self, engine: Any, result: StepResult, rows: int, tokens: int) -> None:
        """`rows` and `tokens` are those of all ranks."""
        step, every = engine.global_step, self._settings.steps_per_print
        seconds = time.perf_counter() - (self._start or 0.0)
        before = (step - 1) * rows if self._lacks_samples else engine.global_samples
        engine.global_samples = before + rows
        if self._has_resumed:  # not before: a checkpoint that is loaded only to be looked at voids nothing
            self.monitor.rewind(before)
        self._start, self._calls, self._has_resumed, self._lacks_samples = None, [], False, False
        if not self._is_first:
            return
        if every and step % every == 0:
            show(f"step {step}  loss {result.loss:.4f}  grad norm {result.grad_norm:.3f}  lr {result.lr:.3g}")
        figures = self._breakdown.end(step, is_shown=step % (every or 1) == 0)
        if not self.monitor.enabled:
            return
        figures |= {
            "lr": engine.optimizer.param_groups[0]["lr"],  # the next step's, as in DeepSpeed
            "grad_norm": result.grad_norm,
            "global_step": step,
            "skipped_steps": engine.skipped_steps,
            "step_time_ms": 1e3 * seconds,
            "samples_per_second": rows / seconds,
        }
        if tokens:
            figures |= {"tokens": tokens, "tokens_per_second": tokens / seconds}
        if engine.dtype == torch.float16:
            figures["loss_scale"] = engine.loss_scale
        now, values = time.time(), {PREFIX + name: float(value) for name, value in figures.items()}
        self.monitor.put([Row(before, now, {LOSS: result.loss}), Row(before + rows, now, values)])

    def evaluated(self, engine: Any, loss: float) -> None:
        self.monitor.write_events([(f"{PREFIX}eval_loss", loss, engine.global_samples)])


def _are_ids(labels: dict[str, Any]) -> bool:
    found = labels.get("labels") if labels.get("shift_labels") is None else labels["shift_labels"]
    return isinstance(found, Tensor) and not found.is_floating_point()

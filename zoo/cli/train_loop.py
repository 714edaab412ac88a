"""The steps of `zoo train`: training, evaluating, saving and resuming."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from zoo.errors import CheckpointError, InputError
from zoo.parallel.world import World
from zoo.training.data import Plan
from zoo.training.data.rows import IGNORED


@dataclass
class Loop:
    engine: Any
    plan: Plan
    world: World
    console: Console
    folder: Path
    step: int = 0  # counts skipped steps too, since they use up data

    def resume(self, total: int) -> None:
        state = self.engine.load_checkpoint(self.folder)
        if not (isinstance(state, dict) and state.keys() >= {"step", "order", "optimizer"}):
            raise CheckpointError(f"The checkpoint in {self.folder} is not from zoo train. Choose another --output.")
        changes = self.plan.changes(state["order"])
        for name, value in self.optimizer_settings().items():
            if (saved := state["optimizer"].get(name)) != value:  # the checkpoint's value would win silently
                changes.append(f"the optimizer's {name} was {saved} and is now {value}")
        if state["step"] > total:
            changes.append(f"it is at step {state['step']}, and this run ends at {total}")
        if changes:
            raise InputError(
                f"Cannot resume from {self.folder}: {'; '.join(changes)}. Undo that, or choose another --output."
            )
        self.step = state["step"]
        self.console.print(f"Resuming after step {self.step}")

    def optimizer_settings(self) -> dict[str, Any]:
        """What must not change on resuming. What is off is None, as it is in runs that did not save it."""
        settings = self.engine.settings
        style = getattr(settings.weight_decay_schedule, "style", None)
        return settings.optimizer.params | {"lr_multipliers": settings.lr_multipliers or None, "decay schedule": style}

    def train(self, total: int, save_every: int, eval_every: int) -> None:
        with self.engine.monitor.paused() if self.step else nullcontext():  # resuming leaves no mark on the curves
            self.evaluate()
        batches = self.plan.train.batches(self.step, self.engine.dp_rank, self.engine.dp_size)
        with self.progress(total) as show:
            while self.step < total:
                outcome = self.take_step(batches)
                self.step += 1
                show(outcome)
                if save_every and (self.step % save_every == 0 or self.step == total):
                    state = {"step": self.step, "order": self.plan.order(), "optimizer": self.optimizer_settings()}
                    self.engine.save_checkpoint(self.folder, f"step{self.step}", state)
                if self.step == total or (eval_every and self.step % eval_every == 0):
                    self.evaluate()
        self.engine.wait_for_checkpoint()

    def take_step(self, batches: Iterator[tuple[Any, int]]) -> str:
        began = time.perf_counter()
        with self.world.together():  # a mapped file is checked as it is read
            batch, tokens = next(batches)
        if not self.world.max([bool((batch["labels"] != IGNORED).any())])[0]:
            return "skipped: no token of these rows carries loss"
        result = self.engine.train_step(batch)
        speed = tokens / (time.perf_counter() - began)
        skipped = "  skipped: the gradients overflowed" if result.skipped else ""
        return f"loss {result.loss:.4f}  lr {result.lr:.2e}  {speed:,.0f} tokens/s{skipped}"

    def evaluate(self) -> None:
        if rows := self.plan.held_out:
            rank, ranks, settings = self.engine.dp_rank, self.engine.dp_size, self.engine.settings
            size = settings.micro_batch_size or -(-rows.batch_size // (ranks * settings.accumulation))
            self.console.print(f"step {self.step}  eval loss {self.engine.evaluate(rows.once(size, rank, ranks)):.4f}")

    @contextmanager
    def progress(self, total: int) -> Iterator[Callable[[str], None]]:
        if self.console.quiet or not self.console.is_interactive:
            yield lambda text: self.console.print(f"step {self.step}/{total}  {text}")
            return
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        with Progress(*columns, console=self.console, refresh_per_second=2, speed_estimate_period=600) as bar:
            task = bar.add_task("", total=total, completed=self.step)
            yield lambda text: bar.update(task, completed=self.step, description=text)

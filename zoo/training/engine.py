"""What `init_training` returns."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo import checkpoint
from zoo.errors import ArgumentError, InputError, UnsupportedError, ZooWarning
from zoo.inference.api import parse_dtype
from zoo.observe.logs import log
from zoo.observe.marks import phase
from zoo.training import batches
from zoo.training.access import Access
from zoo.training.batches import Batch
from zoo.training.by_name import TensorsByName
from zoo.training.checkpoints import Checkpointer
from zoo.training.fusion.state import training_of
from zoo.training.generation import Generation
from zoo.training.monitors.watch import Watch
from zoo.training.offload.shards import restoring
from zoo.training.passes import BoundLossFn, Passes
from zoo.training.pipeline.passes import PipelinedPasses
from zoo.training.pipeline.turn import ONLY_WHOLE_BATCHES
from zoo.training.update import StepResult, Updater
from zoo.training.zero import Replicas

LossFn = Callable[[Any, Any], Any]
Folder = str | os.PathLike[str]


class Engine(TensorsByName):
    """Trains `module`. All ranks must make the same calls of its methods. Other attributes are the module's."""

    def __init__(self, zero: Replicas, updater: Updater, dtype: torch.dtype, dtypes: dict[str, torch.dtype]) -> None:
        self.module: Any = zero.model
        self.optimizer, self.lr_scheduler, self.settings = updater.optimizer, updater.scheduler, updater.settings
        self._layout = layout = zero.layout
        self.dp_rank, self.dp_size, self.device = layout.data.rank, layout.data.size, layout.world.device
        self.dtype = dtype  # that it computes in
        self.global_step = self.skipped_steps = self.global_samples = 0
        self._zero, self._world, self._updater, self._stored_dtypes = zero, layout.world, updater, dtypes
        keep = self.settings.keep_checkpoints
        self._checkpoints = Checkpointer(
            self.module, self.optimizer, self.lr_scheduler, updater.scaler, self._world, keep
        )
        self._access = Access(zero, self.optimizer)
        stages = training.stages if (training := training_of(self.module)) else None
        needs = zero, self._access, updater.scaler, dtype
        self._passes = PipelinedPasses(stages, *needs) if stages else Passes(*needs)
        self._generation = Generation(zero, dtype)
        self._trainable = self._trainable_names()
        self._losses: list[Tensor] = []  # of the backward passes since the last optimizer step, weighted
        self._micro_steps, self._awaits_step, self._is_last = 0, False, False
        self._watch = Watch(self.module, self.settings, self._world)
        self.monitor = self._watch.monitor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "module":
            raise AttributeError(name)
        return getattr(self.module, name)

    def train(self, mode: bool = True) -> "Engine":
        self.module.train(mode)
        return self

    def eval(self) -> "Engine":
        return self.train(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The module's forward pass, in the compute type, with the arguments moved to the device."""
        with self._watch.forward(self, args, kwargs):
            return self._passes.forward(*args, **kwargs)

    forward = __call__

    # ---- One micro-batch at a time ----

    def backward(self, loss: Tensor, *, weight: float | None = None, is_last: bool | None = None) -> None:
        """Adds the gradient of a micro-batch's mean loss. `weight` is its share of the step, and `is_last` whether the
        next `step` updates. By default both follow from `gradient_accumulation_steps`."""
        self._require_no_pipeline()
        weight = 1 / self.settings.accumulation if weight is None else weight
        is_last = self._micro_steps + 1 >= self.settings.accumulation if is_last is None else is_last
        if self._passes.has_gradient(loss):
            with self._or_start_over(), self._watch.working(self):
                self._passes.backward(loss, weight, is_last)
        self._watch.backward()
        self._losses.append(loss.detach().reshape(()).float() * weight)
        self._awaits_step, self._is_last = True, is_last

    def step(self) -> StepResult | None:
        """Ends a micro-batch. After each `gradient_accumulation_steps` of them, updates the weights."""
        self._require_no_pipeline()
        if not self._awaits_step:
            raise InputError("step() must follow engine.backward(loss), which takes the place of loss.backward().")
        self._micro_steps, self._awaits_step = self._micro_steps + 1, False
        if not self._is_last:
            return None
        with self._updating():
            total, rows, tokens = self._layout.data.sum([float(sum(self._losses)), *self._watch.take_counts()])
            result = self._update(1.0, total / self.dp_size, 0)
        self._watch.stepped(self, result, round(rows), round(tokens))
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients of an unfinished step. Its micro-batches still count towards the next update."""
        if self._losses:
            place = self._micro_steps, self._awaits_step
            self._start_over()
            self._watch.abandon()
            self._micro_steps, self._awaits_step = place
        else:  # another engine's backward pass, or the script's own, may have left some
            self._zero.drop_gradients()

    # ---- A whole batch at a time ----

    def train_step(self, batch: Batch | list[Batch], loss_fn: LossFn | None = None) -> StepResult:
        """One optimizer step on this rank's share of the global batch, as if one process took it whole.
        A list is that share as micro-batches."""
        if self._losses:
            raise InputError("train_step() would mix with the gradients of backward(). Finish that step with step().")
        self._zero.meet()
        with self._world.together():
            parts = self._split(batch)
        with self._or_start_over(), self._watch.working(self, is_whole_step=True):
            weighting = self._passes.accumulate(parts, self._bound(loss_fn))
        with self._updating():
            result = self._update(*weighting.finish(sum(map(batches.count_rows, parts))), are_untouched=True)
        self._watch.stepped(self, result, round(weighting.rows), result.tokens)
        return result

    def evaluate(self, data: Iterable[Batch | list[Batch]] | Batch, loss_fn: LossFn | None = None) -> float:
        """The mean loss over all ranks' batches, in eval mode. Ranks may hold different numbers of them."""
        parts = (part for batch in ([data] if isinstance(data, Mapping) else data) for part in self._split(batch))
        modes = [(module, module.training) for module in self.module.modules()]
        self.eval()
        try:
            with phase("evaluate"):
                loss = self._passes.evaluate(parts, self._bound(loss_fn))
        finally:
            for module, mode in modes:
                module.training = mode
        self._watch.evaluated(self, loss)
        return loss

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The module's `generate`, fused and replayed, on a copy of the current weights that lasts for the call."""
        with phase("generate"), self._passes.running():
            return self._generation(*self._passes.on_device((args, kwargs)))

    # ---- Saving and loading ----

    def save_checkpoint(
        self, folder: Folder, tag: str | None = None, state: Any = None, *, asynchronous: bool | None = None
    ) -> Path:
        """Saves all that a run needs to go on, with the user's `state`, and returns the checkpoint's folder."""
        if self._losses:
            message = "The gradients of this unfinished step are not saved. Save after a step that updated the weights."
            warnings.warn(message, ZooWarning, stacklevel=2)
        counters = {"global_step": self.global_step, "skipped_steps": self.skipped_steps} | self._watch.saving(self)
        tag = f"global_step{self.global_step}" if tag is None else tag
        asynchronous = self.settings.async_checkpoints if asynchronous is None else asynchronous
        with self._masters():
            return self._checkpoints.save(folder, tag, counters, state, asynchronous)

    def load_checkpoint(self, folder: Folder, tag: str | None = None, *, weights_only: bool = False) -> Any:
        """Resumes from `tag`, or from the newest complete checkpoint, and returns the user's state."""
        with restoring(self._zero), self._masters():
            counters, state = self._checkpoints.load(folder, tag, weights_only)
            self._start_over()
        if not weights_only:
            self._count_steps(counters["global_step"], counters["skipped_steps"])
            self._watch.resume(self, counters)
        return state

    def wait_for_checkpoint(self) -> None:
        self._checkpoints.wait()

    def save_pretrained(self, folder: Folder, *, dtype: Any = None, max_shard_size: int | str = "2GB") -> None:
        """For plain transformers, diffusers or PEFT. By default each weight has the type that it came in."""
        chosen = parse_dtype(dtype)
        dtypes = {
            name: chosen if chosen and own.is_floating_point else own for name, own in self._stored_dtypes.items()
        }
        with self._masters():
            checkpoint.save_pretrained(self.module, folder, self._world, dtypes, max_shard_size)

    def full_state_dict(self) -> dict[str, Tensor]:
        """Copies of the master weights, whole and on the CPU, on every rank."""
        with self._masters():
            return checkpoint.full_state_dict(self.module, self._world)

    # ---- Private ----

    @property
    def _holds_whole_model(self) -> bool:
        """Whether `module` shows whole weights on every rank. They may be copies in the compute type."""
        return self.settings.stage < 3 and self._layout.mesh is None

    def _split(self, batch: Any) -> list[Batch]:
        if isinstance(batch, list) and batch and all(isinstance(part, Mapping) for part in batch):
            return [whole for part in batch for whole in batches.split(part, None, 1)]  # which checks it
        return batches.split(batch, self.settings.micro_batch_size, self.settings.accumulation)

    def _bound(self, loss_fn: LossFn | None) -> BoundLossFn:
        if type(loss_fn).__module__ == torch.nn.MSELoss.__module__:
            raise ArgumentError("loss_fn is called as loss_fn(model, batch). Wrap this loss in such a function.")
        return partial(loss_fn, self) if loss_fn else None

    def _require_no_pipeline(self) -> None:
        if self._layout.pipeline.size > 1:
            raise UnsupportedError(ONLY_WHOLE_BATCHES)

    def _update(self, scale: float, loss: float, tokens: int, are_untouched: bool = False) -> StepResult:
        if changed := self._trainable_names() - self._trainable:
            raise InputError(f"{min(changed)} was added or unfrozen after init_training. Do that before the call.")
        result = self._updater.update(scale, loss, tokens, are_untouched=are_untouched)
        self._count_steps(self.global_step + 1, self.skipped_steps + result.skipped)
        if result.skipped and self._world.rank == 0:
            log.warning(
                f"Step {self.global_step} was skipped: a gradient is not finite (loss scale {self.loss_scale:g})."
            )
        self._updater.scaler.update(result.skipped)
        return result

    def _count_steps(self, done: int, skipped: int) -> None:
        self.global_step, self.skipped_steps = done, skipped
        self._updater.done = done - skipped
        if layer_drop := self._passes.layer_drop:
            layer_drop.begin(done)

    def _trainable_names(self) -> set[str]:
        return {name for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def _start_over(self) -> None:
        self._zero.drop_gradients()
        self._losses, self._micro_steps, self._awaits_step, self._passes.has_grads = [], 0, False, False

    @contextmanager
    def _or_start_over(self) -> Iterator[None]:
        """A step that fails half-way leaves no gradients for the next."""
        try:
            yield
        except BaseException:
            self._zero.recover()
            self._start_over()
            self._watch.abandon()
            raise

    @contextmanager
    def _masters(self) -> Iterator[None]:
        with self._world.guard(), self._zero.masters():
            yield

    @contextmanager
    def _updating(self) -> Iterator[None]:
        with (
            self._watch.working(self),
            phase("optimizer"),
            self._masters(),
            self._access.during("the optimizer's step"),
        ):
            try:
                yield
            finally:
                self._start_over()

"""One optimizer step: the global norm, skipping, unscaling, clipping and the schedule."""

import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from zoo.checkpoint.rows import local
from zoo.errors import ZooWarning
from zoo.ops.training import Kernels
from zoo.parallel.holdings import holdings_of
from zoo.parallel.layout import Layout
from zoo.training.adamw import FusedAdamW
from zoo.training.config import Settings
from zoo.training.fusion.state import training_of
from zoo.training.groups import multiplied_rates
from zoo.training.offload.adamw import DiskAdamW
from zoo.training.parallel import gradients
from zoo.training.scaler import LossScaler
from zoo.training.schedules import DecaySchedule

_stepping: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()  # by an engine, right now


@dataclass(frozen=True)
class StepResult:
    loss: float  # of the whole batch, over all ranks
    grad_norm: float  # before clipping
    lr: float  # that this step used, in the first group and before any multiplier
    skipped: bool  # a gradient was not finite, so no weight changed
    tokens: int = 0  # labelled tokens, or whatever else the loss is a mean of; 0 from `step`


@dataclass
class Updater:
    optimizer: torch.optim.Optimizer
    scheduler: Any
    scaler: LossScaler
    settings: Settings
    model: nn.Module
    layout: Layout
    kernels: Callable[[torch.device], Kernels]
    decay: DecaySchedule | None
    done: int = 0  # updates that were not skipped

    def __post_init__(self) -> None:
        self.optimizer.register_step_pre_hook(partial(_warn_unless_by_engine, weakref.ref(self)))

    @torch.no_grad()
    def update(self, scale: float, loss: float, tokens: int, are_untouched: bool = False) -> StepResult:
        """Collective. The gradients are to be multiplied by `scale`, and divided by the loss scale.

        They `are_untouched` if no code of the user's has run since the last backward pass.
        """
        groups, clipping = self.optimizer.param_groups, self.settings.clipping
        if holdings := holdings_of(self.model):
            gradients.complete(self.model, holdings)
        updated = [p for group in groups for p in group["params"] if p.grad is not None]
        scale /= self.scaler.scale
        squares = self._squares(updated, are_untouched and not holdings)
        norm, lr = math.sqrt(self.layout.world.sum([squares])[0]) * scale, float(groups[0]["lr"])
        skipped = not math.isfinite(norm)
        if not skipped:
            scale *= min(1.0, clipping / (norm + 1e-6)) if clipping else 1.0
            if self.decay is not None:
                self.decay.apply(self.optimizer, self.done)
            with multiplied_rates(self.optimizer):
                self._step(updated, scale)
            if self.scheduler is not None:
                self.scheduler.step()
        return StepResult(loss, norm, lr, skipped, tokens)

    def _step(self, parameters: list[Any], scale: float) -> None:
        _stepping.add(self.optimizer)
        try:
            if isinstance(self.optimizer, FusedAdamW):
                self.optimizer.step(grad_scale=scale)
            else:
                if parameters and scale != 1:
                    torch._foreach_mul_([local(parameter.grad) for parameter in parameters], scale)
                self.optimizer.step()
        finally:
            _stepping.discard(self.optimizer)

    def _squares(self, parameters: Iterable[Any], are_untouched: bool) -> float:
        """This rank's part of the sum of squares, in which a number that several ranks hold counts once."""
        kinds, holdings = defaultdict(list), holdings_of(self.model)
        held = holdings.by_parameter(self.model) if holdings else {}
        for parameter in parameters:
            grad, holding = parameter.grad, held.get(parameter)
            holders = self.layout.expert_zero if holding and "expert" in holding.cuts else self.layout.zero
            copies = holders.size // (grad.device_mesh.shape[-1] if isinstance(grad, DTensor) else 1)
            for rows in gradients.counted(grad, holding, self.layout) if holding else [local(grad)]:
                kinds[rows.device, copies].append(rows)
        if isinstance(self.optimizer, DiskAdamW):
            sums = self.optimizer.squares(kinds.values(), are_untouched)
        else:
            sums = [self.kernels(device).squares(rows) for (device, _), rows in kinds.items()]
        return sum(float(parts.cpu().double().sum()) / copies for parts, (_, copies) in zip(sums, kinds, strict=True))


def _warn_unless_by_engine(updater: Callable[[], Updater | None], optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer not in _stepping and (alive := updater()) and training_of(alive.model):
        message = (
            "optimizer.step() skips the engine's clipping and schedule, and ranks may not have averaged their "
            "gradients. Call engine.backward(loss) and engine.step() in place of loss.backward() and optimizer.step()."
        )
        warnings.warn(message, ZooWarning, stacklevel=3)

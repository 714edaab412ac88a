"""Weights the micro-batches' losses, so that their mean over all ranks is the whole batch's."""

import torch
from torch import Tensor

from zoo.errors import ArgumentError, InputError
from zoo.parallel.layout import Layout
from zoo.training.zero import Replicas


class Tally:
    """Sums the losses of `parts` micro-batches. Later ones only keep this rank in step, and weigh nothing."""

    takes_gradients = False

    def __init__(self, layout: Layout, parts: int) -> None:
        self._layout, self.parts = layout, parts
        self._summed, self._weights = torch.zeros((), device=layout.world.device), 0.0

    def add(self, index: int, loss: Tensor, weight: float) -> float:
        """Returns what to multiply this loss by for its backward pass."""
        if loss.numel() != 1:
            raise ArgumentError(f"The loss must be one number, but it has shape {tuple(loss.shape)}. Take its mean.")
        if weight := weight * (index < self.parts):
            self._summed, self._weights = self._summed + loss.detach().float().sum() * weight, self._weights + weight
        return weight

    def totals(self, *counts: int) -> list[float]:
        """Collective. The sum of all ranks' weighted losses, that of the weights, and those of `counts`."""
        return self._layout.data.sum([*self._from_last_stage(float(self._summed), self._weights), *counts])

    def _from_last_stage(self, *values: float) -> list[float]:
        stages = self._layout.pipeline
        return stages.sum(values if stages.rank + 1 == stages.size else [0.0] * len(values))


class Weighting(Tally):
    """For a step. Its total weight is known only at the end, so the gradients are divided by a guess at it, which
    keeps them at their usual size, as float16 needs."""

    takes_gradients = True
    rows = 0.0  # of all ranks, once finished

    def __init__(self, zero: Replicas, weights: list[int], has_loss_fn: bool) -> None:
        """Collective. `weights` are those that the micro-batches have unless a `loss_fn` says otherwise."""
        super().__init__(zero.layout, len(weights))
        self._zero, self._has_loss_fn = zero, has_loss_fn
        self._guess = max(1.0, *zero.layout.data.sum([sum(weights)]))

    def add(self, index: int, loss: Tensor, weight: float) -> float:
        ranks = self._layout.data
        if index == 0 and self._has_loss_fn:
            self._zero.meet()
            self._guess = ranks.sum([weight * self.parts])[0] or self._guess
        return super().add(index, loss, weight) * ranks.size / self._guess

    def finish(self, rows: int = 0) -> tuple[float, float, int]:
        """Collective. What the gradients are yet to be multiplied by, the batch's loss, and its weight."""
        (guess,), (total, weights, self.rows) = self._from_last_stage(self._guess), self.totals(rows)
        if not weights:
            raise InputError("No rank's batch has a labelled token. Leave some labels other than -100.")
        return guess / weights, total / weights, round(weights)

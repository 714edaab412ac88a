"""Runs the forward and backward passes of micro-batches."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from zoo import compat
from zoo.errors import ArgumentError, InputError
from zoo.observe.marks import phase
from zoo.training import batches
from zoo.training.access import Access
from zoo.training.batches import Batch
from zoo.training.fusion.forward import dropping_outputs
from zoo.training.fusion.state import training_of
from zoo.training.parallel.balance import Balance
from zoo.training.parallel.lockstep import DIFFERENT_BATCHES, in_step
from zoo.training.pipeline.turn import HandOn
from zoo.training.scaler import LossScaler
from zoo.training.weighting import Tally, Weighting
from zoo.training.zero import Replicas

BoundLossFn = Callable[[Batch], Any] | None  # the user's, with its first argument


class Passes:
    """One micro-batch after the other."""

    evaluates_at_once = 1  # micro-batches

    def __init__(self, zero: Replicas, access: Access, scaler: LossScaler, dtype: torch.dtype) -> None:
        self._zero, self._access, self._scaler, self._dtype = zero, access, scaler, dtype
        self._layout, self._world, self._device = zero.layout, zero.layout.world, zero.layout.world.device
        self._shifts_labels = batches.predicts_next_token(zero.model)
        self._has_cache, self._balance = compat.takes_use_cache(zero.model), Balance(zero)
        self.layer_drop = training.layer_drop if (training := training_of(zero.model)) else None
        self.has_grads = False  # of this step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_cache and all(kwargs.get(name) is None for name in compat.CACHE_NAMES):
            kwargs.setdefault("use_cache", False)  # most configs ask for one
        args, kwargs = self.on_device((args, kwargs))
        in_pass = self._access.during("a forward pass")
        with phase("forward"), self.running(), in_pass, in_step(self._layout, (args, kwargs)):
            return self._zero.model(*args, **kwargs)

    def has_gradient(self, loss: Tensor) -> bool:
        """Raises unless `loss` is fit for `backward`, or has a good reason not to be."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {type(loss).__name__}"
            raise ArgumentError(f"The loss must be a tensor of one number, but it {found}. Did the batch have labels?")
        # All that trains may lie in this step's dropped blocks.
        if not (loss.requires_grad or (self.layer_drop and self.layer_drop.has_dropped and not self.has_grads)):
            raise InputError("The loss depends on no trainable weight. Compute it outside of torch.no_grad().")
        return loss.requires_grad

    def backward(self, loss: Tensor, factor: float, is_last: bool) -> None:
        # Each tensor rank has the whole loss, and their gradients add up.
        self._backward(loss.float() * (factor * self._scaler.scale / self._layout.tensor.size), is_last)
        self.has_grads = True

    def accumulate(self, parts: list[Batch], loss_fn: BoundLossFn) -> Weighting:
        """Collective. Makes the gradients of one step."""
        (count,) = self._world.max([len(parts)])
        weights = [batches.weigh(part, self._shifts_labels) for part in parts]
        self._run(_repeat_last(parts, count), count, loss_fn, tally := Weighting(self._zero, weights, bool(loss_fn)))
        return tally

    @torch.no_grad()
    def evaluate(self, parts: Iterator[Batch], loss_fn: BoundLossFn) -> float:
        """Collective. The mean loss."""
        total, weights, latest = 0.0, 0.0, list[Batch]()
        while True:
            with self._world.together():  # one rank's data may be bad
                try:
                    fresh = list(itertools.islice(parts, self.evaluates_at_once))
                finally:
                    self._zero.meet()
            most, fewest = self._layout.sequence.max(self._layout.tensor.max([len(fresh), -len(fresh)]))
            count, differs = self._world.max([most, most != -fewest])
            if differs:  # one that has no batch at all would not come to compare it
                raise InputError(DIFFERENT_BATCHES)
            if not count:
                break
            latest = fresh or latest[-1:]  # under stage 3 a rank that is through still has to gather
            if part := self._balance.stand_in(latest[-1] if latest else None):
                latest = latest or [part]
            self._run(_repeat_last(latest, count), count, loss_fn, tally := Tally(self._layout, len(fresh)))
            self._zero.meet()
            summed, weight = tally.totals()
            total, weights = total + summed, weights + weight
        with self._world.guard():
            self._zero.regroup()
        if not weights:
            raise InputError("There is nothing to evaluate: no rank has a batch with a labelled token.")
        return total / weights

    def on_device(self, arguments: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device), arguments)

    @contextmanager
    def running(self) -> Iterator[None]:
        # The cache of autocast would hold whole copies of weights that ZeRO has let go.
        cast = torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False)
        try:
            with self._world.guard(), cast:
                yield
        except BaseException as error:
            if not isinstance(error, HandOn):
                self._zero.recover()
            raise

    def _run(self, parts: list[Batch], count: int, loss_fn: BoundLossFn, tally: Tally) -> None:
        """Each rank has `count` parts, or none if it has nothing to evaluate."""
        for index, part in enumerate(parts):
            loss, weight = self._balance.across_ranks(partial(self._loss, part, loss_fn), index < tally.parts)
            has_gradient = tally.takes_gradients and self.has_gradient(loss)
            factor = tally.add(index, torch.as_tensor(loss), weight)
            if has_gradient:
                self.backward(loss, factor, is_last=index + 1 == count)

    def _loss(self, part: Batch, loss_fn: BoundLossFn) -> tuple[Tensor, float]:
        if loss_fn is None:
            with dropping_outputs():
                result = _own_loss(self.forward(**part))
            if result is None:
                raise InputError("The model returned no loss. Put labels in the batch, or pass loss_fn(model, batch).")
        else:
            with phase("forward"), self.running(), in_step(self._layout, part):  # it may draw noise or masks
                result = loss_fn(self.on_device(dict(part)))
        loss, weight = result if isinstance(result, tuple) else (result, batches.weigh(part, self._shifts_labels))
        if not 0 <= float(weight) < float("inf"):
            raise InputError(f"loss_fn returned the weight {float(weight)}. It must be a number, 0 or more.")
        return loss, float(weight)

    def _backward(self, objective: Tensor, is_last: bool) -> None:
        uncast = torch.autocast(self._device.type, enabled=False)
        with phase("backward"), self._world.guard(), uncast, self._access.during("a backward pass"):
            self._zero.backward(objective, is_last)


def _repeat_last(parts: list[Batch], count: int) -> list[Batch]:
    return parts + parts[-1:] * (count - len(parts))


def _own_loss(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)

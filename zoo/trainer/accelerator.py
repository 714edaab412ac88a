"""The Trainer's loop leaves the backward pass, the step and the dealing of data to accelerate. These send them to the
engine instead, also when a subclass makes the calls."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils._pytree import tree_leaves

from zoo.errors import UnsupportedError
from zoo.parallel.layout import Layout
from zoo.trainer.model import OnEngine
from zoo.training.engine import Engine
from zoo.training.update import StepResult


class EngineOptimizer(AcceleratedOptimizer):
    """Its groups and state are those of the engine's optimizer."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.optimizer, device_placement=False)
        self.engine, self.was_skipped = engine, False
        # The loop asks for the norm before the step, which measures it, but reads it only afterwards.
        self.grad_norm = torch.zeros((), dtype=torch.float64, device="cpu")

    def step(self, closure: None = None) -> None:
        if self.engine.settings.sizes.pp == 1 and (result := self.engine.step()):  # a pipeline has stepped already
            self.note(result)

    def note(self, result: StepResult) -> None:
        self.was_skipped = result.skipped
        self.grad_norm.fill_(result.grad_norm)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:  # accelerate's does nothing while gradients accumulate
            self.engine.zero_grad()


class EngineAccelerator(Accelerator):
    """Its processes are the data-parallel ranks: those that work on one share of the batch count as one."""

    layout: Layout
    engine_optimizer: EngineOptimizer
    take_loss: Callable[[Tensor], None] | None = None  # in a pipeline, which runs the backward passes itself

    @classmethod
    def adopt(cls, accelerator: Any, layout: Layout) -> None:
        accelerator.__class__, accelerator.layout = cls, layout
        accelerator.scaler = None  # the engine scales the loss
        if layout.sizes.per_batch > 1:  # dispatching would deal by the job's ranks
            accelerator.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return self.layout.data.size

    @property
    def process_index(self) -> int:
        return self.layout.data.rank

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.engine_optimizer.was_skipped

    def backward(self, loss: Tensor, **options: Any) -> None:
        """The Trainer has scaled `loss` to its share of the step."""
        for name in (name for name, value in options.items() if value):
            raise UnsupportedError(f"zoo.Trainer's backward pass does not take {name}. Add the losses up instead.")
        if self.take_loss:
            return self.take_loss(loss)
        engine = self.engine_optimizer.engine
        engine.backward(loss, weight=1.0, is_last=self.sync_gradients)
        if not self.sync_gradients:
            engine.step()
        return None

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError("zoo.Trainer clips within the optimizer's step. Set max_grad_norm instead.")

    def unwrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return model.module if isinstance(model, OnEngine) else super().unwrap_model(model, *args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        if self.layout.sizes.per_batch == 1:
            return super().gather(tensor)
        return recursively_apply(self._gather_rows, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        has_objects = use_gather_object or not all(isinstance(leaf, Tensor) for leaf in tree_leaves(input_data))
        if has_objects and self.layout.sizes.per_batch > 1:
            raise UnsupportedError(
                f"With {self.layout.sizes}, evaluation gathers only tensors. Leave other outputs out with ignore_keys."
            )
        return super().gather_for_metrics(input_data, use_gather_object)

    def _gather_rows(self, tensor: Tensor) -> Tensor:
        ranks = self.layout.data
        if ranks.size == 1:
            return tensor
        own = torch.atleast_1d(tensor).contiguous()
        parts = [torch.empty_like(own) for _ in range(ranks.size)]
        with ranks.guard():
            dist.all_gather(parts, own, ranks.group)
        return torch.cat(parts)

"""A pipeline calls the model itself, once on each stage, so the Trainer's steps become its `loss_fn`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo import compat
from zoo.training.batches import Batch

Step = Callable[[Batch], Any]


def train_window(accelerator: Any, window: list[Batch], training_step: Step) -> Tensor:
    """One update, on the micro-batches of an accumulation window. Returns the sum of their scaled losses."""
    optimizer, losses = accelerator.engine_optimizer, list[Tensor]()

    def loss_fn(engine: Any, part: Batch) -> tuple[Any, float]:
        losses.clear()
        training_step(part)
        return sum(losses) * len(window), 1.0  # the engine takes their mean

    accelerator.take_loss = losses.append
    try:
        result = optimizer.engine.train_step(window, loss_fn)
    finally:
        accelerator.take_loss = None
    optimizer.note(result)
    return torch.tensor(result.loss, device=optimizer.engine.device)


def predict_batch(accelerator: Any, batch: Batch, prediction_step: Step) -> Any:
    """The last stage's result, on all stages."""
    engine, results = accelerator.engine_optimizer.engine, []

    def loss_fn(engine: Any, part: Batch) -> tuple[Tensor, float]:
        results.append(prediction_step(part))  # which returns only on the last stage
        return torch.zeros((), device=engine.device), 1.0

    engine.evaluate([[batch]], loss_fn)
    (result,) = accelerator.layout.pipeline.gather(compat.map_tensors(Tensor.cpu, results))[-1]
    return compat.map_tensors(lambda tensor: tensor.to(engine.device), result)

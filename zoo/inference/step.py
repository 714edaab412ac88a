"""One decode step over fixed buffers: recorded once, then replayed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from zoo import ops
from zoo.containers import Stack
from zoo.graph import replayable
from zoo.inject.injection import Binding


class Step:
    """Reads `tokens`, `positions` and `cache`, one token a sequence.

    `run()` returns hidden states. With a head it returns logits, and moves `positions` and `cache` on by one.
    If it `samples`, it also leaves the next tokens in `tokens`.
    """

    def __init__(self, binding: Binding, batch: int, head: ops.Linear | None, samples: bool) -> None:
        stack = self._stack = binding.stack
        with torch.inference_mode(False):  # later calls write to these from outside inference mode
            self.tokens = torch.zeros(batch, dtype=torch.int64, device=stack.layout.device)
            self.positions = torch.zeros_like(self.tokens)
            self.cache = ops.CacheView(stack.layout, batch, tokens=1)
            frequencies = stack.frequencies(1)
            self._frequencies = None if frequencies is None else frequencies.clone()
            self.sampling = None if head is None else ops.SampleState(self.tokens, head.features)
            buffers = self.tokens, self.positions, self.cache, self._frequencies
            sampling = self.sampling if samples else None
            self.run = replayable(lambda: _run(stack, *buffers, head, sampling), binding.backend, binding.graph)

    def set_length(self, length: int) -> None:
        """Some kinds of RoPE scaling depend on the highest position."""
        if self._frequencies is not None and self._stack.rotary is not None:
            self._frequencies.copy_(self._stack.rotary.frequencies(length))


def _run(
    stack: Stack,
    tokens: Tensor,
    positions: Tensor,
    cache: ops.CacheView,
    frequencies: Tensor | None,
    head: ops.Linear | None,
    sampling: ops.SampleState | None,
) -> Tensor:
    x = stack.forward(tokens, positions, stack.context(cache, positions, frequencies))
    if head is None:
        return stack.hidden_state(x)
    logits = stack.logits(x, head)
    if sampling is not None:
        ops.sample(logits, sampling)
    ops.advance(positions, cache)
    return logits


@contextmanager
def borrow_step(binding: Binding, batch: int, head: ops.Linear | None = None, samples: bool = False) -> Iterator[Step]:
    # A step keeps its head's memory alive, so no other head can appear at the same address.
    tensors = () if head is None else (head.weight, head.bias)
    key = batch, samples, *((tensor.data_ptr(), tensor.shape) for tensor in tensors if tensor is not None)
    with binding.steps.lend(key, lambda: Step(binding, batch, head, samples)) as step:
        yield step
        step.cache.release()

"""One decode step over fixed buffers: recorded once, then replayed."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zoo import ops
from zoo.cache import KVCache, Memory
from zoo.containers import Stack
from zoo.graph import fills_batches, recorded_batch, replayable
from zoo.inject.injection import Binding
from zoo.inject.watch import address_of


@dataclass(frozen=True)
class Continuation:
    """Where the steps go on after a prompt."""

    cache: KVCache
    mask: Tensor | None  # boolean; None without padding
    memory: Memory | None
    positions: Tensor  # of each sequence's next token


@dataclass(frozen=True)
class Buffers:
    tokens: Tensor
    positions: Tensor
    frequencies: Tensor | None
    cache: ops.CacheView
    memory: ops.CacheView | None  # for cross-attention
    sampling: ops.SampleState | None


class Step:
    """Feeds one token a sequence, for a batch of up to `rows`.

    `run()` returns hidden states. With a head it returns logits, leaves the next tokens in the buffer that
    it read, and moves the positions and the cache on by one. A step for `scored` tokens a sequence returns
    the logits after each, and neither picks nor moves.
    """

    def __init__(self, binding: Binding, rows: int, head: ops.Linear | None, scored: int = 0) -> None:
        stack, backend = binding.stack, binding.backend
        self._rotary, frequencies = stack.rotary, stack.frequencies(1)
        with torch.inference_mode(False):  # later calls write to these from outside inference mode
            self._inputs = torch.zeros(2, rows * (scored or 1), dtype=torch.int64, device=stack.layout.device)
            tokens, positions = self._inputs
            view = functools.partial(ops.CacheView, stack.layout, rows, scored or 1, has_filler=fills_batches(backend))
            self.buffers = buffers = Buffers(
                tokens=tokens,
                positions=positions,
                frequencies=None if frequencies is None else frequencies.clone(),
                cache=view(),
                memory=view(is_fixed=True) if stack.cross_attentions else None,
                sampling=None if head is None or scored else ops.SampleState(tokens, stack.vocab_of(head)),
            )
            function = functools.partial(_run, stack, buffers, head)
            self.run = replayable(
                function, backend, functools.partial(_rehearse, stack, buffers), binding.graph, stack.team
            )

    def start(self, batch: int, positions: Tensor, length: int, tokens: Tensor | None = None) -> None:
        buffers = self.buffers
        if batch < len(buffers.tokens):  # what an earlier, larger batch left in the spare rows may be out of range
            buffers.positions.zero_()
        buffers.positions[:batch] = positions
        if tokens is not None:
            buffers.tokens[:batch] = tokens
        self.set_length(length)

    def feed(self, tokens: list[int], position: int) -> None:
        """For a step that scores one sequence's `tokens`, from that row of the position table on."""
        self._inputs.copy_(torch.from_numpy(np.array([tokens, range(position, position + len(tokens))], np.int64)))

    def sampling(self, batch: int) -> ops.SampleState:
        assert self.buffers.sampling is not None
        return self.buffers.sampling.first(batch)

    def set_length(self, length: int) -> None:
        """Some kinds of RoPE scaling depend on the highest position."""
        if self.buffers.frequencies is not None and self._rotary is not None:
            self.buffers.frequencies.copy_(self._rotary.frequencies(length))


def _run(stack: Stack, buffers: Buffers, head: ops.Linear | None) -> Tensor:
    context = stack.context(buffers.cache, buffers.positions, buffers.frequencies, buffers.memory)
    x = stack.forward(buffers.tokens, buffers.positions, context)
    if head is None:
        return stack.hidden_state(x)
    logits = stack.logits(x, head)
    if buffers.sampling is not None:
        ops.sample(logits, buffers.sampling)
        ops.advance(buffers.positions, buffers.cache)
    return logits


def _rehearse(stack: Stack, buffers: Buffers, seed: int) -> list[Tensor]:
    """Other tokens, positions, cache, length and padding for each seed, so that anything frozen in a graph shows."""
    embedding, rows, past = stack.embedding, buffers.cache.batch, 2 + seed
    counting = torch.arange(len(buffers.tokens), device=stack.layout.device) + seed
    buffers.tokens.copy_(counting * 7 % embedding.vocab)
    buffers.positions.copy_(counting if embedding.positions is None else counting % len(embedding.positions))

    def make_up(view: ops.CacheView) -> Tensor:
        cache = KVCache(stack.layout, rows, past + view.tokens, kept=False)
        slot = cache.storage[0]
        slot.copy_((torch.arange(slot.numel(), device=slot.device) + seed).float().sin().view_as(slot))
        cache.length = past
        cache.attach(view, (counting[:rows, None] % 2 == 0) if seed else None)
        return slot

    slots = [make_up(view) for view in (buffers.cache, buffers.memory) if view is not None]
    if buffers.sampling is not None:
        buffers.sampling.status.zero_()
    return [buffers.tokens, buffers.positions, *slots]


@contextmanager
def borrow_step(
    binding: Binding, batch: int, head: ops.Linear | None = None, memory: Memory | None = None, scored: int = 0
) -> Iterator[Step]:
    # A step keeps its head's memory alive, so no other head can appear at the same address.
    tensors = () if head is None else (head.weight, head.bias)
    head_key = tuple((address_of(tensor), tensor.shape) for tensor in tensors if tensor is not None)

    def borrow() -> Step:
        rows = recorded_batch(binding.backend, batch)
        loan = binding.steps.lend((rows, head_key, scored), lambda: Step(binding, rows, head, scored))
        return loans.enter_context(loan)

    with ExitStack() as loans:
        step = binding.attempt(borrow)
        step.run.take_over()
        if (view := step.buffers.memory) is not None:
            assert memory is not None
            memory.attach(view)
            loans.callback(view.release)
        yield step
        step.buffers.cache.release()

"""One sequence in a model's cache, and the recorded steps that extend it."""

import sys
from contextlib import ExitStack
from functools import cached_property

import torch
from torch import Tensor

from zoo import ops
from zoo.inference.request import check_positions
from zoo.inference.step import Continuation, Step, borrow_step
from zoo.inject.injection import Binding


class Cursor:
    """The cache's length alone says which tokens count, so to take one back costs nothing."""

    def __init__(self, binding: Binding, head: ops.Linear, start: Continuation, loans: ExitStack) -> None:
        self.binding, self._head, self._loans = binding, head, loans
        self._stack, self._cache, self._mask, self._memory = binding.stack, start.cache, start.mask, start.memory
        self.position = int(start.positions.max())  # of the next token that is fed
        self._steps: dict[int, Step] = {}
        self._picks_at: int | None = None  # the position for which the plain step is set

    @cached_property
    def sampling(self) -> ops.SampleState:
        return self._step(0).sampling(1)

    def room(self) -> int:
        """How many tokens one step may feed, so that each gets what a step of its own would give it."""
        rotary, in_table = self._stack.rotary, self._stack.embedding.position_limit - self.position
        if rotary is None or rotary.steady_length is None:
            return in_table
        if self.position < rotary.steady_length:
            return min(in_table, rotary.steady_length - self.position)
        return min(in_table, sys.maxsize if self._rope_settles else 1)

    def score(self, tokens: list[int]) -> Tensor:
        """The logits after each token. None of the tokens counts until `move`."""
        step, first = self._step(len(tokens)), self.position + self._stack.embedding.position_offset
        self._prepare(step, len(tokens))
        self._cache.attach(step.buffers.cache, self._mask)
        step.feed(tokens, first)
        self._picks_at = None
        return step.run()

    def pick(self) -> list[list[int]]:
        """The plain step: feeds the token in `sampling`, and gives the next one and its status, each in a list."""
        step, is_set = self._step(0), self._picks_at == self.position and not self._cache.is_full
        self._prepare(step, 1)
        if not is_set:
            self._cache.attach(step.buffers.cache, self._mask)
            step.buffers.positions.fill_(self.position + self._stack.embedding.position_offset)
        step.run()
        self._picks_at = self.position + 1
        return step.run.download(self.sampling.tokens, self.sampling.status)()

    def move(self, count: int) -> None:
        """Keeps that many of the tokens that were just fed. A negative count takes tokens back."""
        self._cache.length += count
        self.position += count

    @cached_property
    def _rope_settles(self) -> bool:
        """LongRoPE changes its frequencies once, and dynamic scaling with each token."""
        rotary = self._stack.rotary
        assert rotary is not None and rotary.steady_length is not None
        return torch.equal(rotary.frequencies(rotary.steady_length + 1), rotary.frequencies(2 * self.position + 2))

    def _prepare(self, step: Step, count: int) -> None:
        check_positions(self._stack.embedding, 0, self.position + count - 1)
        if self._stack.rotary is not None and self._stack.rotary.varies_at(self.position + 1):
            step.set_length(self.position + 1)
        self._cache.reserve(count)

    def _step(self, scored: int) -> Step:
        if (step := self._steps.get(scored)) is None:
            loan = borrow_step(self.binding, 1, self._head, self._memory, scored)
            step = self._steps[scored] = self._loans.enter_context(loan)
            step.set_length(self.position + 1)
        return step

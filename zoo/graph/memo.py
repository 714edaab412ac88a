"""Keeps what is computed from the prompt alone, such as cross-attention's keys and values, from step to step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

Compute = Callable[[Tensor], list[Tensor]]
Fingerprint = Callable[[Sequence[Tensor]], Tensor]

_serving: ContextVar["tuple[Memo, Tensor | None, bool] | None"] = ContextVar("zoo_memo", default=None)


@dataclass(eq=False)
class _Entry:
    weights: Sequence[Tensor]
    compute: Compute
    results: list[Tensor]


class Memo:
    """For prompts of one shape and type, and one caller at a time. Results never move, so a graph may read them."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._entries: dict[tuple[int, ...], _Entry] = {}  # by the ids of the weights
        self._mark: Tensor | None = None

    def refresh(self, prompt: Tensor | None) -> None:
        """Goes by the bits, as neither identity nor version shows an edit through `.data` or in inference mode."""
        if prompt is None or not self._entries:
            return
        mark = self._mark_of(prompt)
        if self._mark is None or not torch.equal(mark, self._mark):
            for entry in self._entries.values():
                for kept, fresh in zip(entry.results, entry.compute(prompt), strict=True):
                    kept.copy_(fresh)
            self._mark = mark

    @contextmanager
    def serving(self, prompt: Tensor | None, learns: bool = True) -> Iterator[None]:
        """After `refresh`. Nothing can be learnt during a capture, which computes nothing."""
        known, token = len(self._entries), _serving.set((self, prompt, learns))
        try:
            yield
        finally:
            _serving.reset(token)
        if prompt is not None and len(self._entries) > known:
            self._mark = self._mark_of(prompt)

    def _mark_of(self, prompt: Tensor) -> Tensor:
        return self._fingerprint([prompt, *(weight for entry in self._entries.values() for weight in entry.weights)])


def remembered(source: Tensor, weights: Sequence[Tensor], compute: Compute) -> list[Tensor]:
    """`compute(source)`, which must depend on nothing else but `weights`. The results must not be written to."""
    memo, prompt, learns = _serving.get() or (None, None, False)
    if memo is None or source is not prompt:
        return compute(source)
    key = tuple(map(id, weights))
    if entry := memo._entries.get(key):
        return entry.results
    results = compute(source)
    if learns:
        memo._entries[key] = _Entry(weights, compute, results)
    return results

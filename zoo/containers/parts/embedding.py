"""Tokens and their positions: tables and RoPE."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo import ops
from zoo.parallel.layers import Part


@dataclass(frozen=True)
class Embedding:
    tokens: Tensor
    project: ops.Linear | None
    positions: Tensor | None
    position_offset: int  # the row of `positions` that holds position 0
    norm: ops.Norm | None
    part: Part | None = None  # if `tokens` are only this rank's rows
    token_scale: float = 1.0  # of the rows that are looked up
    input_scale: float = 1.0  # of those, and of embeddings that the caller gives
    max_positions: int = sys.maxsize  # without a table of them

    @property
    def vocab(self) -> int:
        return len(self.tokens) if self.part is None else self.part.split.length

    def look_up(self, ids: Tensor) -> Tensor:
        if self.part is None:
            return _scaled(ops.embed(ids, self.tokens), self.token_scale)
        rows = ops.all_reduce(ops.embed(ids, self.tokens, first=self.part.first), self.part.team)
        return _scaled(rows, self.token_scale)

    @cached_property
    def position_limit(self) -> int:
        return self.max_positions if self.positions is None else len(self.positions) - self.position_offset

    def __call__(self, inputs: Tensor, position_rows: Tensor) -> Tensor:
        """`inputs` are token ids, or their embeddings in float32."""
        x = _scaled(inputs if inputs.is_floating_point() else self.look_up(inputs), self.input_scale)
        if self.project is not None:
            x = ops.linear(x, self.project)
        if self.positions is not None:
            x = ops.embed(position_rows, self.positions, residual=x)
        return x if self.norm is None else ops.norm(x, self.norm)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else ops.norm(x, None, scale=scale)


@dataclass(frozen=True)
class Rotary:
    """A model may have several kinds of RoPE, as for layers with a window and without."""

    scales: dict[str, float]  # by kind
    steady_length: int | None  # past this length the frequencies depend on the length
    sources: tuple[Callable[[int], Tensor], ...]
    device: torch.device

    def frequencies(self, length: int) -> Tensor:
        """[kinds, pairs]"""
        return torch.stack([source(length).to(self.device, torch.float32) for source in self.sources])

    def tables(self, positions: Tensor, frequencies: Tensor) -> dict[str, Tensor]:
        kinds = zip(self.scales.items(), frequencies, strict=True)
        return {kind: ops.rope_table(positions, own, scale) for (kind, scale), own in kinds}

    def varies_at(self, length: int) -> bool:
        return self.steady_length is not None and length > self.steady_length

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

    @property
    def vocab(self) -> int:
        return len(self.tokens) if self.part is None else self.part.split.length

    def look_up(self, ids: Tensor) -> Tensor:
        if self.part is None:
            return ops.embed(ids, self.tokens)
        return ops.all_reduce(ops.embed(ids, self.tokens, first=self.part.first), self.part.team)

    @cached_property
    def position_limit(self) -> int:
        return sys.maxsize if self.positions is None else len(self.positions) - self.position_offset

    def __call__(self, inputs: Tensor, position_rows: Tensor) -> Tensor:
        """`inputs` are token ids, or their embeddings in float32."""
        x = inputs if inputs.is_floating_point() else self.look_up(inputs)
        if self.project is not None:
            x = ops.linear(x, self.project)
        if self.positions is not None:
            x = ops.embed(position_rows, self.positions, residual=x)
        return x if self.norm is None else ops.norm(x, self.norm)


@dataclass(frozen=True)
class Rotary:
    scale: float
    steady_length: int | None  # past this length the frequencies depend on the length
    source: Callable[[int], Tensor]
    device: torch.device

    def frequencies(self, length: int) -> Tensor:
        return self.source(length).to(self.device, torch.float32).contiguous()

    def varies_at(self, length: int) -> bool:
        return self.steady_length is not None and length > self.steady_length

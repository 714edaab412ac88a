"""A mixture of experts, and a way to collect its router's scores."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zoo import compat, ops

_scores: ContextVar[list[Tensor] | None] = ContextVar("zoo_router_scores", default=None)


def collecting_scores() -> AbstractContextManager[Any]:
    """Gives a list, to which each mixture that runs inside adds its router's scores."""
    return compat.set_to(_scores, [])


def note_scores(scores: Tensor) -> None:
    if (collected := _scores.get()) is not None:
        collected.append(scores)


@dataclass(frozen=True)
class Mixture:
    """Experts in the place of an MLP."""

    router: ops.Linear
    experts: ops.Experts
    team: ops.Team | None = None  # the ranks that hold each expert's other features

    def __call__(self, x: Tensor, *, residual: Tensor | None = None, norm: ops.Norm | None = None) -> Tensor:
        x = x if norm is None else ops.norm(x, norm)
        note_scores(scores := ops.linear(x, self.router))
        residual = None if self.team and self.team.rank else residual
        return ops.all_reduce(ops.experts(x, scores, self.experts, residual), self.team)

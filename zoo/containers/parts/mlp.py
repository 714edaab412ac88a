"""The MLP, gated or not, and the projection that ends any branch."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from zoo import ops


def add_projection(x: Tensor, linear: ops.Linear, residual: Tensor | None, team: ops.Team | None) -> Tensor:
    """residual + linear(x), where each rank has some of the input's features, and rank 0 adds the residual."""
    return ops.all_reduce(ops.linear(x, linear, residual=None if team and team.rank else residual), team)


@dataclass(frozen=True)
class MLP:
    up: ops.Linear
    gate: ops.Linear | None
    activation: ops.Activation
    down: ops.Linear
    team: ops.Team | None = None  # the ranks that hold the other features
    is_packed: bool = False  # `up` gives the gate's features, and then its own

    def __call__(self, x: Tensor, *, residual: Tensor | None = None, norm: ops.Norm | None = None) -> Tensor:
        gate, up = self._halves if self.is_packed else (self.gate, self.up)
        hidden = ops.linear(x, up, norm=norm, activation=self.activation, gate=gate, dtype=self.down.weight.dtype)
        return add_projection(hidden, self.down, residual, self.team)

    @cached_property
    def _halves(self) -> tuple[ops.Linear, ops.Linear]:
        biases = (None, None) if self.up.bias is None else self.up.bias.chunk(2)
        gate, up = map(ops.Linear, self.up.weight.chunk(2), biases)
        return gate, up

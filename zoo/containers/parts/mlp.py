from dataclasses import dataclass

from torch import Tensor

from zoo import ops


def add_projection(x: Tensor, linear: ops.Linear, residual: Tensor, team: ops.Team | None) -> Tensor:
    """residual + linear(x), where each rank has some of the input's features, and rank 0 adds the residual."""
    return ops.all_reduce(ops.linear(x, linear, residual=None if team and team.rank else residual), team)


@dataclass(frozen=True)
class MLP:
    up: ops.Linear
    gate: ops.Linear | None
    activation: ops.Activation
    down: ops.Linear
    team: ops.Team | None = None  # the ranks that hold the other features

    def __call__(self, x: Tensor, *, residual: Tensor, norm: ops.Norm | None = None) -> Tensor:
        dtype = self.down.weight.dtype
        hidden = ops.linear(x, self.up, norm=norm, activation=self.activation, gate=self.gate, dtype=dtype)
        return add_projection(hidden, self.down, residual, self.team)

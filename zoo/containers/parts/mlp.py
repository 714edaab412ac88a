from dataclasses import dataclass

from torch import Tensor

from zoo import ops


@dataclass(frozen=True)
class MLP:
    up: ops.Linear
    gate: ops.Linear | None
    activation: ops.Activation
    down: ops.Linear

    def __call__(self, x: Tensor, *, residual: Tensor, norm: ops.Norm | None = None) -> Tensor:
        dtype = self.down.weight.dtype
        hidden = ops.linear(x, self.up, norm=norm, activation=self.activation, gate=self.gate, dtype=dtype)
        return ops.linear(hidden, self.down, residual=residual)

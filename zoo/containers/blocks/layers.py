"""Single layers. Each can add a residual, or leave its bias to the op that reads its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from zoo.ops import Linear
from zoo.ops.diffusion import Conv, DiffusionOps, GroupNorm
from zoo.ops.diffusion.stacking import stacked
from zoo.ops.training import Branch


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def channels_first(x: Tensor) -> Tensor:
    return x.movedim(-1, 1)


@dataclass(eq=False)
class LinearContainer:
    linear: Linear

    def __call__(self, ops: DiffusionOps, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.linear, residual)

    def branch(self, ops: DiffusionOps, x: Tensor) -> Branch:
        return Branch(ops.linear(x, Linear(self.linear.weight)), self.linear.bias)


@dataclass(eq=False)
class ConvContainer:
    conv: Conv

    def __call__(self, ops: DiffusionOps, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.conv(x, self.conv, residual)

    def branch(self, ops: DiffusionOps, x: Tensor) -> Branch:
        return Branch(ops.conv(x, replace(self.conv, bias=None)), self.conv.bias)


@dataclass(eq=False)
class GroupNormContainer:
    norm: GroupNorm

    def __call__(self, ops: DiffusionOps, x: Tensor) -> Tensor:
        return ops.group_norm(Branch(x), self.norm)


@dataclass(eq=False)
class Called:
    """A layer that runs as a module, because an adapter or a hook is on it. The block around it stays fused."""

    module: Callable[[Tensor], Tensor]
    takes_images: bool = False

    def __call__(self, ops: DiffusionOps, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = self.module(channels_first(x)).movedim(1, -1) if self.takes_images else self.module(x)
        out = out.to(x.dtype).contiguous()
        return out if residual is None else ops.bias_residual(Branch(out), residual)

    def branch(self, ops: DiffusionOps, x: Tensor) -> Branch:
        return Branch(self(ops, x))


Layer = LinearContainer | ConvContainer | Called


def project(ops: DiffusionOps, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """Each layer's result, from one product where their weights are stacked."""
    linears = [layer.linear for layer in layers if isinstance(layer, LinearContainer)]
    if ops.stacks and len(linears) == len(layers) and (whole := stacked(linears)):
        return list(ops.linear(x, whole).split([linear.features for linear in linears], -1))
    return [layer(ops, x) for layer in layers]

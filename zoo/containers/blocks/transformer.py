"""The transformer blocks of a UNet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zoo.containers.blocks.attention import AttentionContainer, CalledAttention
from zoo.containers.blocks.layers import Called, Layer, LinearContainer
from zoo.ops import Activation, Linear, Norm
from zoo.ops.diffusion import DiffusionOps, GroupNorm
from zoo.ops.training import NO_DROPOUT, Branch


@dataclass(eq=False)
class FeedForward:
    up: Layer
    activation: Activation
    gated: bool  # the second half of the features gates the first
    down: Layer

    def __call__(self, ops: DiffusionOps, x: Tensor, residual: Tensor) -> Tensor:
        up, *gate = map(_by_row, self._halves(ops, x) if self.gated else [self.up.branch(ops, x)])
        hidden = ops.kernels.activate(up, gate[0] if gate else None, self.activation)
        return self.down(ops, hidden.unflatten(0, x.shape[:-1]), residual)

    def _halves(self, ops: DiffusionOps, x: Tensor) -> list[Branch]:
        if not isinstance(self.up, LinearContainer):
            return [Branch(half) for half in self.up(ops, x).chunk(2, -1)]
        weight, bias = self.up.linear.weight, self.up.linear.bias
        halves = zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        return [LinearContainer(Linear(*half)).branch(ops, x) for half in halves]


@dataclass(eq=False)
class TransformerContainer:
    """Pre-norm attentions, then a feed-forward layer. The residual is float32 within the block."""

    attentions: Sequence[tuple[Norm, AttentionContainer | CalledAttention]]
    norm: Norm
    feed_forward: FeedForward | Called

    def __call__(self, ops: DiffusionOps, x: Tensor, *inputs: tuple[Any, Tensor | None]) -> Tensor:
        """`inputs` are each attention's context and mask."""

        def add_and_norm(residual: Tensor | None, branch: Branch, norm: Norm) -> tuple[Tensor, Tensor]:
            residual, normed = ops.kernels.residual_norm(residual, _by_row(branch), NO_DROPOUT, norm, x.dtype)
            return residual, normed.view(x.shape)

        residual, branch = None, Branch(x)
        for (norm, attention), (context, mask) in zip(self.attentions, inputs, strict=True):
            residual, normed = add_and_norm(residual, branch, norm)
            branch = attention.branch(ops, normed, context, mask)
        residual, normed = add_and_norm(residual, branch, self.norm)
        return self.feed_forward(ops, normed, residual.view(x.shape))


@dataclass(eq=False)
class ImageTransformerContainer:
    """Takes an image's pixels through transformer blocks as tokens. With channels last, that moves no memory."""

    norm: GroupNorm
    project_in: Layer
    project_out: Layer
    projects_tokens: bool  # with linear layers, not convolutions

    def __call__(self, ops: DiffusionOps, x: Tensor, blocks: Callable[[Tensor], Tensor]) -> Tensor:
        source = x.flatten(1, 2) if self.projects_tokens else x
        hidden = self.project_in(ops, ops.group_norm(Branch(source), self.norm))
        hidden = blocks(hidden.flatten(1, -2)).to(x.dtype).contiguous().view(hidden.shape)
        return self.project_out(ops, hidden, source).view(x.shape)


def _by_row(branch: Branch) -> Branch:
    return Branch(branch.product.flatten(0, -2), branch.bias)

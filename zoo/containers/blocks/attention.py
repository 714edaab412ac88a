"""Self- and cross-attention without a cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zoo.containers.blocks.layers import Layer, LinearContainer, project
from zoo.graph.memo import remembered
from zoo.ops.diffusion import DiffusionOps, GroupNorm
from zoo.ops.training import Branch


@dataclass(eq=False)
class AttentionContainer:
    query: Layer
    key: Layer
    value: Layer
    out: Layer
    head_dim: int
    scale: float

    def branch(self, ops: DiffusionOps, x: Tensor, context: Any, mask: Tensor | None) -> Branch:
        return self.out.branch(ops, self.attend(ops, x, context, mask))

    def attend(self, ops: DiffusionOps, x: Tensor, context: Tensor | None, mask: Tensor | None) -> Tensor:
        """`mask` is added to the scores. It is [batch, queries or 1, keys], with or without an axis for the heads."""
        if context is None:
            projections = project(ops, x, (self.query, self.key, self.value))
        else:
            projections = [self.query(ops, x), *self._keys_and_values(ops, context, x)]
        query, key, value = (features.unflatten(-1, (-1, self.head_dim)) for features in projections)
        bias = mask[:, None] if mask is not None and mask.ndim == 3 else mask
        return ops.attention(query, key, value, self.scale, bias).flatten(2)

    def _keys_and_values(self, ops: DiffusionOps, context: Tensor, like: Tensor) -> list[Tensor]:
        layers, dtype = (self.key, self.value), like.dtype

        def compute(context: Tensor) -> list[Tensor]:
            return project(ops, context.to(dtype).contiguous(), layers)

        linears = [layer.linear for layer in layers if isinstance(layer, LinearContainer)]
        if len(linears) < len(layers):
            return compute(context)
        return remembered(context, [x for each in linears for x in (each.weight, each.bias) if x is not None], compute)


@dataclass(eq=False)
class CalledAttention:
    """Runs as a module, because it has a hook or a processor of the user's."""

    module: Callable[[Tensor, Any, Tensor | None], Tensor]

    def branch(self, ops: DiffusionOps, x: Tensor, context: Any, mask: Tensor | None) -> Branch:
        return Branch(self.module(x, context, mask).to(x.dtype))


@dataclass(eq=False)
class ImageAttentionContainer:
    """Attention as a block of its own, over tokens or an image's pixels."""

    norm: GroupNorm | None
    attention: AttentionContainer
    adds_input: bool
    divisor: float

    def __call__(self, ops: DiffusionOps, x: Tensor, context: Tensor | None, mask: Tensor | None) -> Tensor:
        tokens = x.flatten(1, -2)
        hidden = ops.group_norm(Branch(tokens), self.norm) if self.norm else tokens
        hidden = self.attention.attend(ops, hidden, context, mask)
        out = self.attention.out(ops, hidden, tokens if self.adds_input else None).unflatten(1, x.shape[1:-1])
        return out if self.divisor == 1 else out / self.divisor

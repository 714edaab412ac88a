"""Attention over a prompt's tokens and an image's together, as in Flux."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.containers.blocks.layers import Layer, project
from zoo.ops.diffusion import DiffusionOps


@dataclass(eq=False)
class Projections:
    """Those of one kind of token."""

    qkv: tuple[Layer, ...]
    query_norm: Callable[[Tensor], Tensor]
    key_norm: Callable[[Tensor], Tensor]
    out: Layer | None

    def heads(self, ops: DiffusionOps, x: Tensor, head_dim: int) -> list[Tensor]:
        query, key, value = (features.unflatten(-1, (-1, head_dim)) for features in project(ops, x, self.qkv))
        return [self.query_norm(query).to(x.dtype), self.key_norm(key).to(x.dtype), value]

    def finish(self, ops: DiffusionOps, x: Tensor) -> Tensor:
        return self.out(ops, x.contiguous()) if self.out else x


@dataclass(eq=False)
class JointAttentionContainer:
    image: Projections
    prompt: Projections | None
    head_dim: int

    def __call__(
        self, ops: DiffusionOps, x: Tensor, prompt: Tensor | None, rope: tuple[Tensor, Tensor] | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        heads = self.image.heads(ops, x, self.head_dim)
        if self.prompt and prompt is not None:
            pairs = zip(self.prompt.heads(ops, prompt, self.head_dim), heads, strict=True)
            heads = [torch.cat(pair, 1) for pair in pairs]
        query, key, value = heads
        if rope is not None:
            query, key = _rotated(query, *rope), _rotated(key, *rope)
        out = ops.attention(query, key, value, self.head_dim**-0.5).flatten(2)
        if self.prompt is None:
            return out
        return self.image.finish(ops, out[:, -x.shape[1] :]), self.prompt.finish(ops, out[:, : -x.shape[1]])


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each feature turns with its neighbour. The tables are [tokens, head_dim]."""
    x = heads.float()
    partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x * cos[:, None].to(x.device)).addcmul_(partners, sin[:, None].to(x.device)).to(heads.dtype)

from dataclasses import dataclass

from torch import Tensor

from zoo import ops
from zoo.containers.parts.mlp import add_projection


@dataclass(frozen=True)
class Context:
    """What all layers of one call share."""

    cache: ops.CacheView
    rope: Tensor | None

    def norm(self, x: Tensor, norm: ops.Norm) -> Tensor:
        return ops.norm(x, norm)


@dataclass(frozen=True)
class Attention:
    layer: int
    head_dim: int
    qkv: ops.QKV
    scoring: ops.Scoring
    out: ops.Linear
    team: ops.Team | None = None  # the ranks that hold the other heads

    def __call__(self, x: Tensor, context: Context, *, residual: Tensor, norm: ops.Norm | None = None) -> Tensor:
        query = ops.qkv(x, self.qkv, context.cache, self.layer, norm=norm, rope=context.rope)
        attended = ops.attention(query, self.scoring, context.cache, self.layer)
        return add_projection(attended, self.out, residual, self.team)

"""Self- and cross-attention over a cache, and the context that a call hands to each layer."""

from dataclasses import dataclass

from torch import Tensor

from zoo import ops
from zoo.containers.parts.mlp import add_projection


class KeysWritten(Exception):
    """Leaves a block whose output nobody needs, whatever its container does around the attention."""


@dataclass(frozen=True)
class Context:
    """What all layers of one call share."""

    cache: ops.CacheView
    ropes: dict[str, Tensor]  # by kind
    memory: ops.CacheView | None = None  # the keys and values of an encoder's output
    keys_only: bool = False  # raise KeysWritten once the cache is filled

    def norm(self, x: Tensor, norm: ops.Norm | None) -> Tensor:
        return ops.norm(x, norm)

    def add(self, x: Tensor, branch: Tensor, norm: ops.Norm | None, scale: float) -> Tensor:
        return ops.norm(branch, norm, scale=scale, residual=x)


@dataclass(frozen=True)
class Attention:
    layer: int
    head_dim: int
    qkv: ops.QKV
    scoring: ops.Scoring
    out: ops.Linear
    team: ops.Team | None = None  # the ranks that hold the other heads
    rope: str | None = ""  # its kind, if the model has any
    pairs_neighbours: bool = False
    head_norms: ops.HeadNorms | None = None

    def __call__(
        self, x: Tensor, context: Context, *, residual: Tensor | None = None, norm: ops.Norm | None = None
    ) -> Tensor:
        cache, rope = context.cache, None if self.rope is None else context.ropes.get(self.rope)
        if self.head_norms or (rope is not None and (self.pairs_neighbours or rope.shape[1] < self.head_dim)):
            query = ops.qkv(x, self.qkv, cache, self.layer, norm=norm, rope=None)
            ops.rotate(query, cache, self.layer, rope, self.pairs_neighbours, self.head_norms, self.team)
        else:
            query = ops.qkv(x, self.qkv, cache, self.layer, norm=norm, rope=rope)
        if context.keys_only:
            raise KeysWritten
        return add_projection(ops.attention(query, self.scoring, cache, self.layer), self.out, residual, self.team)


@dataclass(frozen=True)
class CrossAttention:
    layer: int
    query: ops.Linear
    key: ops.Linear
    value: ops.Linear
    scoring: ops.Scoring
    out: ops.Linear
    team: ops.Team | None = None

    def __call__(self, x: Tensor, context: Context, *, residual: Tensor, norm: ops.Norm) -> Tensor:
        assert context.memory is not None
        query = ops.linear(x, self.query, norm=norm, dtype=context.memory.layout.dtype)
        attended = ops.attention(query, self.scoring, context.memory, self.layer)
        return add_projection(attended, self.out, residual, self.team)

    def remember(self, source: Tensor, slot: Tensor) -> None:
        """Projects the rows of an encoder's output into `slot`, which is [2, batch, heads, keys, head_dim]."""
        for linear, part in zip((self.key, self.value), slot.transpose(2, 3), strict=True):
            part.copy_(ops.linear(source, linear, dtype=slot.dtype).view(part.shape))

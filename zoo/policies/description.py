"""The words in which a policy describes an architecture. Each string is the path of a submodule."""

from dataclasses import dataclass, replace

from zoo.parallel.split import head_spans


@dataclass(frozen=True)
class Separate:
    """Queries, keys and values each have a projection."""

    query: str
    key: str
    value: str


@dataclass(frozen=True)
class Concatenated:
    """One projection gives all queries, then all keys, then all values."""

    path: str


@dataclass(frozen=True)
class Interleaved:
    """One projection gives the query, key and value of head 0, then those of head 1, and so on."""

    path: str


@dataclass(frozen=True)
class Gated:
    """activation(gate(x)) * up(x)"""

    gate: str
    up: str


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    """Paths within one block."""

    attn_norm: str
    qkv: Separate | Concatenated | Interleaved
    attn_out: str
    mlp_norm: str
    mlp_in: str | Gated
    activation: str
    mlp_out: str


@dataclass(frozen=True, kw_only=True)
class StackWeights:
    """Paths within the backbone, in the order in which they run. One that holds None in a model is skipped."""

    tokens: str
    project_in: str | None = None
    positions: str | None = None
    position_offset: int = 0
    embed_norm: str | None = None
    rotary: str | None = None
    final_norm: str | None = None
    project_out: str | None = None


@dataclass(frozen=True, kw_only=True)
class Dropouts:
    """Where training drops out. Each path leads to an nn.Dropout, or to an attribute that holds a rate."""

    embedding: str | None = None  # within the backbone; the others are within a block
    attention: str | None = None  # of the attention weights
    attn_out: str | None = None
    mlp_out: str | None = None


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    alibi_slopes: tuple[float, ...] | None = None

    def for_rank(self, rank: int, size: int) -> "AttentionSpec":
        queries, keys = (range(*span) for span in head_spans(self.heads, self.kv_heads, size)[rank])
        slopes = self.alibi_slopes and self.alibi_slopes[queries.start : queries.stop]
        return replace(self, heads=len(queries), kv_heads=len(keys), alibi_slopes=slopes)

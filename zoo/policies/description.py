"""The words in which a policy describes an architecture. Each string is the path of a submodule."""

import sys
from dataclasses import dataclass, replace

from torch import Tensor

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
    """One projection gives the query, key and value of head 0, then those of head 1, and so on.

    Where heads share a key and a value, all their queries come before those.
    """

    path: str


@dataclass(frozen=True)
class Gated:
    """activation(gate(x)) * up(x)"""

    gate: str
    up: str


@dataclass(frozen=True)
class Packed:
    """As `Gated`, from one projection that gives the gate's features first."""

    path: str


@dataclass(frozen=True)
class Experts:
    """A mixture in transformers' form. The softmax of the router's scores weighs its `top_k` best experts.

    The weights of those add up to 1, unless the router's `norm_topk_prob` is false.
    """

    router: str
    experts: str  # holds gate_up_proj, down_proj and act_fn


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    """Paths within one block. The two norms may be the same."""

    attn_norm: str | None
    qkv: Separate | Concatenated | Interleaved
    head_norms: tuple[str, str] | None = None  # of queries and keys: of each head, or of all heads together
    attn_out: str
    attn_out_norm: str | None = None  # for a SandwichContainer, as is mlp_out_norm
    mlp_norm: str | None
    mlp_in: str | Gated | Packed
    activation: str
    mlp_out: str
    mlp_out_norm: str | None = None
    experts: Experts | None = None  # in the place of the MLP, in each block that has them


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
    """Where training drops out. Each path leads to an nn.Dropout, or to an attribute that holds a rate.

    Where releases of transformers differ, it lists the choices with `|` between them.
    """

    embedding: str | None = None  # within the backbone; the others are within a block
    attention: str | None = None  # of the attention weights
    attn_out: str | None = None
    mlp_out: str | None = None
    router_jitter: str | None = None  # a mixture's input is multiplied by uniform noise within this of 1


@dataclass(frozen=True, kw_only=True)
class StackSpec:
    """Numbers for what comes before the blocks and after them."""

    input_scale: float = 1.0  # of the embeddings, the caller's too
    frequencies: Tensor | None = None  # of RoPE, where there is no rotary module to read them from
    max_positions: int = sys.maxsize  # where there is no table to tell that
    logit_scale: float = 1.0
    logit_cap: float = 0.0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    alibi_slopes: tuple[float, ...] | None = None
    cap: float = 0.0  # a score becomes cap * tanh(score / cap)
    rope: str | None = ""  # the layer's type, if the rotary module goes by that. None for a layer without RoPE
    pairs_neighbours: bool = False  # RoPE turns features 2i and 2i + 1 together, and not the two halves

    def for_rank(self, rank: int, size: int) -> "AttentionSpec":
        queries, keys = (range(*span) for span in head_spans(self.heads, self.kv_heads, size)[rank])
        slopes = self.alibi_slopes and self.alibi_slopes[queries.start : queries.stop]
        return replace(self, heads=len(queries), kv_heads=len(keys), alibi_slopes=slopes)

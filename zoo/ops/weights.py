"""What ops take as weights. The tensors are views of the model's own parameters."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from zoo.errors import InputError

Activation = Literal["none", "relu", "relu2", "silu", "gelu", "gelu_tanh", "quick_gelu"]


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor  # [features, input width]
    bias: Tensor | None = None

    @property
    def features(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, eq=False)
class Norm:
    kind: Literal["layer", "rms", "rms_plus_one"]  # the last multiplies by 1 + weight
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Heads:
    """The features of a projection that are queries, keys or values: head h starts at first + h * stride.

    Query heads may come in runs that lie side by side. `stride` then leads from one run to the next.
    """

    linear: Linear
    count: int
    first: int
    stride: int
    run: int = 1


@dataclass(frozen=True, eq=False)
class QKV:
    query: Heads
    key: Heads
    value: Heads

    @property
    def parts(self) -> tuple[Heads, Heads, Heads]:
        return self.query, self.key, self.value


@dataclass(frozen=True, eq=False)
class HeadNorms:
    """Of each query head and each key head. With `shares`, an RMSNorm of all query heads and one of all key heads."""

    query: Norm
    key: Norm
    shares: tuple[float, float] | None = None  # what one square counts in each mean, which ranks add up


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, of which each row takes the `top_k` with the best scores."""

    gate_up: Tensor  # [experts, 2 * features, width], the gate's features first
    down: Tensor  # [experts, width, features]
    activation: Activation
    top_k: int
    normalizes: bool  # the softmax is over the chosen experts alone


@dataclass(frozen=True, eq=False)
class LearnedBias:
    """A key that lies d before the query gets table[buckets[d]]. The last bucket serves all further keys."""

    table: Tensor  # [buckets, heads], dense only in the last
    buckets: Tensor  # int32

    def __post_init__(self) -> None:
        if not 0 <= self.buckets.min() <= self.buckets.max() < len(self.table):
            raise InputError(f"A bucket lies outside the table's {len(self.table)}.")


@dataclass(frozen=True, eq=False)
class Scoring:
    """How attention scores a key."""

    scale: float
    slopes: Tensor | None = None  # ALiBi, one float32 a head
    window: int = 0  # a query sees this many keys, its own among them; 0 for all
    # A padding token may see no key. SDPA gives it zeros; eager attention gives the mean of all values.
    average_when_blind: bool = False
    cap: float = 0.0  # a score becomes cap * tanh(score / cap); 0 for none
    learned: LearnedBias | None = None

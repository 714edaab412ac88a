"""What ops take as weights. The tensors are views of the model's own parameters."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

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
    kind: Literal["layer", "rms"]
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Heads:
    """The features of a projection that are queries, keys or values: head h starts at first + h * stride."""

    linear: Linear
    count: int
    first: int
    stride: int


@dataclass(frozen=True, eq=False)
class QKV:
    query: Heads
    key: Heads
    value: Heads

    @property
    def parts(self) -> tuple[Heads, Heads, Heads]:
        return self.query, self.key, self.value


@dataclass(frozen=True, eq=False)
class Scoring:
    """How attention scores a key."""

    scale: float
    slopes: Tensor | None = None  # ALiBi, one float32 a head
    window: int = 0  # a query sees this many keys, its own among them; 0 for all
    # A padding token may see no key. SDPA gives it zeros; eager attention gives the mean of all values.
    average_when_blind: bool = False

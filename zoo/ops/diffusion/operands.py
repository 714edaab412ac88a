"""What the diffusion ops take as weights. The tensors are the model's own parameters."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Conv:
    weight: Tensor  # [features, channels, size, size], at its fastest when channels-last
    bias: Tensor | None = None
    stride: int = 1
    padding: tuple[int, int] = (0, 0)  # zeros before and after, along both axes
    doubles: bool = False  # a nearest upsample by 2 comes first. Only for size 3, stride 1 and padding (1, 1)


@dataclass(frozen=True, eq=False)
class GroupNorm:
    groups: int
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None

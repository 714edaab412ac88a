"""The base of all containers of decoders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from zoo import ops
from zoo.containers.parts import MLP, Attention, Context, Mixture


@dataclass(frozen=True)
class Container(ABC):
    """The fused form of one block. It runs in the block's place, on the block's own parameters.

    Training runs the same `forward` on the parts of `zoo.containers.training`.
    """

    attn_norm: ops.Norm | None
    attention: Attention
    mlp_norm: ops.Norm | None
    mlp: MLP | Mixture

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor: ...

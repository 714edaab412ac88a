"""A block of T5's decoder, with a cache."""

from dataclasses import dataclass

from torch import Tensor

from zoo import ops
from zoo.containers.base import Container
from zoo.containers.parts import Context
from zoo.containers.parts.attention import CrossAttention


@dataclass(frozen=True, kw_only=True)
class T5Container(Container):
    """GPT-2's equations, with attention to the encoder's output between the two."""

    cross_norm: ops.Norm
    cross_attention: CrossAttention

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.attention(x, context, norm=self.attn_norm, residual=x)
        x = self.cross_attention(x, context, norm=self.cross_norm, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)

"""The block of Gemma 2 and 3, OLMo 2 and Granite."""

from dataclasses import dataclass

from torch import Tensor

from zoo import ops
from zoo.containers.base import Container
from zoo.containers.parts import Context


@dataclass(frozen=True)
class SandwichContainer(Container):
    """GPT-2's block, but each branch is normed or scaled before it joins the residual."""

    attn_out_norm: ops.Norm | None = None
    mlp_out_norm: ops.Norm | None = None
    branch_scale: float = 1.0

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = context.add(x, self.attention(x, context, norm=self.attn_norm), self.attn_out_norm, self.branch_scale)
        return context.add(x, self.mlp(x, norm=self.mlp_norm), self.mlp_out_norm, self.branch_scale)

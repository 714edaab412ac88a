"""BLOOM's block."""

from dataclasses import dataclass

from torch import Tensor

from zoo.containers.gpt2 import GPT2Container
from zoo.containers.parts import Context


@dataclass(frozen=True)
class BloomContainer(GPT2Container):
    """GPT-2's block, or a variant whose residuals branch off after the norms."""

    residual_after_norm: bool = False

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not self.residual_after_norm:
            return super().forward(x, context)
        x = context.norm(x, self.attn_norm)
        x = context.norm(self.attention(x, context, residual=x), self.mlp_norm)
        return self.mlp(x, residual=x)

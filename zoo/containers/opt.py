"""OPT's block."""

from dataclasses import dataclass

from torch import Tensor

from zoo.containers.gpt2 import GPT2Container
from zoo.containers.parts import Context


@dataclass(frozen=True)
class OPTContainer(GPT2Container):
    """GPT-2's block, or a variant whose norms follow the residual sums."""

    post_norm: bool = False

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not self.post_norm:
            return super().forward(x, context)
        x = context.norm(self.attention(x, context, residual=x), self.attn_norm)
        return context.norm(self.mlp(x, residual=x), self.mlp_norm)

"""The block of GPT-J, GPT-NeoX, Falcon and Phi."""

from dataclasses import dataclass

from torch import Tensor

from zoo.containers.gpt2 import GPT2Container
from zoo.containers.parts import Context


@dataclass(frozen=True)
class ParallelContainer(GPT2Container):
    """Attention and MLP both read the block's input, as in GPT-J. Some of these models can also do without that."""

    parallel: bool = True

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not self.parallel:
            return super().forward(x, context)
        attended = self.attention(x, context, norm=self.attn_norm, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=attended)

"""GPT-2's block, from which most others derive."""

from torch import Tensor

from zoo.containers.base import Container
from zoo.containers.parts import Context


class GPT2Container(Container):
    """Attention and then an MLP, each behind a norm and inside a residual connection."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.attention(x, context, norm=self.attn_norm, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)

"""Flux. Its adaptive norms run as they are."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from zoo import compat
from zoo.containers.blocks import JointAttentionContainer, Projections
from zoo.errors import UnsupportedError
from zoo.policies.blocks.attention import require_processor
from zoo.policies.blocks.form import BlockPolicy, Form, Noise, Run, refuse_extras
from zoo.policies.blocks.layers import LAYERS
from zoo.policies.blocks.reader import BlockReader


class FluxAttentionForm(Form):
    block = "FluxAttention"

    def __init__(self, read: BlockReader) -> None:
        block = read.block
        require_processor(read, block, "FluxAttnProcessor")
        read.require(not block.fused_projections, "the copies that fuse_qkv_projections makes")
        if not compat.has_default_attention_backend(block.processor):
            raise UnsupportedError("the chosen attention back end is kept")
        own, *added = (tuple(map(read.linear, layers)) for layers in self.stacks(block))
        image, prompt = Projections(own, block.norm_q, block.norm_k, None), None
        if added:
            image.out = read.linear(block.to_out[0], after=block.to_out[1])
            prompt = Projections(added[0], block.norm_added_q, block.norm_added_k, read.linear(block.to_add_out))
        self.container = JointAttentionContainer(image, prompt, block.head_dim)

    def forward(
        self,
        run: Run,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        refuse_extras((), kwargs)
        if attention_mask is not None or (encoder_hidden_states is None) != (self.container.prompt is None):
            raise UnsupportedError("there is no fused form of joint attention with a mask or without its prompt")
        prompt = None if encoder_hidden_states is None else run.tokens(encoder_hidden_states, 3)
        return self.container(run.ops, run.tokens(hidden_states, 3), prompt, image_rotary_emb)

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        prompt = None if block.added_kv_proj_dim is None else noise(2, 3, block.added_kv_proj_dim)
        angles = noise(7 if prompt is None else 10, block.head_dim).float()
        inputs = {"encoder_hidden_states": prompt, "image_rotary_emb": (angles.cos(), angles.sin())}
        return {"hidden_states": noise(2, 7, block.query_dim), **inputs}

    @staticmethod
    def stacks(block: Any) -> Sequence[Sequence[nn.Module]]:
        added = [] if block.added_kv_proj_dim is None else [(block.add_q_proj, block.add_k_proj, block.add_v_proj)]
        return [(block.to_q, block.to_k, block.to_v), *added]


class FluxPolicy(BlockPolicy):
    classes = ("FluxTransformer2DModel",)
    forms = (FluxAttentionForm, *LAYERS)

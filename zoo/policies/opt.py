"""OPT."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from zoo.containers import OPTContainer
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Separate, StackWeights


class OPTPolicy(DecoderPolicy):
    """Norms before or after, and projected embeddings. Not training with `layerdrop`."""

    model_types = ("opt",)
    container = OPTContainer
    blocks = "layers"
    stack = StackWeights(
        tokens="embed_tokens",
        project_in="project_in",
        positions="embed_positions",
        position_offset=2,
        final_norm="final_layer_norm",
        project_out="project_out",
    )
    weights = BlockWeights(
        attn_norm="self_attn_layer_norm",
        qkv=Separate("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attn_out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_in="fc1",
        activation="activation_fn",
        mlp_out="fc2",
    )
    dropouts = Dropouts(attention="self_attn.dropout", attn_out="dropout", mlp_out="dropout")

    def untrainable(self, backbone: Any) -> str | None:
        return "layerdrop is on" if backbone.layerdrop else None

    def attention(self, block: Any) -> AttentionSpec:
        return replace(super().attention(block), scale=block.self_attn.scaling)

    def container_options(self, block: Any) -> dict[str, Any]:
        return {"post_norm": not block.do_layer_norm_before}

    def default_positions(self, indices: Tensor, mask: Tensor | None) -> Tensor:
        return indices if mask is None else (mask.cumsum(1) * mask - 1)[:, indices]

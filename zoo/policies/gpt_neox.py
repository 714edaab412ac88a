"""GPT-NeoX, the architecture of Pythia."""

from dataclasses import replace
from typing import Any

from zoo.containers import ParallelContainer
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Interleaved, StackWeights


class GPTNeoXPolicy(DecoderPolicy):
    """Parallel or not, and RoPE on a part of each head."""

    model_types = ("gpt_neox",)
    container = ParallelContainer
    blocks = "layers"
    stack = StackWeights(tokens="embed_in", rotary="rotary_emb", final_norm="final_layer_norm")
    weights = BlockWeights(
        attn_norm="input_layernorm",
        qkv=Interleaved("attention.query_key_value"),
        attn_out="attention.dense",
        mlp_norm="post_attention_layernorm",
        mlp_in="mlp.dense_h_to_4h",
        activation="mlp.act",
        mlp_out="mlp.dense_4h_to_h",
    )
    dropouts = Dropouts(
        embedding="emb_dropout",
        attention="attention.attention_dropout",
        attn_out="post_attention_dropout",
        mlp_out="post_mlp_dropout",
    )

    def attention(self, block: Any) -> AttentionSpec:
        return replace(super().attention(block), scale=block.attention.scaling)

    def container_options(self, block: Any) -> dict[str, Any]:
        return {"parallel": block.use_parallel_residual}

"""Falcon."""

from dataclasses import replace
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from zoo.containers import ParallelContainer
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Interleaved, StackWeights


class FalconPolicy(DecoderPolicy):
    """The 7B, 11B and 40B layouts. Not ALiBi, and not training with dropout."""

    model_types = ("falcon",)
    container = ParallelContainer
    output_class = BaseModelOutputWithPastAndCrossAttentions
    blocks = "h"
    stack = StackWeights(tokens="word_embeddings", rotary="rotary_emb", final_norm="ln_f")
    weights = BlockWeights(
        attn_norm="input_layernorm",
        qkv=Interleaved("self_attention.query_key_value"),
        attn_out="self_attention.dense",
        mlp_norm="input_layernorm",
        mlp_in="mlp.dense_h_to_4h",
        activation="mlp.act",
        mlp_out="mlp.dense_4h_to_h",
    )
    dropouts = Dropouts(attention="self_attention.attention_dropout")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if not config.parallel_attn:
            self.weights = replace(self.weights, mlp_norm="post_attention_layernorm")
        elif config.num_ln_in_parallel_attn == 2:
            self.weights = replace(self.weights, attn_norm="ln_attn", mlp_norm="ln_mlp")

    def unsupported(self) -> str | None:
        return "transformers rounds Falcon's ALiBi to bfloat16, key by key" if self.config.alibi else None

    def untrainable(self, backbone: Any) -> str | None:
        is_on = self.config.hidden_dropout or self.config.attention_dropout
        return "Falcon's dropouts share their masks and rates" if is_on else None

    def attention(self, block: Any) -> AttentionSpec:
        config = self.config
        kv_heads = block.self_attention.num_kv_heads if config.new_decoder_architecture or config.multi_query else None
        return replace(super().attention(block), kv_heads=kv_heads or config.num_attention_heads)

    def container_options(self, block: Any) -> dict[str, Any]:
        return {"parallel": self.config.parallel_attn}

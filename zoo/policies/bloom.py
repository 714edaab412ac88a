"""BLOOM."""

from dataclasses import replace
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from zoo.containers import BloomContainer
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Interleaved, StackWeights


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two. Further heads take slopes that lie between those."""
    regular = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * regular + 1, 2), *range(1, 2 * (heads - regular), 2)]
    return tuple(2 ** (-4 * step / regular) for step in steps)


class BloomPolicy(DecoderPolicy):
    """ALiBi. Not `slow_but_exact` with `pretraining_tp > 1`, where transformers drops two biases."""

    model_types = ("bloom",)
    container = BloomContainer
    output_class = BaseModelOutputWithPastAndCrossAttentions
    blocks = "h"
    stack = StackWeights(tokens="word_embeddings", embed_norm="word_embeddings_layernorm", final_norm="ln_f")
    weights = BlockWeights(
        attn_norm="input_layernorm",
        qkv=Interleaved("self_attention.query_key_value"),
        attn_out="self_attention.dense",
        mlp_norm="post_attention_layernorm",
        mlp_in="mlp.dense_h_to_4h",
        activation="mlp.gelu_impl",
        mlp_out="mlp.dense_4h_to_h",
    )
    dropouts = Dropouts(
        attention="self_attention.attention_dropout",
        attn_out="self_attention.hidden_dropout",
        mlp_out="mlp.hidden_dropout",
    )

    def unsupported(self) -> str | None:
        if self.config.slow_but_exact and self.config.pretraining_tp > 1:
            return "with slow_but_exact, transformers leaves out two biases; turn it off in the config"
        return None

    def attention(self, block: Any) -> AttentionSpec:
        spec = super().attention(block)
        return replace(spec, scale=block.self_attention.inv_norm_factor, alibi_slopes=alibi_slopes(spec.heads))

    def container_options(self, block: Any) -> dict[str, Any]:
        return {"residual_after_norm": block.apply_residual_connection_post_layernorm}

"""GPT-2."""

from dataclasses import replace
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from zoo.containers import GPT2Container
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Concatenated, Dropouts, StackWeights


class GPT2Policy(DecoderPolicy):
    """Both scaling flags and token types. Not with cross-attention."""

    model_types = ("gpt2",)
    container = GPT2Container
    output_class = BaseModelOutputWithPastAndCrossAttentions
    always_returns_cache = False
    embeds_token_types = True
    blocks = "h"
    stack = StackWeights(tokens="wte", positions="wpe", final_norm="ln_f")
    weights = BlockWeights(
        attn_norm="ln_1",
        qkv=Concatenated("attn.c_attn"),
        attn_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in="mlp.c_fc",
        activation="mlp.act",
        mlp_out="mlp.c_proj",
    )
    dropouts = Dropouts(
        embedding="drop", attention="attn.attn_dropout", attn_out="attn.resid_dropout", mlp_out="mlp.dropout"
    )

    def unsupported(self) -> str | None:
        return "the blocks have cross-attention" if self.config.add_cross_attention else None

    def attention(self, block: Any) -> AttentionSpec:
        # `scaling` holds both scaling flags. The third flag asks for float32 scores, which they always are.
        return replace(super().attention(block), scale=block.attn.scaling)

"""GPT-Neo."""

from dataclasses import replace
from typing import Any

from zoo import compat
from zoo.containers import GPT2Container
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Separate, StackWeights


class GPTNeoPolicy(DecoderPolicy):
    """Only with eager attention, its default. At left padding its results are not transformers'."""

    model_types = ("gpt_neo",)
    container = GPT2Container
    embeds_token_types = True
    blocks = "h"
    stack = StackWeights(tokens="wte", positions="wpe", final_norm="ln_f")
    weights = BlockWeights(
        attn_norm="ln_1",
        qkv=Separate("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        attn_out="attn.attention.out_proj",
        mlp_norm="ln_2",
        mlp_in="mlp.c_fc",
        activation="mlp.act",
        mlp_out="mlp.c_proj",
    )
    dropouts = Dropouts(
        embedding="drop",
        attention="attn.attention.attn_dropout",
        attn_out="attn.attention.resid_dropout",
        mlp_out="mlp.dropout",
    )

    def unsupported(self) -> str | None:
        is_eager = compat.attention_implementation(self.config) == "eager"
        return None if is_eager else "only its eager attention applies the window"

    def attention(self, block: Any) -> AttentionSpec:
        return replace(super().attention(block), scale=1.0)

    def window(self, layer: int) -> int:
        return self.config.window_size if self.config.attention_layers[layer] == "local" else 0

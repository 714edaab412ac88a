"""GPT-J."""

from dataclasses import replace
from typing import Any

import torch

from zoo.containers import ParallelContainer
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Separate, StackSpec, StackWeights


class GPTJPolicy(DecoderPolicy):
    """RoPE on neighbouring features."""

    model_types = ("gptj",)
    container = ParallelContainer
    embeds_token_types = True
    blocks = "h"
    stack = StackWeights(tokens="wte", final_norm="ln_f")
    weights = BlockWeights(
        attn_norm="ln_1",
        qkv=Separate("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        attn_out="attn.out_proj",
        mlp_norm="ln_1",
        mlp_in="mlp.fc_in",
        activation="mlp.act",
        mlp_out="mlp.fc_out",
    )
    dropouts = Dropouts(
        embedding="drop",
        attention="attn.attention_dropout|attn.attn_dropout",
        attn_out="attn.resid_dropout",
        mlp_out="mlp.dropout",
    )

    def unsupported(self) -> str | None:
        return None if self.config.rotary_dim else "the config has no rotary_dim"

    def attention(self, block: Any) -> AttentionSpec:
        spec = super().attention(block)
        return replace(spec, scale=getattr(block.attn, "scaling", spec.scale), pairs_neighbours=True)

    def stack_spec(self, backbone: Any) -> StackSpec:
        steps = torch.arange(0, self.config.rotary_dim, 2, device="cpu") / self.config.rotary_dim
        return StackSpec(frequencies=1 / 10000**steps, max_positions=self.config.n_positions)

"""GPTBigCode, the architecture of StarCoder and SantaCoder."""

from dataclasses import replace
from typing import Any

from zoo.policies.description import AttentionSpec, Interleaved
from zoo.policies.gpt2 import GPT2Policy


class GPTBigCodePolicy(GPT2Policy):
    """One KV head, or all. Not with cross-attention."""

    model_types = ("gpt_bigcode",)
    always_returns_cache = True
    weights = replace(GPT2Policy.weights, qkv=Interleaved("attn.c_attn"))

    def attention(self, block: Any) -> AttentionSpec:
        return replace(super().attention(block), kv_heads=block.attn.kv_heads)

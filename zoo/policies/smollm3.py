"""SmolLM3."""

from dataclasses import replace
from typing import Any

from zoo.policies.description import AttentionSpec
from zoo.policies.qwen import Qwen2Policy


class SmolLM3Policy(Qwen2Policy):
    """Some layers have no RoPE."""

    model_types = ("smollm3",)

    def attention(self, block: Any) -> AttentionSpec:
        return replace(super().attention(block), rope="" if block.self_attn.use_rope else None)

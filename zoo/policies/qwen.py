"""Qwen2 and Qwen3."""

from dataclasses import replace

from zoo.policies.llama import LlamaPolicy


class Qwen2Policy(LlamaPolicy):
    model_types = ("qwen2",)
    always_returns_cache = False

    def window(self, layer: int) -> int:
        return self.window_by_type(layer)


class Qwen3Policy(Qwen2Policy):
    model_types = ("qwen3",)
    weights = replace(LlamaPolicy.weights, head_norms=("self_attn.q_norm", "self_attn.k_norm"))

"""Qwen3-MoE."""

from dataclasses import replace

from transformers.modeling_outputs import MoeModelOutputWithPast

from zoo.policies.description import Experts
from zoo.policies.qwen import Qwen3Policy


class Qwen3MoePolicy(Qwen3Policy):
    """A mixture of experts, also with dense layers between."""

    model_types = ("qwen3_moe",)
    weights = replace(Qwen3Policy.weights, experts=Experts(router="mlp.gate", experts="mlp.experts"))
    output_class = MoeModelOutputWithPast
    always_returns_cache = True

    def window(self, layer: int) -> int:
        return self.config.sliding_window or 0

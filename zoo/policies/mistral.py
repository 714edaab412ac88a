"""Mistral: LLaMA with a window."""

from zoo.policies.llama import LlamaPolicy


class MistralPolicy(LlamaPolicy):
    model_types = ("mistral",)
    always_returns_cache = False

    def window(self, layer: int) -> int:
        return self.config.sliding_window or 0

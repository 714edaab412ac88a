"""Gemma, Gemma 2 and the text model of Gemma 3."""

from dataclasses import replace
from typing import Any

from zoo import compat
from zoo.containers import SandwichContainer
from zoo.policies.description import AttentionSpec, StackSpec
from zoo.policies.llama import LlamaPolicy


class GemmaPolicy(LlamaPolicy):
    """Scaled embeddings, and norms that add one to their weight."""

    model_types = ("gemma",)
    always_returns_cache = False
    norms_add_one = True

    def attends_ahead(self) -> bool:
        return bool(self.config.use_bidirectional_attention)


class Gemma2Policy(LlamaPolicy):
    """Caps on scores and logits."""

    model_types = ("gemma2",)
    container = SandwichContainer
    attends_ahead = GemmaPolicy.attends_ahead
    norms_add_one = True
    weights = replace(
        LlamaPolicy.weights,
        attn_out_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out_norm="post_feedforward_layernorm",
    )

    def attention(self, block: Any) -> AttentionSpec:
        is_dropped = compat.attention_implementation(self.config) == "sdpa"  # by the releases that allow SDPA here
        return replace(super().attention(block), cap=0 if is_dropped else block.self_attn.attn_logit_softcapping or 0)

    def window(self, layer: int) -> int:
        return self.window_by_type(layer)

    def stack_spec(self, backbone: Any) -> StackSpec:
        return StackSpec(logit_cap=self.config.final_logit_softcapping or 0)


class Gemma3Policy(Gemma2Policy):
    """One RoPE for layers with a window, and one for the others."""

    model_types = ("gemma3_text",)
    weights = replace(Gemma2Policy.weights, head_norms=("self_attn.q_norm", "self_attn.k_norm"))

    def unsupported(self) -> str | None:
        return "its attention is bidirectional" if self.config.use_bidirectional_attention else None

    def attention(self, block: Any) -> AttentionSpec:
        # transformers reads the config's cap of the scores, and never applies it.
        return replace(super().attention(block), cap=0, rope=block.self_attn.layer_type)

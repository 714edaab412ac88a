"""Phi-1, Phi-2 and Phi-3."""

from dataclasses import replace
from typing import Any

from zoo.containers import ParallelContainer
from zoo.policies.description import Concatenated, Dropouts, Packed
from zoo.policies.llama import LlamaPolicy
from zoo.policies.mistral import MistralPolicy


class PhiPolicy(LlamaPolicy):
    """Also with `qk_layernorm`."""

    model_types = ("phi",)
    container = ParallelContainer
    stack = replace(LlamaPolicy.stack, final_norm="final_layernorm")
    weights = replace(
        LlamaPolicy.weights,
        attn_out="self_attn.dense",
        mlp_norm="input_layernorm",
        mlp_in="mlp.fc1",
        activation="mlp.activation_fn",
        mlp_out="mlp.fc2",
    )
    dropouts = Dropouts(
        embedding="embed_dropout",
        attention="self_attn.attention_dropout",
        attn_out="resid_dropout",
        mlp_out="resid_dropout",
    )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.qk_layernorm:
            self.weights = replace(self.weights, head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"))


class Phi3Policy(MistralPolicy):
    """A generation that may cross the original length runs transformers' loop, which starts over there."""

    model_types = ("phi3",)
    weights = replace(
        LlamaPolicy.weights,
        qkv=Concatenated("self_attn.qkv_proj"),
        mlp_in=Packed("mlp.gate_up_proj"),
        activation="mlp.activation_fn",
    )
    dropouts = Dropouts(
        attention="self_attn.attention_dropout", attn_out="resid_attn_dropout", mlp_out="resid_mlp_dropout"
    )

    def restart_length(self) -> int | None:
        return getattr(self.config, "original_max_position_embeddings", None)

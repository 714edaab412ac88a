"""Mixtral."""

from dataclasses import replace

from transformers.modeling_outputs import MoeModelOutputWithPast

from zoo.policies.description import Dropouts, Experts
from zoo.policies.mistral import MistralPolicy


class MixtralPolicy(MistralPolicy):
    """A mixture of experts in every layer."""

    model_types = ("mixtral",)
    weights = replace(MistralPolicy.weights, experts=Experts(router="mlp.gate", experts="mlp.experts"))
    dropouts = Dropouts(attention="self_attn.attention_dropout", router_jitter="mlp.jitter_noise")
    output_class = MoeModelOutputWithPast
    always_returns_cache = True

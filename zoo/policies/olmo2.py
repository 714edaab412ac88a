"""OLMo 2."""

from dataclasses import replace

from zoo.containers import SandwichContainer
from zoo.policies.llama import LlamaPolicy


class Olmo2Policy(LlamaPolicy):
    """Its norms of queries and keys span all heads."""

    model_types = ("olmo2",)
    container = SandwichContainer
    weights = replace(
        LlamaPolicy.weights,
        attn_norm=None,
        head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        attn_out_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_out_norm="post_feedforward_layernorm",
    )

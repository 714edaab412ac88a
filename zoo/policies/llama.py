"""LLaMA, from which most newer policies derive."""

from dataclasses import replace
from typing import Any, ClassVar

from zoo.containers import Container, LlamaContainer
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Gated, Separate, StackWeights


class LlamaPolicy(DecoderPolicy):
    """Also with biases, as InternLM has them."""

    model_types: ClassVar[tuple[str, ...]] = ("llama", "internlm3")
    container: ClassVar[type[Container]] = LlamaContainer
    blocks = "layers"
    stack = StackWeights(tokens="embed_tokens", rotary="rotary_emb", final_norm="norm")
    weights = BlockWeights(
        attn_norm="input_layernorm",
        qkv=Separate("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attn_out="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        mlp_in=Gated(gate="mlp.gate_proj", up="mlp.up_proj"),
        activation="mlp.act_fn",
        mlp_out="mlp.down_proj",
    )
    dropouts = Dropouts(attention="self_attn.attention_dropout")

    def attention(self, block: Any) -> AttentionSpec:
        return replace(super().attention(block), scale=block.self_attn.scaling)

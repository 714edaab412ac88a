"""T5, T5 v1.1 and Flan-T5."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zoo.containers.t5 import T5Container
from zoo.errors import UnsupportedError
from zoo.policies.blocks.form import BlockPolicy
from zoo.policies.blocks.layers import LinearForm
from zoo.policies.blocks.t5 import T5BlockForm
from zoo.policies.description import AttentionSpec, BlockWeights, Gated, Separate, StackSpec, StackWeights
from zoo.policies.seq2seq import CrossWeights, Seq2SeqPolicy

OWN, CROSS, MLP = "layer.0.SelfAttention", "layer.1.EncDecAttention", "layer.2.DenseReluDense"
HEADS = ("ForConditionalGeneration", "ForQuestionAnswering", "ForSequenceClassification", "ForTokenClassification")


class T5Policy(Seq2SeqPolicy):
    """With Flan-T5. This is its decoder; its encoder and its training go block by block."""

    model_types = ("t5",)
    container = T5Container
    blocks = "block"
    weights = BlockWeights(
        attn_norm="layer.0.layer_norm",
        qkv=Separate(f"{OWN}.q", f"{OWN}.k", f"{OWN}.v"),
        attn_out=f"{OWN}.o",
        mlp_norm="layer.2.layer_norm",
        mlp_in=f"{MLP}.wi",
        activation=f"{MLP}.act",
        mlp_out=f"{MLP}.wo",
    )
    cross = CrossWeights(
        norm="layer.1.layer_norm", qkv=Separate(f"{CROSS}.q", f"{CROSS}.k", f"{CROSS}.v"), out=f"{CROSS}.o"
    )
    stack = StackWeights(tokens="embed_tokens", final_norm="final_layer_norm")
    bias_table = f"block.0.{OWN}.relative_attention_bias"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.is_gated_act:
            self.weights = replace(self.weights, mlp_in=Gated(gate=f"{MLP}.wi_0", up=f"{MLP}.wi_1"))

    def attention(self, block: Any) -> AttentionSpec:
        own = block.get_submodule(OWN)
        return AttentionSpec(
            heads=own.n_heads, kv_heads=own.n_heads, head_dim=own.key_value_proj_dim, scale=own.scaling
        )

    def stack_spec(self, backbone: Any) -> StackSpec:
        return StackSpec(logit_scale=self.config.d_model**-0.5 if self.config.scale_decoder_outputs else 1.0)

    def input_scale_of_head(self, model: Any) -> float:
        return model.model_dim**-0.5 if model.config.scale_decoder_outputs else 1.0

    def buckets(self, backbone: Any) -> Tensor:
        own = backbone.block[0].get_submodule(OWN)
        count, reach = own.relative_attention_num_buckets, own.relative_attention_max_distance
        distances = torch.arange(2 * max(count, reach), device=backbone.embed_tokens.weight.device)
        return own._relative_position_bucket(-distances, not own.is_decoder, count, reach)

    def require_plain(self, block: Any, layer: int) -> None:
        own, cross = block.get_submodule(OWN), block.get_submodule(CROSS)
        found = own.is_causal, cross.is_causal, own.layer_idx, cross.layer_idx, cross.scaling, len(block.layer)
        if found != (True, False, layer, layer, own.scaling, 3) or not block.is_decoder:
            raise UnsupportedError(f"the attentions of block.{layer} were renumbered, rescaled or given other masks")


class T5BlocksPolicy(BlockPolicy):
    model_types = ("t5",)
    classes = tuple(f"T5{name}" for name in ("Model", "EncoderModel", "Stack", *HEADS))
    forms = (T5BlockForm, LinearForm)
    splits = True

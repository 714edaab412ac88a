"""CLIP's text encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.containers.blocks import AttentionContainer, FeedForward, TransformerContainer
from zoo.errors import UnsupportedError
from zoo.policies.blocks.form import BlockPolicy, Form, Noise, Run, refuse_extras
from zoo.policies.blocks.layers import LinearForm
from zoo.policies.blocks.reader import BlockReader

# transformers hands these down to each layer, but acts on them elsewhere.
PASSING_KEYWORDS = ("output_hidden_states", "output_attentions", "return_dict")


class CLIPLayerForm(Form):
    block = "CLIPEncoderLayer"

    def __init__(self, read: BlockReader) -> None:
        block = read.block
        attention, mlp = read.bypass(block.self_attn, "CLIPAttention"), read.bypass(block.mlp, "CLIPMLP")
        self._implementation = compat.attention_implementation(attention.config)
        function = read.kind_of(compat.attention_function(attention.config))
        is_stock = (self._implementation, function) in (("eager", "NoneType"), ("sdpa", "function"))
        read.require(is_stock, f"the attention implementation {self._implementation!r}")
        read.require(not (attention.training and attention.dropout), "dropout of attention weights")
        query, key, value, out = map(read.linear, (*self.stacks(block)[0], attention.out_proj))
        self._attention = AttentionContainer(query, key, value, out, attention.head_dim, attention.scale)
        self.container = TransformerContainer(
            [(read.layer_norm(block.layer_norm1), self._attention)],
            read.layer_norm(block.layer_norm2),
            FeedForward(read.linear(mlp.fc1), read.activation(mlp.activation_fn), False, read.linear(mlp.fc2)),
        )

    def forward(self, run: Run, hidden_states: Tensor, attention_mask: Tensor | None, **kwargs: Any) -> Tensor:
        if compat.is_collecting("attentions"):
            raise UnsupportedError("attention weights were asked for")
        # Eager attention goes by its mask alone.
        self._attention.causal = bool(kwargs.pop("is_causal", False)) and self._implementation == "sdpa"
        refuse_extras((), {name: value for name, value in kwargs.items() if name not in PASSING_KEYWORDS})
        x, mask = run.tokens(hidden_states, 3), attention_mask
        if mask is not None and mask.dtype == torch.bool and self._implementation == "sdpa":
            mask = torch.where(mask, 0.0, -torch.inf)
        if mask is not None and not (mask.is_floating_point() and mask.ndim == 4):
            raise UnsupportedError("an attention mask is not in transformers' usual form")
        return self.container(run.ops, x, (None, mask))

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        return {"hidden_states": noise(2, 7, block.embed_dim), "attention_mask": None, "is_causal": True}

    @staticmethod
    def stacks(block: Any) -> Sequence[Sequence[nn.Module]]:
        return [(block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj)]


class CLIPTextPolicy(BlockPolicy):
    classes = ("CLIPTextModel", "CLIPTextModelWithProjection")
    forms = (CLIPLayerForm, LinearForm)

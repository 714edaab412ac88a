"""DistilBERT."""

from zoo.policies.bert import HEADS
from zoo.policies.blocks.encoder import EncoderForm, EncoderLayer, TextEncoderPolicy
from zoo.policies.blocks.layers import LinearForm


class DistilBertForm(EncoderForm):
    block = "TransformerBlock"
    layer = EncoderLayer(
        holders={"attention": "DistilBertSelfAttention", "ffn": "FFN"},
        norms_first=False,
        attention="attention",
        head_dim="attention_head_size",
        weights_dropout="dropout.p",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in="ffn.lin1",
        activation="ffn.activation",
        mlp_out="ffn.lin2",
        mlp_dropout="ffn.dropout",
        mlp_norm="output_layer_norm",
    )


class DistilBertPolicy(TextEncoderPolicy):
    model_types = ("distilbert",)
    classes = tuple(f"DistilBert{head}" for head in HEADS)
    forms = (DistilBertForm, LinearForm)

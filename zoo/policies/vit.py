"""The Vision Transformer."""

from zoo.policies.blocks.encoder import EncoderForm, EncoderLayer, EncoderPolicy
from zoo.policies.blocks.layers import LinearForm, PatchForm


class ViTForm(EncoderForm):
    block = "ViTLayer"
    layer = EncoderLayer(
        holders={"attention": "ViTAttention", "mlp": "ViTMLP"},
        norms_first=True,
        attention="attention",
        head_dim="head_dim",
        weights_dropout="attention_dropout",
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        attention_out="attention.o_proj",
        attention_dropout="dropout",
        attention_norm="layernorm_before",
        mlp_in="mlp.fc1",
        activation="mlp.activation_fn",
        mlp_out="mlp.fc2",
        mlp_dropout="dropout",
        mlp_norm="layernorm_after",
    )


class ViTPolicy(EncoderPolicy):
    model_types = ("vit",)
    classes = ("ViTModel", "ViTForImageClassification", "ViTForMaskedImageModeling")
    forms = (ViTForm, PatchForm, LinearForm)

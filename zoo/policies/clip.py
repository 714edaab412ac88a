"""CLIP's text and vision encoders."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zoo.policies.blocks.encoder import EncoderForm, EncoderLayer, EncoderPolicy
from zoo.policies.blocks.layers import LinearForm, PatchForm


class CLIPLayerForm(EncoderForm):
    block = "CLIPEncoderLayer"
    layer = EncoderLayer(
        holders={"self_attn": "CLIPAttention", "mlp": "CLIPMLP"},
        norms_first=True,
        attention="self_attn",
        head_dim="head_dim",
        scale="scale",
        weights_dropout="dropout",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.out_proj",
        attention_norm="layer_norm1",
        mlp_in="mlp.fc1",
        activation="mlp.activation_fn",
        mlp_out="mlp.fc2",
        mlp_norm="layer_norm2",
    )


class CLIPTextPolicy(EncoderPolicy):
    """Its padding is computed, as diffusion models attend to it."""

    model_types = ("clip_text_model",)
    classes = ("CLIPTextModel", "CLIPTextModelWithProjection")
    forms = (CLIPLayerForm, LinearForm)


class CLIPVisionPolicy(EncoderPolicy):
    model_types = ("clip_vision_model",)
    classes = ("CLIPVisionModel", "CLIPVisionModelWithProjection", "CLIPForImageClassification")
    forms = (CLIPLayerForm, PatchForm, LinearForm)


class CLIPPolicy(EncoderPolicy):
    model_types = ("clip",)
    classes = ("CLIPModel",)
    forms = (CLIPLayerForm, PatchForm, LinearForm)
    entries = ("text_model", "vision_model")
    methods = ("forward", "get_text_features", "get_image_features")
    skips_padding = "get_text_features"

    @staticmethod
    def read_tokens(model: Any, arguments: Mapping[str, Any], real: Tensor, masks_outputs: bool) -> Tensor | None:
        if not masks_outputs:
            return None
        ids, end = arguments["input_ids"].reshape(real.shape), model.text_model.eos_token_id
        pooled = (ids if end == 2 else ids == end).int().argmax(1)  # old configs say 2, and mean the highest id
        return torch.arange(real.shape[1], device=real.device) == pooled[:, None]

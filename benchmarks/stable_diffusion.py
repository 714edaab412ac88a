"""Stable Diffusion 1.5's models, in float32 and with random weights."""

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

PROMPT_TOKENS, PROMPT_WIDTH = 77, 768


def unet(**changes: object) -> UNet2DConditionModel:
    torch.manual_seed(0)
    return UNet2DConditionModel(**{"sample_size": 64, "cross_attention_dim": PROMPT_WIDTH} | changes).eval()


def vae(**changes: object) -> AutoencoderKL:
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 512}
    return AutoencoderKL(**blocks | sizes | changes).eval()


def text_encoder(**changes: object) -> CLIPTextModel:
    torch.manual_seed(0)
    sizes = {"hidden_size": PROMPT_WIDTH, "intermediate_size": 4 * PROMPT_WIDTH, "num_attention_heads": 12}
    return CLIPTextModel(CLIPTextConfig(**sizes | changes)).eval()

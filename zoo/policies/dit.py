"""Transformer denoisers with diffusers' usual attention. Their adaptive norms run as they are."""

from zoo.policies.blocks.attention import AttentionForm
from zoo.policies.blocks.form import BlockPolicy
from zoo.policies.blocks.layers import LAYERS


class DiTPolicy(BlockPolicy):
    classes = ("DiTTransformer2DModel", "PixArtTransformer2DModel")
    forms = (AttentionForm, *LAYERS)
    shared = ("transformer_blocks.0",)  # DiT's last norm takes its embedding

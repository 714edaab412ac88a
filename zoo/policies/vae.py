"""diffusers' AutoencoderKL. Tiling, slicing and sampling lie outside of its two halves, and stay as they are."""

from zoo.policies.blocks.attention import AttentionForm
from zoo.policies.blocks.form import BlockPolicy
from zoo.policies.blocks.layers import LAYERS
from zoo.policies.blocks.resnet import CONVOLUTIONAL


class VAEPolicy(BlockPolicy):
    classes = ("AutoencoderKL",)
    forms = (*CONVOLUTIONAL, AttentionForm, *LAYERS)
    entries = ("encoder", "decoder")
    methods = ("forward", "encode", "decode", "tiled_encode", "tiled_decode")

"""Containers that each stand in for one block, while the model's own code leads from block to block.

Images are [batch, height, width, channels], and tokens [batch, tokens, width].
"""

from zoo.containers.blocks.attention import AttentionContainer, CalledAttention, ImageAttentionContainer
from zoo.containers.blocks.joint_attention import JointAttentionContainer, Projections
from zoo.containers.blocks.layers import (
    Called,
    ConvContainer,
    GroupNormContainer,
    Layer,
    LinearContainer,
    channels_first,
    channels_last,
)
from zoo.containers.blocks.resnet import DownsampleContainer, ResnetContainer, UpsampleContainer
from zoo.containers.blocks.transformer import FeedForward, ImageTransformerContainer, TransformerContainer

__all__ = [
    "AttentionContainer",
    "Called",
    "CalledAttention",
    "ConvContainer",
    "DownsampleContainer",
    "FeedForward",
    "GroupNormContainer",
    "ImageAttentionContainer",
    "ImageTransformerContainer",
    "JointAttentionContainer",
    "Layer",
    "LinearContainer",
    "Projections",
    "ResnetContainer",
    "TransformerContainer",
    "UpsampleContainer",
    "channels_first",
    "channels_last",
]

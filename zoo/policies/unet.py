"""diffusers' UNets, and ControlNet, which is the first half of one."""

from typing import ClassVar

import torch

from zoo.policies.blocks.attention import AttentionForm
from zoo.policies.blocks.form import BlockPolicy
from zoo.policies.blocks.layers import LAYERS
from zoo.policies.blocks.resnet import CONVOLUTIONAL
from zoo.policies.blocks.transformer import ImageTransformerForm, TransformerForm


class UNetPolicy(BlockPolicy):
    classes: ClassVar[tuple[str, ...]] = ("UNet2DConditionModel", "ControlNetModel")
    forms = (*CONVOLUTIONAL, ImageTransformerForm, TransformerForm, AttentionForm, *LAYERS)
    splits = True
    prompt: ClassVar[str | None] = "encoder_hidden_states"
    numbers: ClassVar = {"timestep": {int: torch.int64, float: torch.float64}}


class UnconditionalUNetPolicy(UNetPolicy):
    classes = ("UNet2DModel",)
    prompt = None
    numbers: ClassVar = {"timestep": {int: torch.int64, float: torch.int64}}

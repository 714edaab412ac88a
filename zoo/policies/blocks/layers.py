"""torch's layers, wherever they are called by themselves: between blocks, and within adapters."""

from typing import Any

from torch import Tensor

from zoo.containers.blocks import GroupNormContainer, channels_first, channels_last
from zoo.containers.blocks.encoder import PatchContainer
from zoo.errors import UnsupportedError
from zoo.policies.blocks.form import Form, Noise, Run
from zoo.policies.blocks.reader import BlockReader


class LinearForm(Form):
    block = "Linear"
    probed_rows = 4096  # a vocabulary may have 250,000

    def __init__(self, read: BlockReader) -> None:
        self.container = read.plain_linear(read.block)

    def forward(self, run: Run, input: Tensor) -> Tensor:
        return self.container(run.ops, run.tokens(input))

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        return {"input": noise(2, 5, block.weight.shape[1])}


class ConvForm(Form):
    block = "Conv2d"

    def __init__(self, read: BlockReader) -> None:
        self.container = read.plain_conv(read.block)

    def forward(self, run: Run, input: Tensor) -> Tensor:
        return channels_first(self.container(run.ops, run.image(input)))

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        _, channels, height, width = block.weight.shape
        return {"input": noise(2, channels, height + 1, width + 2)}


class PatchForm(Form):
    block = "Conv2d"

    def __init__(self, read: BlockReader) -> None:
        block, (weight, bias) = read.block, read.weight_and_bias(read.block)
        is_plain = block.groups == 1 and block.dilation == (1, 1) and block.padding in ((0, 0), "valid")
        read.require(is_plain and weight.shape[2:] == block.stride, "a convolution whose windows do not tile the image")
        self.container = PatchContainer(weight, bias)

    def forward(self, run: Run, input: Tensor) -> Tensor:
        (_, channels, height, width), shape = self.container.weight.shape, run.checked(input, 4).shape
        if shape[1] != channels or shape[2] < height or shape[3] < width:
            raise UnsupportedError(f"an input has the shape {tuple(shape)}")
        return channels_first(self.container(run.ops, input.to(run.dtype)))

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        _, channels, height, width = block.weight.shape
        return {"input": noise(2, channels, 2 * height, 3 * width + 1)}


class GroupNormForm(Form):
    block = "GroupNorm"

    def __init__(self, read: BlockReader) -> None:
        self.container = GroupNormContainer(read.plain_group_norm(read.block))

    def forward(self, run: Run, input: Tensor) -> Tensor:
        out = channels_first(self.container(run.ops, channels_last(run.checked(input, 2, 3, 4, 5)).to(run.dtype)))
        return out if input.ndim == 4 and not input.is_contiguous() else out.contiguous()  # as torch lays it out

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        return {"input": noise(2, block.num_channels, 4, 5)}


LAYERS = LinearForm, ConvForm, GroupNormForm

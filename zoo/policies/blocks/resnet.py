"""diffusers' convolutional blocks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zoo.containers.blocks import Called, DownsampleContainer, ResnetContainer, UpsampleContainer, channels_first
from zoo.errors import UnsupportedError
from zoo.policies.blocks.form import Form, Noise, Run, refuse_extras
from zoo.policies.blocks.reader import BlockReader


class ResnetForm(Form):
    block = "ResnetBlock2D"

    def __init__(self, read: BlockReader) -> None:
        block, style = read.block, read.block.time_embedding_norm
        read.bypass(block.nonlinearity, "SiLU")
        has_time = block.time_emb_proj is not None
        read.require(style in ("default", "scale_shift") or not has_time, f"the time embedding style {style!r}")
        read.require(style != "scale_shift" or has_time, "a scale and shift without a projection")
        resample = block.upsample or block.downsample
        self.container = ResnetContainer(
            norm_in=read.group_norm(block.norm1),
            resample=resample and Called(resample, takes_images=True),
            conv_in=read.conv(block.conv1),
            time=read.linear(block.time_emb_proj) if has_time else None,
            activates_time=not block.skip_time_act,
            time_scales=style == "scale_shift",
            norm_out=read.group_norm(block.norm2),
            dropout=read.dropout(block.dropout),
            conv_out=read.conv(block.conv2),
            shortcut=None if block.conv_shortcut is None else read.conv(block.conv_shortcut),
            divisor=block.output_scale_factor,
        )

    def forward(self, run: Run, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        refuse_extras(args, kwargs)
        x, time = run.image(input_tensor), None if temb is None else run.tokens(temb, 2)
        if (time is None) != (self.container.time is None) or (time is not None and len(time) not in (1, len(x))):
            raise UnsupportedError("the time embedding does not suit the block")
        return channels_first(self.container(run.ops, x, time))

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        time = None if block.time_emb_proj is None else noise(2, block.time_emb_proj.in_features)
        return {"input_tensor": noise(2, block.in_channels, 4, 6), "temb": time}


class UpsampleForm(Form):
    block = "Upsample2D"

    def __init__(self, read: BlockReader) -> None:
        block = read.block
        is_plain = block.interpolate and block.norm is None and not block.use_conv_transpose
        read.require(is_plain, "an upsampler with a norm or without interpolation")
        conv = read.conv(block.conv if block.name == "conv" else block.Conv2d_0) if block.use_conv else None
        self.container = UpsampleContainer(conv)

    def forward(
        self, run: Run, hidden_states: Tensor, output_size: Sequence[int] | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        refuse_extras(args, kwargs)
        size = (output_size,) * 2 if isinstance(output_size, int) else output_size
        return channels_first(self.container(run.ops, run.image(hidden_states), size))

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        is_on_gpu = noise(1).is_cuda  # which folds the upsample into the convolution only for a large image
        return {"hidden_states": noise(2, block.channels, *((16, 33) if is_on_gpu else (2, 3)))}


class DownsampleForm(Form):
    block = "Downsample2D"

    def __init__(self, read: BlockReader) -> None:
        block = read.block
        read.require(block.norm is None, "a downsampler with a norm")
        self.container = DownsampleContainer(read.conv(block.conv), block.use_conv and block.padding == 0)

    def forward(self, run: Run, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        refuse_extras(args, kwargs)
        return channels_first(self.container(run.ops, run.image(hidden_states)))

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        return {"hidden_states": noise(2, block.channels, 4, 7)}


CONVOLUTIONAL = ResnetForm, UpsampleForm, DownsampleForm

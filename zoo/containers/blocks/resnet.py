"""The convolutional blocks of a UNet or VAE."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from zoo.containers.blocks.layers import Called, ConvContainer, Layer, channels_first, channels_last
from zoo.ops.diffusion import DiffusionOps, GroupNorm
from zoo.ops.training import Branch


@dataclass(eq=False)
class ResnetContainer:
    norm_in: GroupNorm
    resample: Called | None
    conv_in: Layer
    time: Layer | None
    activates_time: bool
    time_scales: bool  # it scales and shifts the second norm's result, and is not added to its input
    norm_out: GroupNorm
    dropout: Callable[[Tensor], Tensor] | None
    conv_out: Layer
    shortcut: Layer | None
    divisor: float

    def __call__(self, ops: DiffusionOps, x: Tensor, time: Tensor | None) -> Tensor:
        hidden = ops.group_norm(Branch(x), self.norm_in, silu=True)
        if self.resample:
            x, hidden = self.resample(ops, x), self.resample(ops, hidden)
        if self.time and time is not None:
            time = self.time(ops, F.silu(time) if self.activates_time else time).expand(len(x), -1).contiguous()
        if self.time_scales and time is not None:
            scale, shift = time[:, None, None].chunk(2, -1)
            hidden = F.silu(ops.group_norm(self.conv_in.branch(ops, hidden), self.norm_out) * (1 + scale) + shift)
        else:
            hidden = ops.group_norm(self.conv_in.branch(ops, hidden), self.norm_out, time, silu=True)
        if self.dropout:
            hidden = self.dropout(hidden)
        out = self.conv_out(ops, hidden, self.shortcut(ops, x) if self.shortcut else x)
        return out if self.divisor == 1 else out / self.divisor


@dataclass(eq=False)
class UpsampleContainer:
    conv: Layer | None

    def __call__(self, ops: DiffusionOps, x: Tensor, size: Sequence[int] | None) -> Tensor:
        doubled = 2 * x.shape[1], 2 * x.shape[2]
        size = doubled if size is None else tuple(size)
        if size == doubled and isinstance(self.conv, ConvContainer):
            conv = self.conv.conv
            if (conv.weight.shape[-1], conv.stride, conv.padding) == (3, 1, (1, 1)):
                return ops.conv(x, replace(conv, doubles=True))
        x = channels_last(F.interpolate(channels_first(x), size)).to(x.dtype)
        return self.conv(ops, x) if self.conv else x


@dataclass(eq=False)
class DownsampleContainer:
    conv: Layer
    pads_after: bool  # by one row and one column

    def __call__(self, ops: DiffusionOps, x: Tensor) -> Tensor:
        if self.pads_after and isinstance(self.conv, ConvContainer):
            before, after = self.conv.conv.padding
            return ops.conv(x, replace(self.conv.conv, padding=(before, after + 1)))
        return self.conv(ops, F.pad(x, (0, 0, 0, 1, 0, 1)) if self.pads_after else x)

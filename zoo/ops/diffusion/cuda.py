"""Diffusion on a GPU. Convolutions go to cuDNN, products to cuBLAS, and attention to flash-attn or SDPA."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.errors import InputError
from zoo.ops.cuda.diffusion_plans import part_pixels
from zoo.ops.diffusion.flash import DenseAttention, PackedAttention
from zoo.ops.diffusion.native import NativeOps
from zoo.ops.diffusion.operands import Conv
from zoo.ops.diffusion.packing import Packing
from zoo.ops.training import Branch
from zoo.ops.training.cuda import CudaKernels
from zoo.ops.weights import Linear

_AS_IT_IS = nullcontext()


class CudaOps(NativeOps):
    kernels: CudaKernels
    # Folding moves about 130 bytes for each pair of channels, and saves 40 operations a pair for each pixel.
    min_folded_pixels = 1024

    def __init__(self, kernels: CudaKernels) -> None:
        super().__init__(kernels)
        self.flash_attention = DenseAttention(kernels.gpu.card.arch)
        self.packed_attention = PackedAttention(kernels.gpu.card.arch)

    def conv(self, x: Tensor, conv: Conv, residual: Tensor | None = None) -> Tensor:
        weight, (before, after) = conv.weight, conv.padding
        if x.ndim != 4 or weight.ndim != 4 or x.shape[3] != weight.shape[1]:
            raise InputError(f"A convolution by {tuple(weight.shape)} got an image of shape {tuple(x.shape)}.")
        if conv.doubles and (*weight.shape[2:], conv.stride, before, after) != (3, 3, 1, 1, 1):
            raise InputError("Only a convolution of size 3, stride 1 and padding (1, 1) can double its image.")
        if (*weight.shape[2:], conv.stride, before, after) == (1, 1, 1, 0, 0):
            return self.linear(x, Linear(weight.flatten(1), conv.bias), residual)
        image = x.permute(0, 3, 1, 2)
        with self._in_own_type():
            if conv.doubles and x.shape[:3].numel() >= self.min_folded_pixels:
                product = F.conv_transpose2d(image, _Fold.apply(weight, x.dtype), None, 2, 1)
            else:
                if conv.doubles:
                    image = F.interpolate(image, scale_factor=2.0)
                if before != after:
                    image, before = F.pad(image, conv.padding * 2), 0
                # Given the bias, torch would add it in a pass of its own.
                product = F.conv2d(image, weight.to(x.dtype), None, conv.stride, before)
        return self.bias_residual(Branch(product.permute(0, 2, 3, 1).contiguous(), conv.bias), residual)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        if linear.weight.shape[1:] != x.shape[-1:]:
            raise InputError(f"A product with {tuple(linear.weight.shape)} got an input of shape {tuple(x.shape)}.")
        with self._in_own_type():
            return super().linear(x, linear, residual)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        if bias is None and (out := self.flash_attention(query, key, value, scale, causal)) is not None:
            return out
        with self._in_own_type():
            return super().attention(query, key, value, scale, bias, causal)

    def self_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        bias: Tensor | None = None,
        causal: bool = False,
        packing: Packing | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        out = None if packing is None else self.packed_attention(query, key, value, scale, causal, packing, dropout)
        return super().self_attention(query, key, value, scale, bias, causal, packing, dropout) if out is None else out

    def part_pixels(self, x: Tensor, pixels: int) -> int:
        return part_pixels(x.shape[0], pixels, x.shape[-1] * x.itemsize)

    def stream(self) -> object:
        return self.kernels.gpu.follow(None)

    def _in_own_type(self) -> AbstractContextManager[Any]:
        """A result has the type of the first argument, whatever autocast would choose."""
        kind = self.kernels.device.type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _AS_IT_IS


class _Fold(Function):
    """The 4 x 4 kernel of the transposed convolution that equals a nearest upsample and then this 3 x 3 one.

    Along each axis, the taps (a, b, c) become (c, b + c, a + b, a). Pooling makes those sums in float32.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = weight.dtype
        wide = dtype if dtype == weight.dtype else torch.float32
        turned = weight.transpose(0, 1).to(wide, copy=True, memory_format=torch.channels_last).flip(2, 3)
        return F.avg_pool2d(turned, 2, 1, 1, divisor_override=1).to(dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Not left to autograd: in some releases, CUDA's gradient of a padded channels-last pooling is wrong.
        return F.avg_pool2d(grad.to(ctx.dtype), 2, 1, divisor_override=1).flip(2, 3).transpose(0, 1), None

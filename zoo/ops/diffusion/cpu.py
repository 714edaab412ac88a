"""What only the CPU has its own kernels for: convolutions and attention."""

from torch import Tensor

from zoo.ops.diffusion.cpu_attention import attend
from zoo.ops.diffusion.cpu_conv import convolve, multiply
from zoo.ops.diffusion.native import NativeOps
from zoo.ops.diffusion.operands import Conv
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.weights import Linear


class CpuOps(NativeOps):
    kernels: CpuKernels

    def conv(self, x: Tensor, conv: Conv, residual: Tensor | None = None) -> Tensor:
        return convolve(self, x, conv, residual)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        return multiply(self, x, linear, residual)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        return attend(self, query, key, value, scale, bias, causal)

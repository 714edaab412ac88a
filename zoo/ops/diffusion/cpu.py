"""What only the CPU has its own kernels for: convolutions and attention."""

from contextlib import AbstractContextManager, nullcontext
from ctypes import Structure
from typing import cast

import torch
from torch import Tensor

from zoo.ops.abi import abi
from zoo.ops.cpu import CpuBackend, addresses
from zoo.ops.diffusion.cpu_attention import attend, attend_to_self
from zoo.ops.diffusion.cpu_conv import convolve, multiply
from zoo.ops.diffusion.native import NativeOps
from zoo.ops.diffusion.operands import Conv
from zoo.ops.diffusion.packing import Packing
from zoo.ops.diffusion.reference import DiffusionOps
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.training.native import densely, needs_grad, type_of
from zoo.ops.weights import Activation, Linear, Norm


class CpuOps(NativeOps):
    kernels: CpuKernels

    def launch(self, args: Structure, *operands: object) -> None:
        self.kernels.backend.launch(args)

    def queued(self, dtype: torch.dtype) -> AbstractContextManager[DiffusionOps]:
        backend = self.kernels.backend
        return (
            _Queue(self.kernels)
            if isinstance(backend, CpuBackend) and dtype not in backend.library_dtypes
            else nullcontext(self)
        )

    def conv(self, x: Tensor, conv: Conv, residual: Tensor | None = None) -> Tensor:
        return convolve(self, x, conv, residual)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        return multiply(self, x, linear, residual)

    def activated(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return multiply(self, x, linear, None, activation)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if needs_grad(x, norm.weight, norm.bias):
            return super().norm(x, norm)
        x, weight, bias, width = x.contiguous(), densely(norm.weight), densely(norm.bias), x.shape[-1]
        source, out = abi.Input(*self.operand("the input", x, x.shape), x.numel() // width, width), torch.empty_like(x)
        source.norm, source.eps = getattr(abi, f"NORM_{norm.kind.upper()}"), norm.eps
        source.norm_weight, source.norm_dtype = self.kernels.address(weight, (width,)), type_of(weight, bias)
        source.norm_bias = self.kernels.address(bias, (width,), None if weight is None else weight.dtype)
        self.launch(abi.NormArgs(abi.OP_NORM, source, out.data_ptr(), source.dtype, 1.0), x, weight, bias, out)
        return out

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        return attend(self, query, key, value, scale, bias, causal)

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
        if bias is not None or not (packing or dropout):
            return super().self_attention(query, key, value, scale, bias, causal, packing, dropout)
        return attend_to_self(self, query, key, value, scale, causal, packing, dropout)


class _Queue(CpuOps):
    """One native call runs all. Between kernels, which empty the caches, Python would take twice as long."""

    def __init__(self, kernels: CpuKernels) -> None:
        self.kernels, self.name = kernels, kernels.name
        self._launches: list[Structure] = []
        self._operands: list[object] = []  # which a struct does not keep alive

    def launch(self, args: Structure, *operands: object) -> None:
        self._launches.append(args)
        self._operands += operands

    def __enter__(self) -> DiffusionOps:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            cast(CpuBackend, self.kernels.backend).run(addresses(self._launches))

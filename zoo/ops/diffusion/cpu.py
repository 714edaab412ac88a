"""What only the CPU has its own kernels for: convolutions and attention."""

from collections.abc import Sequence
from ctypes import Structure
from typing import Any

import torch
from torch import Tensor, nn

from zoo.ops import fused
from zoo.ops.abi import abi
from zoo.ops.backends import using
from zoo.ops.cpu import CpuBackend, Recorder, addresses
from zoo.ops.diffusion.cpu_attention import attend, attend_to_self
from zoo.ops.diffusion.cpu_conv import convolve, multiply
from zoo.ops.diffusion.cpu_replay import Replay
from zoo.ops.diffusion.native import NativeOps
from zoo.ops.diffusion.operands import Conv
from zoo.ops.diffusion.packing import Packing
from zoo.ops.diffusion.reference import Work
from zoo.ops.quantized import Quantized
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.training.native import densely, needs_grad, type_of
from zoo.ops.weights import Activation, Linear, Norm

MAX_REPLAYED_ROWS = 512  # for more, Python's time no longer counts


class CpuOps(NativeOps):
    kernels: CpuKernels

    def run_together(self, work: Work, x: Tensor, kept: dict[object, Any] | None = None) -> Tensor:
        """A small call of the same shape as the one before is recorded, and later ones are replayed."""
        backend, key = self.kernels.backend, (x.shape, x.dtype, self)
        if not isinstance(backend, CpuBackend) or x.dtype in backend.library_dtypes:
            return work(self, x)
        kept = kept if kept is not None and x.is_contiguous() and x.shape[:-1].numel() <= MAX_REPLAYED_ROWS else {}
        if replay := kept.get(key):
            self.operand("the input", x, x.shape)
            return replay(backend, x)
        queue = _Queue(self.kernels, records=key in kept)
        out = work(queue, x)
        backend.run(addresses(queue.launches))
        kept.clear()
        kept[key] = None if queue.stacks else queue.replay(x, out)
        return out

    def conv(self, x: Tensor, conv: Conv, residual: Tensor | None = None) -> Tensor:
        return convolve(self, x, conv, residual)

    def plain_linear(self, x: Tensor, linear: Linear, residual: Tensor | None) -> Tensor:
        return multiply(self, x, linear, residual)

    def activated(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        if isinstance(linear.weight, Quantized):
            return super().activated(x, linear, activation)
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

    def __init__(self, kernels: CpuKernels, records: bool) -> None:
        self.kernels, self.name, self.stacks = kernels, kernels.name, not records
        self.launches: list[Structure] = []
        self._operands: list[tuple[Any, ...]] = []  # which a struct does not keep alive

    def launch(self, args: Structure, *operands: object) -> None:
        self.launches.append(args)
        self._operands.append(operands)

    def multiply_codes(self, rows: Tensor, linear: Linear, shape: Sequence[int], **options: Any) -> Tensor:
        assert isinstance(self.kernels.backend, CpuBackend)
        with using(recorder := Recorder(self.kernels.backend)):
            out = fused.linear(rows, linear, dtype=rows.dtype, **options).view(shape)
        (args,) = recorder.launches
        self.launch(args, rows, linear.weight, linear.bias, options.get("residual"), out)
        return out

    def replay(self, x: Tensor, out: Tensor) -> Replay | None:
        """None if an op reads a copy of something, which would go stale."""
        results = [operands[-1] for operands in self._operands]
        known = {each.untyped_storage().data_ptr() for each in (x, *results)}
        others = (each for operands in self._operands for each in operands if each is not None)
        is_closed = all(
            isinstance(each, nn.Parameter) or (type(each) is Tensor and each.untyped_storage().data_ptr() in known)
            for each in others
        )
        return Replay(self.launches, x, results) if is_closed and out is results[-1] else None

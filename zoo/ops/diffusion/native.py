"""The diffusion ops that have kernels on both the CPU and the GPU. Each launches a struct of `ops.h`."""

import functools
import itertools
from collections.abc import Sequence
from ctypes import Structure
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.errors import InputError
from zoo.ops import fused
from zoo.ops.abi import abi
from zoo.ops.backends import using
from zoo.ops.diffusion.hashing import CHUNK_BYTES
from zoo.ops.diffusion.operands import GroupNorm
from zoo.ops.diffusion.reference import DiffusionOps
from zoo.ops.quantized import Quantized
from zoo.ops.state import check_tensor
from zoo.ops.training import Branch
from zoo.ops.training.native import NativeKernels, densely, needs_grad, type_of
from zoo.ops.training.operands import require_memory
from zoo.ops.weights import Activation, Linear


class NativeOps(DiffusionOps):
    kernels: NativeKernels

    def __init__(self, kernels: NativeKernels) -> None:
        super().__init__(kernels)
        # A table holds only addresses and sizes, so it cannot go stale.
        self._byte_runs = functools.lru_cache(8)(self._upload_byte_runs)

    def launch(self, args: Structure, *operands: object) -> None:
        """`operands` are what `args` points to, with the result last."""
        self.kernels.backend.launch(args)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        if _reads_codes(x, linear, residual):
            return self._quantized(x, linear, "none", residual)
        return super().linear(x, linear, residual) if _is_quantized(linear) else self.plain_linear(x, linear, residual)

    def activated(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        if _reads_codes(x, linear, None):
            return self._quantized(x, linear, activation, None)
        return super().activated(x, linear, activation)

    def plain_linear(self, x: Tensor, linear: Linear, residual: Tensor | None) -> Tensor:
        return super().linear(x, linear, residual)

    def multiply_codes(self, rows: Tensor, linear: Linear, shape: Sequence[int], **options: Any) -> Tensor:
        """By the decoders' kernel, with its `options`."""
        with using(self.kernels.backend):
            return fused.linear(rows, linear, dtype=rows.dtype, **options).view(shape)

    def _quantized(self, x: Tensor, linear: Linear, activation: Activation, residual: Tensor | None) -> Tensor:
        rows, shape = x.contiguous().view(-1, x.shape[-1]), (*x.shape[:-1], linear.features)
        if residual is not None and residual.shape != shape:
            raise InputError(f"Expected a residual of {shape}, but it is {tuple(residual.shape)}.")
        if linear.bias is not None:
            linear = Linear(linear.weight, linear.bias.to(linear.weight.dtype).contiguous())
        if residual is not None and residual.dtype == torch.float32:  # the only type that the kernel adds
            return self.multiply_codes(rows, linear, shape, residual=residual.contiguous().view(len(rows), -1))
        return self.bias_residual(Branch(self.multiply_codes(rows, linear, shape, activation=activation)), residual)

    def bias_residual(self, branch: Branch, residual: Tensor | None) -> Tensor:
        product, bias = branch.product, branch.bias
        if bias is None and residual is None:
            return product
        if not product.ndim or not product.numel():
            return super().bias_residual(branch, residual)
        tensors = product.contiguous(), densely(bias), densely(residual)
        return _BiasResidual.apply(self, *tensors) if needs_grad(*tensors) else _add(self, *tensors)

    def group_norm(self, branch: Branch, norm: GroupNorm, shift: Tensor | None = None, silu: bool = False) -> Tensor:
        x = branch.product
        if x.ndim < 2 or norm.groups < 1 or x.shape[-1] % norm.groups:
            raise InputError(f"Expected [batch, ..., channels] in {norm.groups} equal groups, not {tuple(x.shape)}.")
        if not x.numel():
            return super().group_norm(branch, norm, shift, silu)
        shift = shift if shift is None or shift.stride()[1:] == (1,) else shift.contiguous()
        tensors = x.contiguous(), densely(branch.bias), shift, densely(norm.weight), densely(norm.bias)
        if needs_grad(*tensors):
            return _GroupNorm.apply(self, norm.groups, norm.eps, silu, *tensors)
        return _normalize(self, norm.groups, norm.eps, silu, *tensors)[0]

    def fingerprint(self, tensors: Sequence[Tensor]) -> Tensor:
        device = self.kernels.device
        dense = [x.contiguous() for x in tensors if x.numel()]
        for x in dense:
            if x.device != device:
                raise InputError(f"Expected the tensors of a fingerprint on {device}, but one is on {x.device}.")
            require_memory(x)
        if not dense:
            return torch.empty(0, dtype=torch.int64, device=device)
        addresses, sizes = tuple(map(Tensor.data_ptr, dense)), tuple([x.nbytes for x in dense])
        runs, chunks = self._byte_runs(addresses, sizes, self.stream())
        out = runs.new_empty(chunks)
        args = abi.FingerprintArgs(abi.OP_FINGERPRINT, runs.data_ptr(), len(dense), CHUNK_BYTES, chunks, out.data_ptr())
        self.kernels.backend.launch(args)
        return out

    def part_pixels(self, x: Tensor, pixels: int) -> int:
        """How many a GroupNorm sums in one piece. It does not depend on the machine, so neither does the result."""
        return max(64, -(-pixels // 128))

    def stream(self) -> object:
        """Where launches are queued, if anywhere."""
        return None

    def operand(
        self, name: str, x: Tensor | None, shape: tuple[int, ...], dense: bool = True
    ) -> tuple[int | None, int]:
        """Its address and type, once everything about it is checked."""
        if x is None:
            return None, abi.FLOAT32
        check_tensor(name, x, shape, x.dtype, self.kernels.device, dense)
        require_memory(x)
        return x.data_ptr(), type_of(x)

    def _upload_byte_runs(self, addresses: Sequence[int], sizes: Sequence[int], stream: object) -> tuple[Tensor, int]:
        """Each stream has its own, as only that one waits for the copy."""
        *firsts, chunks = itertools.accumulate((-(-size // CHUNK_BYTES) for size in sizes), initial=0)
        runs = torch.tensor(list(zip(addresses, sizes, firsts, strict=True)), dtype=torch.int64, device="cpu")
        device = self.kernels.device
        return (runs if device.type == "cpu" else runs.pin_memory().to(device, non_blocking=True)), chunks


def _is_quantized(linear: Linear) -> bool:
    return isinstance(linear.weight, Quantized)


def _reads_codes(x: Tensor, linear: Linear, residual: Tensor | None) -> bool:
    """The kernel has no gradients, so for those torch multiplies a widened copy."""
    is_dense = _is_quantized(linear) and linear.weight.is_contiguous() and x.ndim > 0 and x.numel() > 0
    return is_dense and not needs_grad(x, linear.weight, linear.bias, residual)


def _add(ops: NativeOps, product: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    shape, out = product.shape, torch.empty_like(product)
    args = abi.BiasResidualArgs(
        abi.OP_BIAS_RESIDUAL,
        *ops.operand("the product", product, shape),
        product.numel() // shape[-1],
        shape[-1],
        *ops.operand("the bias", bias, (shape[-1],)),
        *ops.operand("the residual", residual, shape),
        out.data_ptr(),
    )
    ops.launch(args, product, bias, residual, out)
    return out


class _BiasResidual(Function):
    @staticmethod
    def forward(ctx: Any, ops: NativeOps, *tensors: Any) -> Tensor:
        return _add(ops, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, of_product, of_bias, of_residual = ctx.needs_input_grad
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if of_bias else None
        return None, grad if of_product else None, bias_grad, grad if of_residual else None


def _group_args(ops: NativeOps, x: Tensor, groups: int, silu: bool) -> Any:
    batch, *_, channels = shape = x.shape
    pixels = x.numel() // (batch * channels)
    size, source = ops.part_pixels(x, pixels), ops.operand("the input", x, shape)
    return abi.GroupNormArgs(
        abi.OP_GROUP_NORM, *source, batch, pixels, channels, groups, silu, size, -(-pixels // size)
    )


def _run_phases(ops: NativeOps, args: Any, table: Tensor, out: Tensor | None) -> None:
    partials = table.new_empty(args.batch * args.parts * 3 * args.channels)
    args.partials, args.table, args.out = partials.data_ptr(), table.data_ptr(), None if out is None else out.data_ptr()
    for args.phase in range(abi.GROUP_APPLY + (out is not None)):
        ops.kernels.backend.launch(args)


def _normalize(ops: NativeOps, groups: int, eps: float, silu: bool, *tensors: Any) -> tuple[Tensor, Tensor]:
    """The result, and the table of its coefficients."""
    x, bias, shift, weight, norm_bias = tensors
    args = _group_args(ops, x, groups, silu)
    args.eps, row = eps, (args.channels,)
    args.bias, args.bias_dtype = ops.operand("the bias", bias, row)
    args.weight, args.weight_dtype = ops.operand("the norm's weight", weight, row)
    args.norm_bias, args.norm_bias_dtype = ops.operand("the norm's bias", norm_bias, row)
    if shift is not None:
        args.shift, args.shift_dtype = ops.operand("the shift", shift, (args.batch, *row), dense=False)
        args.shift_stride = shift.stride(0)
    out, table = torch.empty_like(x), x.new_empty((abi.GROUP_TABLES, args.batch, *row), dtype=torch.float32)
    _run_phases(ops, args, table, out)
    return out, table


class _GroupNorm(Function):
    @staticmethod
    def forward(ctx: Any, ops: NativeOps, groups: int, eps: float, silu: bool, *tensors: Any) -> Tensor:
        out, table = _normalize(ops, groups, eps, silu, *tensors)
        ctx.ops, ctx.groups, ctx.silu = ops, groups, silu
        ctx.save_for_backward(tensors[0], table)  # which holds all that is needed of the weights
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, table, grad = (tensor.contiguous() for tensor in (*ctx.saved_tensors, grad))
        of_input, of_bias, of_shift, of_weight, of_norm_bias = ctx.needs_input_grad[4:]
        args, grads = _group_args(ctx.ops, x, ctx.groups, ctx.silu), table.new_empty(abi.GROUP_GRADS, *table.shape[1:])
        args.out_grad, args.grads = ctx.ops.kernels.address(grad, x.shape, x.dtype), grads.data_ptr()
        input_grad = torch.empty_like(x) if of_input else None
        _run_phases(ctx.ops, args, table, input_grad)
        sums = grads[: abi.GROUP_SLOPE].sum(1) if of_bias or of_weight or of_norm_bias else grads
        return (
            *(None,) * 4,
            input_grad,
            sums[abi.GROUP_OF_SHIFT] if of_bias else None,
            grads[abi.GROUP_OF_SHIFT] if of_shift else None,
            sums[abi.GROUP_OF_WEIGHT] if of_weight else None,
            sums[abi.GROUP_OF_NORM_BIAS] if of_norm_bias else None,
        )

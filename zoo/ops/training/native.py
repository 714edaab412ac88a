"""The training ops on native kernels: each is an autograd function whose two halves launch a struct of `ops.h`."""

import itertools
from collections.abc import Sequence
from ctypes import Structure
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.errors import InputError
from zoo.ops.abi import DTYPES, abi
from zoo.ops.native import NativeBackend
from zoo.ops.state import check_tensor
from zoo.ops.training.dropout import Dropout
from zoo.ops.training.operands import AdamStep, AdamTensor, Branch, Sequences, has_memory, require_memory
from zoo.ops.training.reference import Kernels
from zoo.ops.weights import Activation, Norm, Scoring

CHUNK_SIZE = 1 << 14


class NativeKernels(Kernels):
    norm_parts = 512  # enough to fill a GPU. Fixed, so that a gradient does not depend on the machine

    def __init__(self, backend: NativeBackend, device: torch.device) -> None:
        self.backend, self.name, self.device = backend, backend.name, device

    def residual_norm(
        self, residual: Tensor | None, branch: Branch | None, dropout: Dropout, norm: Norm | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        if branch is None and norm is None:
            return super().residual_norm(residual, branch, dropout, norm, dtype)
        product, bias = (None, None) if branch is None else (branch.product, branch.bias)
        weights = (None, None) if norm is None else (norm.weight, norm.bias)
        tensors = [densely(x) for x in (residual, product, bias, *weights)]
        run = _ResidualNorm.apply if needs_grad(*tensors) else _ResidualNorm.run
        total, out = run(self, dropout, norm, dtype, *tensors)
        return total, total if out is None else out

    def activate(self, up: Branch, gate: Branch | None, activation: Activation) -> Tensor:
        tensors = up.product, up.bias, *((None, None) if gate is None else (gate.product, gate.bias))
        run = _Activate.apply if needs_grad(*tensors) else _Activate.run
        return run(self, activation, *map(densely, tensors))

    def rope(self, heads: Tensor, table: Tensor) -> Tensor:
        return _Rope.apply(self, heads, table)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        return self.library_attention(query, key, value, scoring, sequences, dropout)

    def cross_entropy(self, logits: Tensor, labels: Tensor, scale: Tensor | None) -> Tensor:
        rows, vocab = logits.shape
        losses = logits.new_empty(rows, dtype=torch.float32)
        args = abi.CrossEntropyArgs(op=abi.OP_CROSS_ENTROPY, dtype=type_of(logits), rows=rows, vocab=vocab)
        args.logits, args.losses = self.address(logits, (rows, vocab)), losses.data_ptr()
        args.labels, args.scale = self.address(labels, (rows,), torch.int64), self.address(scale, (), torch.float32)
        self.backend.launch(args)
        return losses

    def squares(self, tensors: Sequence[Tensor]) -> Tensor:
        own = [x for x in tensors if self._suits(x)]
        others = [x for x in tensors if not self._suits(x)]
        sums = [super().squares(others)] if others else []
        if own:
            packed, _table = self._list([abi.AdamTensor(grad=x.data_ptr(), count=x.numel()) for x in own])
            sums.append(own[0].new_empty(packed.chunks))
            self.backend.launch(abi.SquaresArgs(abi.OP_SQUARES, packed, sums[-1].data_ptr()))
        return torch.cat(sums)

    def adam(self, tensors: Sequence[AdamTensor], step: AdamStep) -> None:
        entries = []
        for x in tensors:
            four = x.weight, x.grad, x.mean, x.square
            if all(self._suits(part) and part.shape == x.weight.shape for part in four):
                entries.append(
                    abi.AdamTensor(*map(Tensor.data_ptr, four), x.weight.numel(), 0, *step.corrections(x.step))
                )
            else:
                super().adam([x], step)
        if entries:
            packed, _table = self._list(entries)
            self.backend.launch(
                abi.AdamArgs(abi.OP_ADAM, packed, step.grad_scale, step.l2, step.shrink, *step.betas, step.eps)
            )
            torch.autograd.graph.increment_version([x.weight for x in tensors])

    def address(
        self, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None = None, dense: bool = True
    ) -> int | None:
        """Kernels see only addresses, so everything about a tensor is checked here first."""
        if tensor is None:
            return None
        check_tensor("an operand", tensor, tuple(shape), dtype or tensor.dtype, self.device, dense)
        require_memory(tensor)
        return tensor.data_ptr()

    def heads(self, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Structure:
        if x.stride(2) != 1 and x.shape[2] > 1:
            raise InputError(f"Expected each head to be dense, but the strides are {x.stride()}.")
        return abi.HeadRows(self.address(x, shape, dtype, dense=False), x.stride(0), x.stride(1))

    def _suits(self, x: Tensor) -> bool:
        return x.dtype == torch.float32 and x.device == self.device and x.is_contiguous() and has_memory(x)

    def _list(self, entries: list[Any]) -> tuple[Any, Tensor]:
        """The second result holds the memory that the first points to."""
        *firsts, chunks = itertools.accumulate((-(-entry.count // CHUNK_SIZE) for entry in entries), initial=0)
        for entry, first in zip(entries, firsts, strict=True):
            entry.first_chunk = first
        table = torch.frombuffer(bytearray(b"".join(map(bytes, entries))), dtype=torch.int64).to(self.device, copy=True)
        return abi.TensorList(table.data_ptr(), len(entries), CHUNK_SIZE, chunks), table


def type_of(*tensors: Tensor | None) -> int:
    """Of the first that is there."""
    for x in tensors:
        if x is not None:
            if x.dtype not in DTYPES:
                raise InputError(f"The kernels take float32, bfloat16 and float16, not {x.dtype}.")
            return DTYPES[x.dtype]
    return abi.FLOAT32


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def densely(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _bias_grad(grad: Tensor | None, wanted: bool) -> Tensor | None:
    return grad.sum(0) if wanted and grad is not None else None


class _ResidualNorm(Function):
    @staticmethod
    def run(
        kernels: NativeKernels, dropout: Dropout, norm: Norm | None, dtype: torch.dtype, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        residual, branch, bias, weight, norm_bias = tensors
        total = residual if branch is None else branch.new_empty(branch.shape, dtype=torch.float32)
        out = None if norm is None else total.new_empty(total.shape, dtype=dtype)
        args = abi.ResidualNormArgs(op=abi.OP_RESIDUAL_NORM, dropout=dropout.packed(), out_dtype=DTYPES[dtype])
        args.sum, args.out = (
            _ResidualNorm.input(kernels, total, norm, weight, norm_bias),
            kernels.address(out, total.shape),
        )
        args.residual = kernels.address(residual, total.shape, torch.float32)
        args.branch, args.branch_dtype = kernels.address(branch, total.shape), type_of(branch)
        args.bias, args.bias_dtype = kernels.address(bias, total.shape[1:]), type_of(bias)
        kernels.backend.launch(args)
        return total, out

    @staticmethod
    def forward(
        ctx: Any, kernels: NativeKernels, dropout: Dropout, norm: Norm | None, dtype: torch.dtype, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        _, branch, _, weight, _ = tensors
        total, out = _ResidualNorm.run(kernels, dropout, norm, dtype, *tensors)
        ctx.set_materialize_grads(False)
        ctx.kernels, ctx.dropout, ctx.norm = kernels, dropout, norm and Norm(norm.kind, norm.eps)
        ctx.branch_dtype = None if branch is None else branch.dtype
        if norm is not None:
            ctx.save_for_backward(total, weight)
        return total, out

    @staticmethod
    def input(kernels: NativeKernels, x: Tensor, norm: Norm | None, weight: Any, bias: Any = None) -> Structure:
        rows, width = x.shape
        packed = abi.Input(kernels.address(x, x.shape, torch.float32), abi.FLOAT32, rows, width)
        if norm is not None:
            packed.norm, packed.eps = abi.NORM_LAYER if norm.kind == "layer" else abi.NORM_RMS, norm.eps
            packed.norm_weight, packed.norm_dtype = kernels.address(weight, (width,)), type_of(weight, bias)
            packed.norm_bias = kernels.address(bias, (width,), None if weight is None else weight.dtype)
        return packed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, sum_grad: Any, out_grad: Any) -> tuple[Tensor | None, ...]:
        if sum_grad is None and out_grad is None:
            return (None,) * 9
        kernels, sum_grad, out_grad = ctx.kernels, densely(sum_grad), densely(out_grad)
        of_residual, of_branch, of_bias, of_weight, of_norm_bias = ctx.needs_input_grad[4:]
        args = abi.ResidualNormGradArgs(op=abi.OP_RESIDUAL_NORM_GRAD, dropout=ctx.dropout.packed())
        x, weight = (sum_grad, None) if out_grad is None else ctx.saved_tensors
        args.sum, args.parts = _ResidualNorm.input(kernels, x, ctx.norm, weight), min(len(x), kernels.norm_parts)
        residual_grad, branch_grad, partials = sum_grad, None, None
        if out_grad is not None and of_residual:
            residual_grad = torch.empty_like(x)
            args.residual_grad = residual_grad.data_ptr()
        if out_grad is not None and (of_weight or of_norm_bias):
            partials = x.new_empty(args.parts, 2, x.shape[1])
            args.partials = partials.data_ptr()
        if of_branch or of_bias:
            branch_grad = torch.empty_like(x, dtype=ctx.branch_dtype)
            args.branch_grad, args.branch_dtype = branch_grad.data_ptr(), type_of(branch_grad)
        args.out_grad, args.out_dtype = kernels.address(out_grad, x.shape), type_of(out_grad)
        args.sum_grad = kernels.address(sum_grad, x.shape, torch.float32)
        kernels.backend.launch(args)
        of_norm = [
            partials[:, i].sum(0) if partials is not None and wanted else None
            for i, wanted in enumerate((of_weight, of_norm_bias))
        ]
        residual_grad = residual_grad if of_residual else None
        return None, None, None, None, residual_grad, branch_grad, _bias_grad(branch_grad, of_bias), *of_norm


class _Activate(Function):
    @staticmethod
    def run(kernels: NativeKernels, activation: Activation, *tensors: Any) -> Tensor:
        args, out = _Activate.pack(kernels, activation, *tensors), torch.empty_like(tensors[0])
        args.out = out.data_ptr()
        kernels.backend.launch(args)
        return out

    @staticmethod
    def forward(ctx: Any, kernels: NativeKernels, activation: Activation, *tensors: Any) -> Tensor:
        ctx.kernels, ctx.activation = kernels, activation
        out = _Activate.run(kernels, activation, *tensors)
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    def pack(
        kernels: NativeKernels, activation: Activation, up: Tensor, up_bias: Any, gate: Any, gate_bias: Any
    ) -> Any:
        address, (rows, width) = kernels.address, up.shape
        args = abi.ActivateArgs(op=abi.OP_ACTIVATE, dtype=type_of(up), bias_dtype=type_of(up_bias, gate_bias))
        args.rows, args.width, args.activation = rows, width, getattr(abi, f"ACT_{activation.upper()}")
        args.up, args.gate = address(up, up.shape), address(gate, up.shape, up.dtype)
        args.up_bias = address(up_bias, (width,))
        args.gate_bias = address(gate_bias, (width,), None if up_bias is None else up_bias.dtype)
        return args

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        up, _, gate, _ = saved = ctx.saved_tensors
        args, grad, wanted = (
            _Activate.pack(ctx.kernels, ctx.activation, *saved),
            grad.contiguous(),
            ctx.needs_input_grad,
        )
        up_grad, gate_grad = torch.empty_like(up), None if gate is None else torch.empty_like(up)
        args.out_grad, args.up_grad, args.gate_grad = (
            ctx.kernels.address(x, up.shape, up.dtype) for x in (grad, up_grad, gate_grad)
        )
        ctx.kernels.backend.launch(args)
        return None, None, up_grad, _bias_grad(up_grad, wanted[3]), gate_grad, _bias_grad(gate_grad, wanted[5])


class _Rope(Function):
    @staticmethod
    def forward(ctx: Any, kernels: NativeKernels, x: Tensor, table: Tensor) -> Tensor:
        ctx.kernels, ctx.table = kernels, table
        return _Rope.turn(ctx, x, inverse=False)

    @staticmethod
    def turn(ctx: Any, x: Tensor, inverse: bool) -> Tensor:
        rows, heads, dim = x.shape
        if dim % 2:
            raise InputError(f"RoPE needs an even head size, not {dim}.")
        x, out = x if x.stride(2) == 1 else x.contiguous(), x.new_empty(x.shape)
        source, table = (
            ctx.kernels.heads(x, x.shape, x.dtype),
            ctx.kernels.address(ctx.table, (rows, dim), torch.float32),
        )
        args = abi.RopeArgs(abi.OP_ROPE, source, type_of(x), rows, heads, dim, table, inverse, out.data_ptr())
        ctx.kernels.backend.launch(args)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Rope.turn(ctx, grad, inverse=True), None

"""What only the CPU has its own kernels for: matrix products and attention."""

from ctypes import Structure
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.errors import InputError
from zoo.ops.abi import abi
from zoo.ops.cpu import CpuBackend
from zoo.ops.training.dropout import Dropout
from zoo.ops.training.native import NativeKernels, type_of
from zoo.ops.training.operands import Sequences
from zoo.ops.weights import Scoring


class CpuKernels(NativeKernels):
    norm_parts = 64

    def __init__(self, backend: CpuBackend) -> None:
        super().__init__(backend, torch.device("cpu"))
        # zoo's product works in float32, so torch's wins where the processor multiplies a half type itself.
        self.library_dtypes = backend.library_dtypes | ({torch.bfloat16} if backend.detail == "avx512_bf16" else set())

    def operand(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype) if dtype in self.library_dtypes else weight

    def matmul(
        self, a: Tensor, b: Tensor, out: Tensor, dtype: torch.dtype, bias: Tensor | None = None, add: bool = False
    ) -> None:
        if dtype in self.library_dtypes or not (a.numel() and b.numel()):
            return super().matmul(a, b, out, dtype, bias, add)
        if not out.is_contiguous() and bias is None:
            a, b, out = b.t(), a.t(), out.t()
        (rows, depth), columns = a.shape, b.shape[1]
        a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b.t()))
        args = abi.MatmulArgs(abi.OP_MATMUL, self._matrix(a, rows, depth), self._matrix(b, columns, depth))
        args.rows, args.columns, args.depth, args.accumulate = rows, columns, depth, add
        args.bias, args.bias_dtype = self.address(bias, (columns,)), type_of(bias)
        args.out, args.out_dtype = self.address(out, (rows, columns)), type_of(out)
        return self.backend.launch(args)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        return _Attention.apply(
            self, scoring, sequences.within(scoring.window, self.device), dropout, query, key, value
        )

    def _matrix(self, x: Tensor, rows: int, depth: int) -> Structure:
        return abi.Matrix(self.address(x, (rows, depth), dense=False), type_of(x), *x.stride())


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: CpuKernels, scoring: Scoring, sequences: Sequences, dropout: Dropout, *qkv: Tensor
    ) -> Tensor:
        ctx.kernels, ctx.scoring, ctx.sequences, ctx.dropout = kernels, scoring, sequences, dropout
        out = qkv[0].new_empty(qkv[0].shape)
        log_sums = out.new_empty(out.shape[:2].numel(), dtype=torch.float32)
        kernels.backend.launch(_Attention.pack(ctx, *qkv, out, log_sums))
        ctx.save_for_backward(*qkv, out, log_sums)
        return out

    @staticmethod
    def pack(ctx: Any, *tensors: Tensor) -> Any:
        query, key, value, out, log_sums = tensors
        kernels, sequences, (_, heads, dim), kv_heads = ctx.kernels, ctx.sequences, query.shape, key.shape[1]
        shape, rows = (sequences.batch, sequences.tokens), sequences.batch * sequences.tokens
        if not kv_heads or heads % kv_heads or (ctx.scoring.cap and ctx.scoring.slopes is not None):
            raise InputError(f"No attention has both a cap and ALiBi, or {heads} query and {kv_heads} KV heads.")
        counts = zip((query, key, value), (heads, kv_heads, kv_heads), strict=True)
        views = (kernels.heads(x, (rows, count, dim), query.dtype) for x, count in counts)
        args = abi.SelfAttentionArgs(abi.OP_SELF_ATTENTION, *views, type_of(query), *shape, heads, kv_heads, dim)
        args.scale, args.slopes = ctx.scoring.scale, kernels.address(ctx.scoring.slopes, (heads,), torch.float32)
        args.key_positions = kernels.address(sequences.key_positions, shape, torch.int32)
        args.starts, args.dropout = kernels.address(sequences.starts, shape, torch.int32), ctx.dropout.packed()
        args.out, args.log_sums, args.cap = out.data_ptr(), log_sums.data_ptr(), ctx.scoring.cap
        return args

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = saved = ctx.saved_tensors
        args, grad = _Attention.pack(ctx, *saved), grad.contiguous()
        query_grad, *others = grads = [query.new_empty(query.shape) for _ in range(3)]
        args.out_grad = ctx.kernels.address(grad, query.shape, query.dtype)
        args.query_grad, args.key_grad, args.value_grad = map(Tensor.data_ptr, grads)
        ctx.kernels.backend.launch(args)
        if key.shape != query.shape:
            others = [x.unflatten(1, (key.shape[1], -1)).sum(2) for x in others]
        return None, None, None, None, query_grad, *others

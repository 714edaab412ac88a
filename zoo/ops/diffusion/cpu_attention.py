"""Attention without a cache on a CPU. torch's takes over where it has better arithmetic, and for some gradients."""

from ctypes import Structure
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.errors import InputError
from zoo.ops.abi import abi
from zoo.ops.diffusion.packing import Packing
from zoo.ops.diffusion.reference import DiffusionOps
from zoo.ops.state import check_tensor
from zoo.ops.training import Dropout
from zoo.ops.training.native import needs_grad, type_of
from zoo.ops.training.operands import require_memory

if TYPE_CHECKING:
    from zoo.ops.diffusion.cpu import CpuOps


def attend_to_self(
    ops: "CpuOps",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    causal: bool,
    packing: Packing | None,
    dropout: float,
) -> Tensor:
    _check(ops.kernels.device, query, key, value, None, causal)
    shape = query.shape[:2] if packing is None else (1, len(packing.rows))
    if query.shape[:2] != shape or key.shape[:2] != shape or not query.numel():
        raise InputError(f"Expected queries and keys for {tuple(shape)} tokens, not {query.shape} and {key.shape}.")
    if packing is not None and not (packing.is_exact and packing.real.is_cpu):
        raise InputError("The CPU's attention takes only an exact packing that lies on the CPU.")
    if dropout or needs_grad(query, key, value):
        return _Trained.apply(ops, scale, causal, packing, Dropout.draw(dropout), *map(_even_rows, (query, key, value)))
    return _attend(ops, query, key, value, scale, None, causal, packing)


def attend(
    ops: "CpuOps", query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, causal: bool
) -> Tensor:
    kernels, dtype = ops.kernels, query.dtype
    _check(kernels.device, query, key, value, bias, causal)
    if needs_grad(query, key, value, bias):
        # torch is ten times slower in a half type for which the processor has no arithmetic.
        wide = dtype if dtype in kernels.library_dtypes else torch.float32
        return _by_library(ops, query.to(wide), key.to(wide), value.to(wide), scale, bias, causal).to(dtype)
    if not (query.numel() and key.numel()):
        return query.new_zeros(query.shape)
    if kernels.backend.library_multiplies(query.shape[:2].numel(), dtype):
        return _by_library(ops, query, key, value, scale, bias, causal)
    return _attend(ops, query, key, value, scale, bias, causal, None)


def _attend(
    ops: "CpuOps",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    bias: Tensor | None,
    causal: bool,
    packing: Packing | None,
) -> Tensor:
    (batch, queries, heads, dim), keys = query.shape, key.shape[1]
    operands = [_even_rows(x) for x in (query, key, value)]
    args = abi.AttendArgs(
        abi.OP_ATTEND, *map(_rows, operands), type_of(query), batch, queries, keys, heads, dim, scale, causal
    )
    if packing is not None:
        args.bounds, (args.batch, args.queries) = packing.starts.data_ptr(), packing.real.shape
    if bias is not None:
        require_memory(bias)
        bias = _float_rows(bias, keys).expand(batch, heads, queries, keys)
        args.bias = bias.data_ptr()
        args.bias_batch_stride, args.bias_head_stride, args.bias_query_stride, _ = bias.stride()
    out = query.new_empty(query.shape)
    args.out = out.data_ptr()
    ops.launch(args, *operands, bias, packing, out)
    return out


class _Trained(Function):
    """On the decoders' training kernel, which has dropout and gradients."""

    @staticmethod
    def forward(
        ctx: Any, ops: "CpuOps", scale: float, causal: bool, packing: Packing | None, dropout: Dropout, *qkv: Tensor
    ) -> Tensor:
        ctx.ops, ctx.settings, query = ops, (scale, causal, packing, dropout), qkv[0]
        tokens = query.shape[:2].numel() if packing is None else packing.real.numel()
        out, log_sums = query.new_empty(query.shape), query.new_empty(tokens * query.shape[2], dtype=torch.float32)
        ops.launch(_Trained.pack(ctx, *qkv, out, log_sums))
        ctx.save_for_backward(*qkv, out, log_sums)
        return out

    @staticmethod
    def pack(ctx: Any, *tensors: Tensor) -> Any:
        (*qkv, out, log_sums), (scale, causal, packing, dropout) = tensors, ctx.settings
        batch, tokens, heads, dim = out.shape
        args = abi.SelfAttentionArgs(abi.OP_SELF_ATTENTION, *map(_rows, qkv), type_of(out), batch, tokens, heads, heads)
        args.head_dim, args.scale, args.bidirectional, args.dropout = dim, scale, not causal, dropout.packed()
        args.out, args.log_sums = out.data_ptr(), log_sums.data_ptr()
        if packing is not None:
            args.bounds, (args.batch, args.tokens) = packing.starts.data_ptr(), packing.real.shape
        return args

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, out, log_sums = ctx.saved_tensors  # a hook on saved tensors may have laid them out anew
        qkv, out, grad = list(map(_even_rows, qkv)), out.contiguous(), grad.contiguous()
        args, grads = _Trained.pack(ctx, *qkv, out, log_sums), [torch.empty_like(out) for _ in qkv]
        args.out_grad = ctx.ops.kernels.address(grad, out.shape, out.dtype)
        args.query_grad, args.key_grad, args.value_grad = map(Tensor.data_ptr, grads)
        ctx.ops.launch(args)
        return *(None,) * 5, *grads


def _check(device: torch.device, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool) -> None:
    if query.ndim != 4 or key.ndim != 4:
        found = f"{tuple(query.shape)} and {tuple(key.shape)}"
        raise InputError(f"Expected the query and key to be [batch, tokens, heads, head_dim], but they are {found}.")
    type_of(query)
    (batch, queries, heads, dim), keys = query.shape, key.shape[1]
    for name, x, tokens in (("the query", query, queries), ("the key", key, keys), ("the value", value, keys)):
        check_tensor(name, x, (batch, tokens, heads, dim), query.dtype, device, dense=False)
        if x.stride(3) != 1 and dim > 1 and x.numel():
            raise InputError(f"Expected each head of {name} to be dense, but the strides are {x.stride()}.")
    if bias is None:
        return
    if causal:
        raise InputError("Attention takes a bias or is causal, not both. Put the causal mask into the bias.")
    scores = batch, heads, queries, keys
    fits = bias.ndim <= 4 and all(n in (1, full) for n, full in zip(bias.shape[::-1], scores[::-1], strict=False))
    if not fits or not bias.is_floating_point() or bias.device != device:
        found = f"{bias.dtype} {tuple(bias.shape)} on {bias.device}"
        raise InputError(f"Expected the bias to be floats on {device} that broadcast to {scores}, but it is {found}.")


def _by_library(
    ops: "CpuOps", query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, causal: bool
) -> Tensor:
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)]  # or torch would hold all the scores at once
    with torch.autocast("cpu", enabled=False):
        return DiffusionOps.attention(ops, query, key, value, scale, bias, causal)


def _even_rows(x: Tensor) -> Tensor:
    """The kernel steps through batch and tokens with one stride."""
    require_memory(x)
    batch, tokens, _, _ = x.shape
    return x if batch == 1 or tokens == 1 or x.stride(0) == tokens * x.stride(1) else x.contiguous()


def _rows(x: Tensor) -> Structure:
    return abi.HeadRows(x.data_ptr(), x.stride(1 if x.shape[1] > 1 else 0), x.stride(2))


def _float_rows(bias: Tensor, keys: int) -> Tensor:
    """In float32 and dense along the keys. What only repeats along another dimension is not copied."""
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())].float()
    bias = bias.expand(*bias.shape[:-1], keys)
    return bias if bias.stride(-1) == 1 else bias.contiguous()

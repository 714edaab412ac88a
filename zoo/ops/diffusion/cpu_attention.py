"""Attention without a cache on a CPU. torch's takes over for gradients, and where it has better arithmetic."""

from ctypes import Structure
from typing import cast

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.ops.abi import abi
from zoo.ops.diffusion.native import NativeOps
from zoo.ops.diffusion.reference import DiffusionOps
from zoo.ops.state import check_tensor
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.training.native import needs_grad, type_of
from zoo.ops.training.operands import require_memory


def attend(
    ops: NativeOps, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, causal: bool
) -> Tensor:
    kernels, dtype = cast(CpuKernels, ops.kernels), query.dtype
    _check(kernels.device, query, key, value, bias, causal)
    if needs_grad(query, key, value, bias):
        # torch is ten times slower in a half type for which the processor has no arithmetic.
        wide = dtype if dtype in kernels.library_dtypes else torch.float32
        return _by_library(ops, query.to(wide), key.to(wide), value.to(wide), scale, bias, causal).to(dtype)
    if not (query.numel() and key.numel()):
        return query.new_zeros(query.shape)
    (batch, queries, heads, dim), keys = query.shape, key.shape[1]
    if kernels.backend.library_multiplies(batch * queries, dtype):
        return _by_library(ops, query, key, value, scale, bias, causal)

    operands = [_even_rows(x) for x in (query, key, value)]
    args = abi.AttendArgs(
        abi.OP_ATTEND, *map(_rows, operands), type_of(query), batch, queries, keys, heads, dim, scale, causal
    )
    if bias is not None:
        require_memory(bias)
        bias = _float_rows(bias, keys).expand(batch, heads, queries, keys)
        args.bias = bias.data_ptr()
        args.bias_batch_stride, args.bias_head_stride, args.bias_query_stride, _ = bias.stride()
    out = query.new_empty(query.shape)
    args.out = out.data_ptr()
    kernels.backend.launch(args)
    return out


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
    ops: NativeOps, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, causal: bool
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

"""The work of a native op, read off its arguments. So it is the same whether the op is launched or replayed."""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

import torch

from zoo.compat.profiling import words_at
from zoo.ops.abi import DTYPES, OP_NAMES, abi
from zoo.profiling.work import Work, attention_flops

TYPES = {code: dtype for dtype, code in DTYPES.items()}


def native_work(args: Any, device: torch.device) -> Work:
    if args.op == abi.OP_ATTENTION:
        return _cached_attention(args, device)
    formula = FORMULAS.get(OP_NAMES[args.op])
    return Work() if formula is None else formula(args)


def _stored_bytes(count: int, dtype: int, coding: Any) -> int:
    return count * coding.bits // 8 if coding.bits else count * TYPES[dtype].itemsize


def _projections(args: Any, parts: list[tuple[Any, int]]) -> Work:
    """Each with its features. A product that torch has made was counted there."""
    rows, width, flops, read, weights = args.input.rows, args.input.width, 0, 0, []
    for projection, features in parts:
        size = _stored_bytes(features * width, args.dtype, projection.coding)
        weights.append((projection.weight, size))
        if not projection.product:
            flops, read = flops + 2 * rows * width * features, read + size
    read += rows * width * TYPES[args.input.dtype].itemsize if flops else 0
    return Work(flops, read, TYPES[args.dtype], tuple(weights), is_projection=True)


def _linear(args: Any) -> Work:
    return _projections(args, [(part, part.features) for part in (args.up, args.gate) if part.weight])


def _qkv(args: Any) -> Work:
    parts = args.query, args.key, args.value
    return _projections(args, [(part.projection, part.count * args.cache.head_dim) for part in parts])


def _experts(args: Any) -> Work:
    slots = args.routing.rows * args.routing.top_k
    weights = args.features * args.input.width * (2 if args.op == abi.OP_EXPERTS_UP else 1)
    read = _stored_bytes(min(slots, args.routing.experts) * weights, args.dtype, args.coding)  # at most
    return Work(2 * slots * weights, read, TYPES[args.dtype], ((args.weights, 1),), is_projection=True)


def _matmul(args: Any) -> Work:
    left, right = TYPES[args.a.dtype], TYPES[args.b.dtype]
    read = args.depth * (args.rows * left.itemsize + args.columns * right.itemsize)
    return Work(2 * args.rows * args.columns * args.depth, read, left, is_projection=True)


def _conv(args: Any) -> Work:
    dtype, weights = TYPES[args.dtype], args.features * args.size**2 * args.channels
    read = (weights + args.batch * args.height * args.width * args.channels) * dtype.itemsize
    flops = 2 * args.batch * args.out_height * args.out_width * weights
    return Work(flops, read, dtype, ((args.weight, weights * dtype.itemsize),), is_projection=True)


def _attention(args: Any, shapes: list[tuple[int, int]], kv_heads: int, dim: int, is_backward: bool = False) -> Work:
    """`shapes` has each sequence's queries and keys."""
    dtype, pairs = TYPES[args.dtype], sum(queries * keys for queries, keys in shapes)
    read = sum(queries * args.heads + 2 * keys * kv_heads for queries, keys in shapes) * dim * dtype.itemsize
    return Work(attention_flops(pairs, args.heads, dim, dim, is_backward), read, dtype)


def _cached_attention(args: Any, device: torch.device) -> Work:
    cache = args.cache
    state = abi.CacheState(*words_at(cache.state, len(abi.CacheState._fields_), device))
    past = min(state.past, args.window - 1) if args.window else state.past
    shape = args.tokens, past + (0 if args.sees_past else args.tokens)
    return _attention(args, [shape] * min(cache.batch, state.sequences), cache.kv_heads, cache.head_dim)


def _shapes(args: Any, queries: int, keys: int) -> list[tuple[int, int]]:
    if not args.bounds:
        return [(queries, keys)] * args.batch
    bounds = (ctypes.c_int * (args.batch + 1)).from_address(args.bounds)  # only CPU ops have them
    return [(end - first, end - first) for first, end in itertools.pairwise(bounds)]


def _self_attention(args: Any) -> Work:
    return _attention(args, _shapes(args, args.tokens, args.tokens), args.kv_heads, args.head_dim, bool(args.out_grad))


def _reading(address: int | None, is_lookup: bool = False) -> Work:
    return Work(weights=((address, 1),) if address else (), is_lookup=is_lookup)


FORMULAS: dict[str, Callable[[Any], Work]] = {
    "linear": _linear,
    "qkv": _qkv,
    "experts_up": _experts,
    "experts_down": _experts,
    "matmul": _matmul,
    "conv": _conv,
    "self_attention": _self_attention,
    "attend": lambda args: _attention(args, _shapes(args, args.queries, args.keys), args.heads, args.head_dim),
    "embed": lambda args: _reading(args.table, is_lookup=bool(args.ids)),
    "norm": lambda args: _reading(args.input.norm_weight),
    "residual_norm": lambda args: _reading(args.sum.norm_weight),
    "residual_norm_grad": lambda args: _reading(args.sum.norm_weight),
    "group_norm": lambda args: _reading(args.weight),
}

"""The plans for ops whose weights are quantized."""

from typing import Any

from zoo.errors import KernelError
from zoo.ops.abi import abi
from zoo.ops.cuda.plans import (
    PROJECTION_THREADS,
    PROJECTION_WARPS,
    STATISTICS_FLOATS,
    TYPES,
    Allocate,
    Card,
    Launch,
    ceil_div,
    input_addresses,
    input_macros,
    launch_of,
    projection_macros,
    projections_of,
    vector_size,
)
from zoo.ops.quantized import GROUP, PANEL

SUM_THREADS, WIDEN_THREADS, WIDEN_GROUPS = 128, 256, 16  # as in the kernels


def reads_codes(args: Any) -> bool:
    if args.op in (abi.OP_LINEAR, abi.OP_QKV):
        first = projections_of(args)[0]
        return bool(first.coding.bits and not first.product)
    return args.op in (abi.OP_EMBED, abi.OP_EXPERTS_UP, abi.OP_EXPERTS_DOWN) and bool(args.coding.bits)


def has_tensor_cores(card: Card, dtype: int) -> bool:
    return dtype != abi.FLOAT32 and card.arch >= 80


def plan_quantized(args: Any, card: Card, allocate: Allocate) -> list[Launch]:
    if args.op == abi.OP_EMBED:
        return [_widen(args)]
    return [_projection(args, card)] if args.op in (abi.OP_LINEAR, abi.OP_QKV) else _experts(args, card, allocate)


def _widen(args: Any) -> Launch:
    coding = args.coding
    _check_aligned(args.table)
    n = vector_size(4, [args.width, coding.first_column], [args.residual, args.out])
    grid = ceil_div(args.rows, PANEL), ceil_div(coding.first_column + args.width, WIDEN_GROUPS * GROUP)
    out = "float" if args.ids else TYPES[args.dtype]
    return launch_of("widen", grid, WIDEN_THREADS, BITS=coding.bits, N=n, OUT=out)


def _projection(args: Any, card: Card) -> Launch:
    x, weights = args.input, [(projection.weight, projection.coding) for projection in projections_of(args)]
    if args.op == abi.OP_LINEAR:
        features, runs = args.up.features, []
        pairs = features if args.gate.weight else min(features, ceil_div(features, 2 * PANEL) * PANEL)
    else:
        parts, half = [args.query, args.key, args.value], ceil_div(args.cache.head_dim, 2)
        pairs = half * sum(part.count for part in parts)
        runs = [args.cache.head_dim, half, *(n for part in parts for n in (part.first, part.stride))]
    macros, shared = _tile(args, card, weights, runs, pairs, x.rows)
    blocks = ceil_div(pairs, 2 * macros["QUADS"]) * ceil_div(x.rows, macros["ROWS"])
    return launch_of("quantized_projection", (blocks,), PROJECTION_THREADS, shared, **projection_macros(args), **macros)


def _experts(args: Any, card: Card, allocate: Allocate) -> list[Launch]:
    routing, is_up = args.routing, args.op == abi.OP_EXPERTS_UP
    slots, pairs = routing.rows * routing.top_k, args.features if is_up else ceil_div(args.features, 2)
    groups = min(slots, routing.experts)
    usual_rows = min(routing.rows, 2 * ceil_div(slots, routing.experts))
    macros, shared = _tile(args, card, [(args.weights, args.coding)], [args.features], pairs * groups, usual_rows)
    macros |= input_macros(args.input) | {"T": TYPES[args.dtype], "UP": int(is_up)}
    grid = ceil_div(pairs, 2 * macros["QUADS"]), groups
    product = launch_of("quantized_experts", grid, PROJECTION_THREADS, shared, **macros)
    if is_up:
        return [product]
    args.partials = allocate(slots * args.features)
    return [product, launch_of("experts_sum", (routing.rows, ceil_div(args.features, SUM_THREADS)), SUM_THREADS)]


def _tile(
    args: Any, card: Card, weights: list[tuple[int | None, Any]], runs: list[int], pairs: int, rows: int
) -> tuple[dict[str, Any], int]:
    """The macros of quantized.cuh, and its floats of shared memory. Features start at sums of multiples of `runs`."""
    x, coding, on_tensor_cores = args.input, weights[0][1], has_tensor_cores(card, args.dtype)
    addresses = [address for words, each in weights for address in (words, each.scales)]
    _check_aligned(*(words for words, _ in weights))
    together = vector_size(4, [*runs, *(each.first_row for _, each in weights)], addresses)
    n = 4 if vector_size(GROUP, [x.width, coding.first_column], input_addresses(x)) > 1 else 1
    # Half the quads make twice the blocks, and so twice the traffic in activations, which matters more with more rows.
    quads = 8 if pairs >= (32 if rows <= 4 else 8) * card.multiprocessors else 4
    at_once = min(2 * quads, 1 << (rows - 1).bit_length()) if on_tensor_cores else 1 if rows == 1 else 4
    shares = PROJECTION_WARPS * 8 // quads
    steps = ceil_div(coding.first_column + x.width, shares * GROUP)
    most_steps = 4 if coding.bits > 4 else 8 if card.arch < 100 else 6  # that fit in registers without spills
    most_steps //= 1 if on_tensor_cores and at_once < quads else 2
    unrolled = 1 if 1 in (n, together) else ceil_div(steps, ceil_div(steps, most_steps))
    macros = {"BITS": coding.bits, "N": n, "TOGETHER": together, "TENSOR_CORES": int(on_tensor_cores)}
    shared = STATISTICS_FLOATS + shares * at_once * 4 * quads
    return macros | {"QUADS": quads, "ROWS": at_once, "UNROLLED": unrolled}, shared


def _check_aligned(*words: int | None) -> None:
    if any((address or 0) % 4 for address in words):
        raise KernelError("the codes of a quantized weight do not start at a multiple of 4 bytes")

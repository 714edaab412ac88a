"""The plans of the training ops. None depends on the card, so neither does the order of any sum."""

from collections.abc import Callable
from typing import Any

from zoo.ops.abi import abi
from zoo.ops.cuda.plans import TYPES, WARP, Launch, ceil_div, launch_of, vector_size


def _residual_norm(args: Any) -> Launch:
    addresses = [args.residual, args.branch, args.bias, args.out]
    return _held_rows("residual_norm", args.sum.rows, args, addresses, BIAS=TYPES[args.bias_dtype])


def _residual_norm_grad(args: Any) -> Launch:
    addresses = [args.out_grad, args.sum_grad, args.residual_grad, args.branch_grad, args.partials]
    return _held_rows("residual_norm_grad", args.parts, args, addresses)


def _held_rows(name: str, blocks: int, args: Any, addresses: list[int | None], **macros: object) -> Launch:
    """A thread holds 8 elements of a row, or more past a width of 8192. Past 16384 they may spill."""
    x = args.sum
    n = vector_size(8, [x.width], [x.data, x.norm_weight, x.norm_bias, *addresses])
    threads = min(1024, max(2 * WARP, 1 << (ceil_div(x.width, 8) - 1).bit_length()))
    macros |= {"BRANCH": TYPES[args.branch_dtype], "WEIGHT": TYPES[x.norm_dtype], "OUT": TYPES[args.out_dtype]}
    return _launch(name, blocks, threads, N=n, CHUNKS=ceil_div(x.width, n * threads), **macros)


def _rope(args: Any) -> Launch:
    x, threads, wide = args.input, 128, 4 if args.dtype == abi.FLOAT32 else 8
    n = vector_size(wide, [args.head_dim // 2, x.row_stride, x.head_stride], [x.data, args.table, args.out])
    return _launch("rope", ceil_div(args.rows * WARP, threads), threads, T=TYPES[args.dtype], N=n)


def _activate(args: Any) -> Launch:
    read = [args.up, args.gate, args.up_bias, args.gate_bias, args.out_grad]
    wide = 4 if args.dtype == args.bias_dtype == abi.FLOAT32 else 8
    n = vector_size(wide, [args.width], [*read, args.out, args.up_grad, args.gate_grad])
    threads = 160 if args.width % 1280 == 0 else 128  # so that none is idle at the widths of diffusion models
    types = {"T": TYPES[args.dtype], "BIAS": TYPES[args.bias_dtype]}
    function = {"ACTIVATION": args.activation, "GATED": int(bool(args.gate))}
    return _launch("activate_rows", args.rows * ceil_div(args.width, n * threads), threads, N=n, **types, **function)


def _cross_entropy(args: Any) -> Launch:
    # Large blocks keep few rows in flight, so that L2 still holds a row for its second pass.
    return _launch("cross_entropy", args.rows, 1024 if args.vocab >= 1 << 15 else 128, T=TYPES[args.dtype])


def _launch(name: str, blocks: int, threads: int, **macros: object) -> Launch:
    return launch_of(name, (blocks,), threads, threads // WARP, THREADS=threads, **macros)


TRAINING_PLANS: dict[int, Callable[[Any], Launch]] = {
    abi.OP_RESIDUAL_NORM: _residual_norm,
    abi.OP_RESIDUAL_NORM_GRAD: _residual_norm_grad,
    abi.OP_ROPE: _rope,
    abi.OP_ACTIVATE: _activate,
    abi.OP_CROSS_ENTROPY: _cross_entropy,
    abi.OP_SQUARES: lambda args: _launch("squares", args.list.chunks, 256),
    abi.OP_ADAM: lambda args: _launch("adam", args.list.chunks, 256),
}

"""The plans of the diffusion ops. None depends on the card, so neither does the order of any sum."""

import functools
from collections.abc import Callable
from typing import Any

from zoo.ops.abi import abi
from zoo.ops.cuda.plans import TYPES, WARP, Launch, ceil_div, launch_of, vector_size

THREADS, TILE_THREADS = 256, 128
TILE_BYTES = 128  # of each pixel: whole cache lines, and a divisor of all of Stable Diffusion's widths
GROUP_BLOCKS, MIN_PART_PIXELS, MAX_PARTS = 1536, 32, 768  # blocks enough for two waves on a large card

_launch_of = functools.lru_cache(1024)(launch_of)  # a step makes hundreds of launches, in a few dozen shapes


def part_pixels(batch: int, pixels: int, pixel_bytes: int) -> int:
    """How many pixels a block of GroupNorm takes."""
    parts = min(MAX_PARTS, ceil_div(GROUP_BLOCKS, batch * ceil_div(pixel_bytes, TILE_BYTES)))
    return ceil_div(pixels, parts * MIN_PART_PIXELS) * MIN_PART_PIXELS


def _group_norm(args: Any) -> Launch:
    if args.phase == abi.GROUP_MERGE:
        return _launch_of("group_merge", (args.batch * args.groups,), THREADS, THREADS // WARP, THREADS=THREADS)
    n = vector_size(4 if args.dtype == abi.FLOAT32 else 8, [args.channels], [args.input, args.out_grad, args.out])
    columns, backward = WARP if n == 1 else TILE_BYTES // 16, int(bool(args.out_grad))
    grid = (args.batch * args.parts * ceil_div(args.channels, columns * n),)
    name, sums = ("group_sum", 2 + backward) if args.phase == abi.GROUP_SUM else ("group_apply", 0)
    macros = {"T": TYPES[args.dtype], "N": n, "THREADS": TILE_THREADS, "COLUMNS": columns, "BACKWARD": backward}
    return _launch_of(name, grid, TILE_THREADS, sums * TILE_THREADS * n, **macros)


def _bias_residual(args: Any) -> Launch:
    n = vector_size(8, [args.width], [args.product, args.bias, args.residual, args.out])
    types = {"T": TYPES[args.dtype], "BIAS": TYPES[args.bias_dtype], "RESIDUAL": TYPES[args.residual_dtype]}
    grid = (ceil_div(args.rows * args.width, n * THREADS),)
    return _launch_of("bias_residual", grid, THREADS, N=n, THREADS=THREADS, **types)


def _fingerprint(args: Any) -> Launch:
    return _launch_of("fingerprint", (args.chunks,), THREADS, THREADS // WARP, THREADS=THREADS)


DIFFUSION_PLANS: dict[int, Callable[[Any], Launch]] = {
    abi.OP_GROUP_NORM: _group_norm,
    abi.OP_BIAS_RESIDUAL: _bias_residual,
    abi.OP_FINGERPRINT: _fingerprint,
}

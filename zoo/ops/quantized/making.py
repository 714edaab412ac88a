"""Quantizes a matrix, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.ops.abi import abi
from zoo.ops.backends import cpu_backend
from zoo.ops.cpu.library import usable_isas
from zoo.ops.cpu.memory import allocator
from zoo.ops.quantized.codes import Rows, in_groups
from zoo.ops.quantized.rounding import TRIALS, round_rows
from zoo.ops.quantized.tensor import PIECE, Quantized

LARGEST_WEIGHT = 2.0**17  # a scale is a float16


def quantize_rows(matrix: Tensor, bits: int, name: str = "A weight") -> Iterator[tuple[int, Rows]]:
    """Pieces of [rows, width], each with its first row. A row's result depends on no other row."""
    step = -(-PIECE // matrix.shape[1])
    for first in range(0, len(matrix), step):
        piece = matrix[first : first + step].detach().float().contiguous()
        low, high = map(float, piece.aminmax())
        if not -LARGEST_WEIGHT <= low <= high <= LARGEST_WEIGHT:
            raise InputError(
                f"{name} holds NaN, infinity or a number beyond {LARGEST_WEIGHT:.0f}, and cannot be quantized. "
                "Check the checkpoint; if it was cast to float16, load it as bfloat16."
            )
        yield first, round_natively(piece, bits) if piece.is_cpu and usable_isas() else round_rows(piece, bits)


def quantize(weight: Tensor, bits: int, dtype: torch.dtype | None = None, name: str = "A weight") -> Quantized:
    """`weight` is [features, width], or a stack of such."""
    result = Quantized.allocate(weight.shape, bits, dtype or weight.dtype, allocator(weight.device))
    for first, rows in quantize_rows(weight.flatten(0, -2), bits, name):
        result.write_rows(first, rows)
    return result


def round_natively(matrix: Tensor, bits: int, isa: str | None = None) -> Rows:
    groups, trials = in_groups(matrix).contiguous(), matrix.new_tensor(TRIALS[bits])
    rows = Rows(
        groups.new_empty(*groups.shape[:2], bits, 4, dtype=torch.uint8),
        groups.new_empty(groups.shape[:2], dtype=torch.float16),
    )
    args = abi.QuantizeArgs(
        abi.OP_QUANTIZE, groups.data_ptr(), rows.scales.numel(), bits, trials.data_ptr(), len(trials)
    )
    args.words, args.scales = rows.words.data_ptr(), rows.scales.data_ptr()
    cpu_backend(isa or usable_isas()[0]).launch(args)
    return rows

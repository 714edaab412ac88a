"""What one op costs."""

from typing import NamedTuple

import torch

Extent = tuple[int, int]  # an address and a number of bytes


class Work(NamedTuple):
    """FLOPs are those of matrix products, convolutions and attention, at two a multiply-add."""

    flops: int = 0
    bytes_read: int = 0  # by those products, of their operands
    dtype: torch.dtype | None = None
    weights: tuple[Extent, ...] = ()  # the operands that may be a module's weights
    is_projection: bool = False  # a product with a weight, or that which makes a weight's gradient
    is_lookup: bool = False


def attention_flops(pairs: int, heads: int, key_dim: int, value_dim: int, is_backward: bool = False) -> int:
    """For `pairs` of a query and a key, masked or not. Scores that a backward kernel makes again do not count."""
    return 2 * pairs * heads * (key_dim + value_dim) * (2 if is_backward else 1)

"""The lookup in a table that is tied to the head."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable


def tied_lookup(ids: Tensor, table: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """The rows, and the table for the head to use. The rows' gradient then joins the head's, with no second table."""
    return _Lookup.apply(table, ids, padding)


class _Lookup(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.used, ctx.inverse = ids.flatten().unique(return_inverse=True)
        ctx.padding = padding
        return torch.embedding(table, ids), table

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, head_grad: Tensor) -> tuple[Tensor | None, ...]:
        sums = torch.ops.aten.embedding_dense_backward(
            grad.flatten(0, -2).float(), ctx.inverse, len(ctx.used), -1, False
        )
        if ctx.padding is not None:
            sums.masked_fill_(ctx.used[:, None] == ctx.padding, 0)
        return head_grad.index_add_(0, ctx.used, sums.to(head_grad.dtype)), None, None

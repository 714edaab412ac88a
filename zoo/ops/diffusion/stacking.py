"""Weights that lie one after another in memory, so that one product serves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.ops.training.native import needs_grad
from zoo.ops.weights import Linear

WHOLE = "_zoo_whole"  # on the first weight's storage, so that it goes when that weight moves
PART = "_zoo_part"  # on each weight's storage


def stack_into(whole: Tensor, weights: Sequence[Tensor]) -> None:
    """Each keeps a storage of its own: savers take tensors that share one for tied, and drop all but the first."""
    start = 0
    for weight in weights:
        memory = whole.untyped_storage()[start : start + weight.nbytes]
        weight.data = whole.new_empty(0).set_(memory).view(weight.shape).copy_(weight.data)
        setattr(weight.untyped_storage(), PART, True)
        start += weight.nbytes
    setattr(weights[0].untyped_storage(), WHOLE, whole)


def is_stacked(weight: Tensor) -> bool:
    return hasattr(weight.untyped_storage(), PART)


def whole_of(weights: Sequence[Tensor]) -> Tensor | None:
    whole = getattr(weights[0].untyped_storage(), WHOLE, None)
    if whole is None or sum(map(len, weights)) != len(whole):
        return None
    start = whole.data_ptr()
    for weight in weights:
        form = weight.data_ptr(), weight.dtype, weight.shape[1:], weight.is_contiguous()
        if form != (start, whole.dtype, whole.shape[1:], True):
            return None
        start += weight.nbytes
    return whole


def stacked(linears: Sequence[Linear]) -> Linear | None:
    """One layer that gives the features of all, if they are stacked and need no gradient."""
    weights, biases = [x.weight for x in linears], [x.bias for x in linears if x.bias is not None]
    if len(biases) not in (0, len(linears)) or needs_grad(*weights):
        return None
    whole = whole_of(weights)
    return None if whole is None else Linear(whole, torch.cat(biases) if biases else None)

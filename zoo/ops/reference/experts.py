"""A mixture of experts, one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo.ops.weights import Experts, Linear


def route(scores: Tensor, top_k: int, normalizes: bool) -> tuple[Tensor, Tensor]:
    """Each row's shares, and the experts that they are for. Of equal scores the first wins."""
    choices = scores.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    return scores.gather(1, choices).softmax(1) if normalizes else scores.softmax(1).gather(1, choices), choices


def sort_slots(choices: Tensor, experts: int) -> tuple[Tensor, list[int]]:
    """The places in `choices` by expert, and how many each has. It waits for the device."""
    return choices.flatten().argsort(stable=True), choices.flatten().bincount(minlength=experts).tolist()


def mix(linear: Callable[..., Tensor], x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
    """`linear` is a back end's."""
    shares, choices = route(scores, experts.top_k, experts.normalizes)
    slots, counts = sort_slots(choices, len(experts.down))
    out = torch.zeros_like(x) if residual is None else residual.clone()
    groups = zip((slots // experts.top_k).split(counts), shares.flatten()[slots, None].split(counts), strict=True)
    for expert, (rows, share) in enumerate(groups):
        if len(rows):
            gate, up = map(Linear, experts.gate_up[expert].chunk(2))
            hidden = linear(x[rows], up, None, experts.activation, gate, None, experts.down.dtype)
            y = linear(hidden, Linear(experts.down[expert]), None, "none", None, None, torch.float32)
            out.index_add_(0, rows, y.mul_(share))
    return out

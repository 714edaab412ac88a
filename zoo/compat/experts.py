"""How transformers holds, runs, balances and loads the experts of a mixture."""

import copy
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading

from zoo.compat.pretrained import transforms_of

GATE_UP, DOWN = "gate_up_proj", "down_proj"
PLAIN_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")
GROUPED_ALIGNMENT = 8  # grouped_mm takes only rows of whole 16 bytes


def are_plain(experts: Any) -> bool:
    """Whether a module holds gated experts without biases, and runs them by transformers' own code."""
    has_layout = all(getattr(experts, name, None) == value for name, value in PLAIN_LAYOUT.items())
    is_whole = not getattr(experts, "_is_expert_parallel", False)
    return has_layout and is_whole and experts.config._experts_implementation in IMPLEMENTATIONS


def make_eager(experts: Any) -> None:
    """This module alone then takes one expert at a time, which works for any type and size."""
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = "eager"


@contextmanager
def eagerly(block: nn.Module) -> Iterator[None]:
    configs: dict[Any, Any] = {module: module.config for module in block.modules() if are_plain(module)}
    try:
        for module in configs:
            make_eager(module)
        yield
    finally:
        for module, config in configs.items():
            module.config = config


def balancing_sums(router_logits: Iterable[Tensor], top_k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Over the real rows of all layers: how many chose each expert, its summed probability, and their number."""
    sums = []
    for scores in router_logits:
        chances = scores.softmax(-1).flatten(0, -2)
        real = (chances.new_ones(len(chances)) if mask is None else mask).reshape(-1, 1).to(scores.device).float()
        chosen = torch.zeros_like(chances, dtype=torch.float32).scatter_(1, chances.topk(top_k).indices, 1.0)
        sums.append(((chosen * real).sum(0), (chances.float() * real).sum(0), real.sum()))
    chosen, likely, rows = (torch.stack(layers).sum(0) for layers in zip(*sums, strict=True))
    return chosen, likely, rows


def balancing_loss(chosen: Tensor, likely: Tensor, rows: Tensor) -> Tensor:
    return len(chosen) * ((chosen / rows) * (likely / rows)).sum()


def has_balancing_loss(model: Any) -> bool:
    """Whether it is a model of transformers that adds `balancing_loss` to its loss, as Mixtral does."""
    if not vars(model).keys() >= {"router_aux_loss_coef", "num_experts", "num_experts_per_tok"}:
        return False
    forward = inspect.unwrap(type(model).forward)
    is_theirs = forward.__module__.startswith("transformers.models.")
    return is_theirs and "load_balancing_loss_func" in forward.__code__.co_names and _balances_alike(forward.__module__)


@functools.cache
def _balances_alike(module: str) -> bool:
    theirs = sys.modules[module].load_balancing_loss_func
    if list(inspect.signature(theirs).parameters) != ["gate_logits", "num_experts", "top_k", "attention_mask"]:
        return False
    scores = (3 * torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0), device="cpu").float()).unbind()
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")
    return bool(theirs(scores, 5, 2, mask).isclose(balancing_loss(*balancing_sums(scores, 2, mask))))


class _Nothing(float):
    def __mul__(self, other: Any) -> float:
        return 0.0  # also of NaN, which is the auxiliary loss of padding alone


@contextmanager
def without_balancing_loss(model: Any) -> Iterator[None]:
    """Inside, the model leaves it out of its loss."""
    before, model.router_aux_loss_coef = model.router_aux_loss_coef, _Nothing()
    try:
        yield
    finally:
        model.router_aux_loss_coef = before


def stacked_keys(model: Any, keys: Iterable[str]) -> dict[str, list[list[str]]]:
    """By the name of each weight that from_pretrained stacks from a file's matrices: their keys.

    Each list has one for each expert. An expert's matrices, one from each list, lie one below another.
    """
    loading, (renamings, converters) = core_model_loading, transforms_of(model)
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    patterns, others = dict[Any, list[str]](), set()
    for converter in converters:
        if [(type(step), getattr(step, "dim", None)) for step in converter.operations] in ([stack], [stack, join]):
            patterns |= dict.fromkeys(converter.source_patterns, converter.source_patterns)
        else:
            others.update(converter.source_patterns)
    state, found = model.state_dict(), defaultdict[str, list[list[str]]](list)
    for key in sorted(keys, key=loading.dot_natural_key) if patterns else ():
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if pattern in patterns and pattern not in others and name in state and state[name].ndim == 3:
            found[name] = found[name] or [[] for _ in patterns[pattern]]
            found[name][patterns[pattern].index(pattern)].append(key)
    return dict(found)

"""How transformers holds, runs and loads the experts of a mixture."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import conversion_mapping, core_model_loading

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


def stacked_keys(model: Any, keys: Iterable[str]) -> dict[str, list[list[str]]]:
    """By the name of each weight that from_pretrained stacks from a file's matrices: their keys.

    Each list has one for each expert. An expert's matrices, one from each list, lie one below another.
    """
    loading, transforms = core_model_loading, conversion_mapping.get_model_conversion_mapping(model)
    renamings = [found for found in transforms if isinstance(found, loading.WeightRenaming)]
    converters = [found for found in transforms if isinstance(found, loading.WeightConverter)]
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

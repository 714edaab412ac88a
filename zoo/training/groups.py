"""The optimizer's parameter groups: which weights decay, and how much, and what their rate is multiplied by."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from zoo.errors import InputError
from zoo.training.config import Settings

MULTIPLIER = "zoo_lr_multiplier"  # a group's key. Scripts use the plainer names for multipliers that they apply


@dataclass(frozen=True)
class NamedGroups:
    """As `optimizer=`: the config's optimizer, on these groups. Their "params" are names, which outlast sharding."""

    groups: list[dict[str, Any]]


def group_parameters(model: nn.Module, settings: Settings, named: NamedGroups | None = None) -> list[Any]:
    """What to build the optimizer from. Those with no multiplier come first, as their rate is the one reported."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trainable}]
    if named is not None:
        groups = [group | {"params": list(map(model.get_parameter, group["params"]))} for group in named.groups]
    if settings.decay_norms_and_biases and not settings.lr_multipliers:
        return trainable if named is None else groups
    spared, multipliers = _spared(model, settings), choose_multipliers(model, settings)
    members = defaultdict(list)
    for number, group in enumerate(groups):
        for parameter in group["params"]:
            members[multipliers.get(parameter, (-1, 1.0)), number, parameter in spared].append(parameter)
    return [
        groups[number]
        | {"params": parameters}
        | ({"weight_decay": 0.0} if is_spared else {})
        | ({MULTIPLIER: multiplier} if place >= 0 else {})
        for ((place, multiplier), number, is_spared), parameters in sorted(members.items())
    ]


def choose_multipliers(model: nn.Module, settings: Settings) -> dict[Tensor, tuple[int, float]]:
    """The place and the value of the first pattern that fits any of a trainable parameter's names."""
    named = [(name, p) for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]
    chosen: dict[Tensor, tuple[int, float]] = {}
    for place, (pattern, multiplier) in enumerate(settings.lr_multipliers):
        fitting = {parameter for name, parameter in named if fnmatchcase(name, pattern)}
        if not fitting:
            raise InputError(
                f"The pattern {pattern!r} of zoo.lr_multipliers fits no trainable parameter. It must fit a whole name, "
                f"such as {named[-1][0]!r}; * stands for any text."
            )
        if fitting <= chosen.keys():
            raise InputError(
                f"The pattern {pattern!r} of zoo.lr_multipliers fits only weights that earlier ones have taken, "
                "perhaps by a tied weight's other name. Move it up, or remove it."
            )
        chosen = dict.fromkeys(fitting, (place, multiplier)) | chosen
    return chosen


def require_multipliers(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """A user's callable may have grouped the parameters anew."""
    wanted = {parameter: group.get(MULTIPLIER) for group in groups for parameter in group["params"]}
    if any(group.get(MULTIPLIER) != wanted.get(p) for group in optimizer.param_groups for p in group["params"]):
        raise InputError(
            "The optimizer callable lost the groups of zoo.lr_multipliers. Pass them on as they are given."
        )


@contextmanager
def multiplied_rates(optimizer: Optimizer) -> Iterator[None]:
    """Only for the step. A scheduler may set all groups to one rate, or go on from the last, and never sees these."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if MULTIPLIER in group]
    try:
        for group, rate in rates:
            group["lr"] = rate * group[MULTIPLIER]
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate


def decay_shares(model: nn.Module, settings: Settings, optimizer: Optimizer) -> list[float]:
    """How much of a scheduled decay each group takes. They keep the proportions that they were built with."""
    groups, spared = optimizer.param_groups, _spared(model, settings)
    if any("weight_decay" not in group for group in groups):
        raise InputError(f"{type(optimizer).__name__} has no weight_decay. Remove zoo.weight_decay_schedule.")
    if highest := max(group["weight_decay"] for group in groups):
        return [group["weight_decay"] / highest for group in groups]
    given = group_parameters(model, settings)
    if len(groups) > (len(given) if isinstance(given[0], dict) else 1):  # one of the user's may be meant to stay at 0
        raise InputError(
            "All of the optimizer's groups have a weight_decay of 0, so it is unclear which of them "
            "zoo.weight_decay_schedule is for. Give those a weight_decay above 0."
        )
    return [float(not spared.issuperset(group["params"])) for group in groups]


def _spared(model: nn.Module, settings: Settings) -> set[Tensor]:
    if settings.decay_norms_and_biases:
        return set()
    norms = {p for m in model.modules() if "norm" in type(m).__name__.lower() for p in m.parameters(recurse=False)}
    return norms | {parameter for parameter in model.parameters() if parameter.ndim <= 1}

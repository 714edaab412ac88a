"""Builds the optimizer and the scheduler, or binds the user's own to the sharded parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zoo.checkpoint.held import Held, held_parameters
from zoo.checkpoint.rows import own_rows
from zoo.errors import ArgumentError, InputError, UnsupportedError
from zoo.ops.training import Kernels
from zoo.training.adamw import FusedAdamW
from zoo.training.config import Settings
from zoo.training.groups import NamedGroups, choose_multipliers, decay_shares, group_parameters, require_multipliers
from zoo.training.offload.adamw import DiskAdamW
from zoo.training.offload.state import files_of
from zoo.training.schedules import DecaySchedule, build_scheduler


def check_choices(model: nn.Module, settings: Settings, optimizer: Any, scheduler: Any) -> None:
    optimizer = None if isinstance(optimizer, NamedGroups) else optimizer
    if optimizer is not None:
        if not (isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise ArgumentError(
                f"optimizer must be a torch optimizer, or a callable that takes the parameters, not {optimizer!r}."
            )
        if settings.optimizer.configured:
            raise InputError("optimizer= would overrule the config's optimizer, lr or weight_decay. Give only one.")
    if settings.offload_to_disk and (optimizer is not None or settings.optimizer.kind not in ("adam", "adamw")):
        other = settings.optimizer.torch_class.__name__ if optimizer is None else "an optimizer of your own"
        raise UnsupportedError(
            f"Offload to disk streams the state of zoo's Adam and AdamW, and not that of {other}. "
            'Choose one of those in the config, or offload to "cpu".'
        )
    if isinstance(optimizer, Optimizer):
        _require_own_parameters(optimizer, model, "Build it from this model's, or pass a callable that takes them.")
        if not settings.decay_norms_and_biases:
            raise InputError("decay_norms_and_biases cannot regroup an optimizer. Pass a callable that builds it.")
        if settings.lr_multipliers:
            raise InputError("zoo.lr_multipliers cannot regroup an optimizer. Pass a callable that builds it.")
    choose_multipliers(model, settings)  # before the weights are read
    if scheduler is None:
        return
    if settings.scheduler is not None:
        raise InputError("lr_scheduler= would overrule the config's scheduler. Give only one.")
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau needs a metric. Build it on engine.optimizer, and step it yourself.")
    if not callable(scheduler) and (optimizer is None or getattr(scheduler, "optimizer", None) is not optimizer):
        raise InputError(
            "lr_scheduler drives another optimizer. Pass that too, or a callable that takes the optimizer."
        )


def build_optimizer(
    model: nn.Module, settings: Settings, given: Any, kernels: Callable[[torch.device], Kernels]
) -> Optimizer:
    if isinstance(given, Optimizer):
        return given
    named, given = (given, None) if isinstance(given, NamedGroups) else (None, given)
    groups, spec = group_parameters(model, settings, named), settings.optimizer
    if files := files_of(model):
        return DiskAdamW(groups, kernels, spec.kind == "adamw", files, **spec.params)
    if given is None:
        if spec.kind in ("adam", "adamw"):
            return FusedAdamW(groups, kernels, spec.kind == "adamw", **spec.params)
        given = lambda groups: spec.torch_class(groups, **spec.params)  # noqa: E731
    if not isinstance(built := given(groups), Optimizer):
        raise ArgumentError(f"The optimizer callable returned a {type(built).__name__}, not a torch optimizer.")
    _require_own_parameters(built, model, "Build it from the parameters that the callable is given.")
    if settings.lr_multipliers:
        require_multipliers(built, group_parameters(model, settings, named))  # anew, as the callable may edit its own
    return built


def choose_scheduler(settings: Settings, given: Any, optimizer: Optimizer) -> Any:
    if given is None:
        return None if settings.scheduler is None else build_scheduler(settings.scheduler, optimizer)
    scheduler = given(optimizer) if callable(given) else given
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise ArgumentError(f"lr_scheduler gave a {type(scheduler).__name__}, which is no torch scheduler.")
    return scheduler


def choose_decay(model: nn.Module, settings: Settings, optimizer: Optimizer) -> DecaySchedule | None:
    spec = settings.weight_decay_schedule
    return None if spec is None else DecaySchedule(spec, decay_shares(model, settings, optimizer))


def rebind(optimizer: Optimizer, successors: dict[Tensor, Tensor], model: nn.Module | None = None) -> None:
    """Sharding replaces each parameter, and an optimizer built before would go on updating the old ones."""
    held = held_parameters(model) if model is not None else {}
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = successors[old]
            if (state := optimizer.state.pop(old, None)) and not new.is_meta:
                optimizer.state[new] = {
                    key: _like(new, value, held.get(new)) if key != "step" else value for key, value in state.items()
                }


def _like(parameter: Tensor, value: Any, held: Held | None) -> Any:
    if not isinstance(value, Tensor) or value.shape != (held or parameter).shape or not value.is_floating_point():
        return value
    converted = torch.zeros_like(parameter)
    if held:
        held.fill(converted, value)
        return converted
    rows, first = own_rows(converted)
    rows.copy_(value[first : first + len(rows)] if isinstance(parameter, DTensor) else value)
    return converted


def _require_own_parameters(optimizer: Optimizer, model: nn.Module, advice: str) -> None:
    own = set(map(id, model.parameters()))
    if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError(f"The optimizer holds a parameter that is not the model's. {advice}")

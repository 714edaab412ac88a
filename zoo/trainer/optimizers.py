"""Turns the optimizer that a Trainer has made into arguments of `init_training`."""

from typing import Any

import torch
from torch import nn

from zoo.errors import InputError, UnsupportedError
from zoo.trainer.config import TrainerConfig
from zoo.training.config import Settings
from zoo.training.groups import NamedGroups

ADAMW = ("adamw_torch", "adamw_torch_fused")
ELEMENTWISE = (*ADAMW, "sgd", "adagrad", "rmsprop")  # values of `optim` whose step on shards equals that on the whole


def is_sharded(settings: Settings, ranks: int) -> bool:
    splits = settings.stage > 0 or settings.sizes.per_batch * settings.sizes.ep > 1
    return settings.offload_optimizer or settings.offload_params or (splits and ranks > 1)


def check_optim(args: Any, config: TrainerConfig, ranks: int) -> None:
    name = getattr(args.optim, "value", args.optim)
    if "lomo" in name or name.endswith("_layerwise"):
        raise UnsupportedError(
            f"zoo.Trainer does not take optim={name!r}, which steps in the backward pass. Choose another."
        )
    if config.has_optimizer and name not in ADAMW:
        raise InputError(f"zoo_config has an optimizer, and TrainingArguments has optim={name!r}. Give only one.")
    if name not in ELEMENTWISE and is_sharded(config.settings, ranks):
        raise UnsupportedError(
            f"optim={name!r} needs whole weights, and these are sharded. Choose one of {', '.join(ELEMENTWISE)}, "
            'or pass zoo_config={"zero_optimization": {"stage": 0}}.'
        )


def choose_optimizer(made: Any, model: nn.Module, args: Any, config: TrainerConfig) -> dict[str, Any]:
    """torch's AdamW only says what to do. zoo's takes its place, or the config's optimizer, with the same groups."""
    groups, names = made.param_groups, {parameter: name for name, parameter in model.named_parameters()}
    is_plain = type(made) is torch.optim.AdamW and not made.state
    if not is_plain or any(g["amsgrad"] or g["maximize"] or not names.keys() >= set(g["params"]) for g in groups):
        return keep_optimizer(made, config)
    taken = {"lr", "weight_decay"} | ({"betas", "eps"} if "adam" in config.settings.optimizer.kind else set())
    named = [
        {key: value for key, value in group.items() if key in taken or key not in made.defaults}
        | {"params": [names[parameter] for parameter in group["params"]]}
        | ({"weight_decay": args.weight_decay} if config.decays_all else {})
        for group in groups
    ]
    decay = args.weight_decay if args.weight_decay or config.has_decay_schedule else None  # Rprop takes none
    return {"optimizer": NamedGroups(named), "lr": float(made.defaults["lr"]), "weight_decay": decay}


def keep_optimizer(given: Any, config: TrainerConfig) -> dict[str, Any]:
    if config.has_optimizer:
        raise InputError(f"zoo_config has an optimizer, and the Trainer has a {type(given).__name__}. Give only one.")
    if config.decays_all:
        raise InputError(f"zoo.decay_norms_and_biases cannot regroup a {type(given).__name__}. Remove the key.")
    return {"optimizer": given}

"""`deepspeed.initialize`, and the command-line options that go with it."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from zoo.deepspeed import refusals
from zoo.deepspeed.comm import DEFAULT_PORT, get_local_rank, init_distributed
from zoo.deepspeed.data import require_indexed
from zoo.deepspeed.engine import DeepSpeedEngine
from zoo.deepspeed.getters import NO_BATCH_SIZE
from zoo.errors import ArgumentError, InputError, UnsupportedError
from zoo.inference.api import choose_world
from zoo.training.api import init_training
from zoo.training.config import read_settings
from zoo.training.config.file import read_file
from zoo.training.groups import NamedGroups

Config = Mapping[str, Any] | str | os.PathLike[str]
MONITOR_START_SECONDS = 10


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed", "Options of a DeepSpeed script, which zoo runs")
    for name in ("deepspeed", "deepscale"):  # the second is its former name
        group.add_argument(f"--{name}", action="store_true", help="a flag for the script's own use")
        group.add_argument(f"--{name}_config", help="the path of the JSON config")
    return parser


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Config | None = None,
    mesh_param: Any = None,
    config_params: Config | None = None,
    **unknown: Any,
) -> tuple[DeepSpeedEngine, Optimizer | None, Any, Any]:
    """`zoo.init_training` by DeepSpeed's arguments. Returns the engine, the optimizer, the loader and the scheduler."""
    refusals.refuse_unknown("initialize", unknown, initialize.__annotations__.keys() - {"unknown", "return"})
    for name, given in (("mpu", mpu), ("mesh_param", mesh_param)):
        advice = "Pass the whole model, and set zoo.tp_size, zoo.sp_size or zoo.pp_size in the config."
        refusals.refuse_keyword("initialize", name, given is not None, advice)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    world = choose_world(None, model)
    with world.together():
        originals = _parameters_of(model)
        keys = _read_config(args, config, config_params)
        drops_last = bool(keys.pop("dataloader_drop_last", False))
        own = {"optimizer": optimizer, "scheduler": lr_scheduler}
        overruled = [key for key, given in own.items() if given is not None and keys.pop(key, None)]
        settings = read_settings(keys, {}, world.size)
        trains = optimizer is not None or settings.optimizer.configured
        if not trains and (model_parameters is not None or lr_scheduler is not None or settings.scheduler):
            raise InputError("There is no optimizer. Pass optimizer=, or add that section to the config.")
        if training_data is not None:
            require_indexed(training_data)
            if settings.micro_batch_size is None:
                raise InputError(NO_BATCH_SIZE)
        if model_parameters is not None and not isinstance(optimizer, Optimizer):
            optimizer = _on_groups(optimizer, _named_groups(model_parameters, originals), model)
    if overruled:
        refusals.tell(f"As in DeepSpeed, your own {' and '.join(overruled)} takes the place of the config's.")
    built = init_training(model, keys, optimizer=optimizer, lr_scheduler=lr_scheduler)
    engine = DeepSpeedEngine.adopt(built, originals, trains, collate_fn, drops_last)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    if engine.settings.watch.monitors.keys() & {"wandb", "comet"}:  # a script may log to their runs at once
        engine.monitor.flush(MONITOR_START_SECONDS)
    if hasattr(args, "local_rank"):
        args.local_rank = get_local_rank()
    return engine, engine.optimizer if trains else None, engine.training_dataloader, engine.lr_scheduler


def _parameters_of(model: Any) -> dict[str, Tensor]:
    if model is None:
        raise ArgumentError("initialize() needs a model. Pass model=, since the first argument is `args`.")
    found: dict[str, Tensor] = dict(model.named_parameters()) if isinstance(model, nn.Module) else {}
    if any(hasattr(parameter, "ds_id") for parameter in found.values()):
        raise UnsupportedError(
            "DeepSpeed itself has partitioned this model, in its zero.Init or through transformers' HfDeepSpeedConfig. "
            "Import everything from zoo.deepspeed, and remove HfDeepSpeedConfig."
        )
    return found


def _read_config(args: Any, config: Config | None, config_params: Config | None) -> dict[str, Any]:
    """A copy, from the one place that has it."""
    places = {"config": config, "config_params": config_params}
    places |= {f"args.{name}": getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")}
    given = {place: value for place, value in places.items() if value is not None}
    if not given:
        raise InputError("initialize() needs a config. Pass config=, or args with a deepspeed_config.")
    first, *others = given.values()
    if any(other != first for other in others):
        raise InputError(f"{' and '.join(given)} give different configs. Pass only one.")
    if not isinstance(first, (Mapping, str, os.PathLike)):
        raise ArgumentError(f"config cannot be a {type(first).__name__}. Pass a dict or the path of a JSON file.")
    return dict(first) if isinstance(first, Mapping) else read_file(first)


def _named_groups(model_parameters: Iterable[Any], originals: dict[str, Tensor]) -> list[dict[str, Any]]:
    """By name, as sharding replaces the parameters. Frozen ones, and groups that end up empty, are left out."""
    names, entries = {id(parameter): name for name, parameter in originals.items()}, list(model_parameters)
    groups, taken = [], set[str]()
    for group in entries if entries and all(isinstance(entry, Mapping) for entry in entries) else [{"params": entries}]:
        if (members := group.get("params")) is None:
            raise InputError('A group of model_parameters has no "params". Add them.')
        chosen = []
        for parameter in [members] if isinstance(members, Tensor) else members:
            if (name := names.get(id(parameter))) is None:
                raise InputError(
                    f"model_parameters holds a {type(parameter).__name__} that is no parameter of the model. "
                    "Register it on the model, or leave model_parameters out to train all."
                )
            if name in taken:
                raise InputError(f"model_parameters holds {name} twice. Put it in one group.")
            taken.add(name)
            chosen += [name] if parameter.requires_grad else []
        groups += [{**group, "params": chosen}] if chosen else []
    if not groups:
        raise InputError("model_parameters holds nothing to train. Unfreeze some, or pass a list that is not used up.")
    return groups


def _on_groups(build: Any, groups: list[dict[str, Any]], model: nn.Module) -> Any:
    """What `init_training` takes as its optimizer. `build` is the script's callable, or None for the config's."""
    first, *others = groups
    is_plain = not others and first.keys() == {"params"}
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if (is_plain and first["params"] == trainable) or not (build is None or callable(build)):
        return build
    if build is None:
        return NamedGroups(groups)

    def on_shards(_: Any) -> Any:
        found = [group | {"params": list(map(model.get_parameter, group["params"]))} for group in groups]
        return build(found[0]["params"] if is_plain else found)

    return on_shards

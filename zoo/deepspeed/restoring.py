"""Loads some parts of a checkpoint, or one that DeepSpeed wrote, a whole tensor at a time."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.convert.deepspeed_run import Run, open_run
from zoo.convert.source import Source
from zoo.deepspeed.files import is_deepspeeds
from zoo.errors import CheckpointError, UnsupportedError
from zoo.parallel.holdings import holdings_of
from zoo.training.adamw import FusedAdamW
from zoo.training.checkpoints.codec import decode
from zoo.training.checkpoints.folder import choose
from zoo.training.checkpoints.manifest import Manifest
from zoo.training.checkpoints.model_state import difference
from zoo.training.checkpoints.optimizer_state import kind_of
from zoo.training.checkpoints.reader import Reader
from zoo.training.engine import Engine
from zoo.training.schedules import WarmupSchedule
from zoo.training.zero import Replicas

NO_OPTIMIZER = "Pass load_optimizer_states=False."
HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay", "momentum")


def open_saved(path: Path, engine: Engine, zero: Replicas, with_optimizer: bool) -> Run:
    """Each rank's view of the checkpoint. It has optimizer state only if that is asked for, and fits."""
    if is_deepspeeds(path):
        if with_optimizer and not isinstance(engine.optimizer, (FusedAdamW, torch.optim.Adam)):
            raise UnsupportedError(f"Of DeepSpeed's checkpoints zoo reads only Adam's state. {NO_OPTIMIZER}")
        return open_run(path, with_optimizer)
    choose(path.parent, path.name)  # raises if there is none
    manifest, world = Manifest.read(path), zero.layout.world
    manifest.check_sizes(path)
    manifest.check_hashes(path, world.rank, world.size)
    reader = Reader(path, manifest)
    model, optimizer, small = (reader.index[part] for part in ("model", "optimizer", "small"))
    keys = model["tensors"] | {alias: model["tensors"][name] for alias, name in model["ties"].items()}
    readers: dict[str, Callable[[], Tensor]] = {name: partial(reader.whole, key) for name, key in keys.items()}
    weights = Source(str(path), readers, {name: reader.describe(key)[1] for name, key in keys.items()})
    counters, ranks = decode(reader.index["counters"], reader.whole), reader.dp_ranks
    state = reader.own(ranks.index(engine.dp_rank) if max(ranks) + 1 == engine.dp_size else 0)["state"]
    scheduler = decode(small.get("scheduler"), reader.whole)
    counts = counters["global_step"], counters["skipped_steps"], counters.get("global_samples")
    run = Run(weights, *counts, scheduler, {} if state is None else state)
    if with_optimizer:
        if optimizer["kind"] != (kind := kind_of(engine.optimizer)):
            raise CheckpointError(f"The optimizer of {path} is {optimizer['kind']}, and this is {kind}. {NO_OPTIMIZER}")
        run.states = {name: partial(decode, tree, reader.whole) for name, tree in optimizer["state"].items()}
        for group in optimizer["groups"]:
            run.settings |= dict.fromkeys(group["parameters"], decode(group["settings"], reader.whole))
    return run


def restore(engine: Engine, zero: Replicas, run: Run, is_strict: bool, with_scheduler: bool) -> None:
    """Collective. All that can be refused is refused before anything changes."""
    world, masters, module = zero.layout.world, zero.named_masters(), engine.module
    with world.guard(), zero.masters():
        here = {name: entry for name, entry in module.state_dict(keep_vars=True).items() if isinstance(entry, Tensor)}
    scheduler = engine.lr_scheduler if with_scheduler else None
    with world.together():
        _check(run, here, holdings_of(module), is_strict)
        position = scheduler and _position(scheduler, run)
    names = {entry: name for name, entry in here.items() if name in run.weights.tensors}  # once for tied weights
    try:
        for entry, name in names.items():
            with world.together():
                value = run.weights.tensors[name]()
            engine.set_full_parameter(name, value) if name in masters else entry.detach().copy_(value)
        _restore_optimizer(engine, zero, run)
    except CheckpointError as error:
        raise CheckpointError(f"{error} The model is partly loaded: load again before you train it.") from error
    if scheduler:
        scheduler.load_state_dict(position)


def _check(run: Run, here: dict[str, Tensor], holdings: Any, is_strict: bool) -> None:
    saved, kind = run.weights.shapes, run.weights.kind
    if (unlike := difference(saved, here)) and (is_strict or not saved.keys() & here.keys()):
        advice = "pass load_module_strict=False" if is_strict else "check the path"
        raise CheckpointError(f"{kind} is another model's: {unlike}. Build the model as that run did, or {advice}.")
    for name in sorted(saved.keys() & here.keys()):
        shape = tuple((holdings.by_name.get(name, here[name]) if holdings else here[name]).shape)
        if tuple(saved[name]) != shape:
            raise CheckpointError(
                f"{name} has the shape {list(saved[name])} in {kind}, and {list(shape)} here. "
                "Build the model as that run did."
            )


def _position(scheduler: Any, run: Run) -> dict[str, Any]:
    """The state to give `scheduler`. torch's take any dict without a word, so the keys are compared."""
    saved = run.scheduler or {}
    if isinstance(scheduler, WarmupSchedule) and saved.keys() == {"last_batch_iteration"}:
        return {"last_epoch": saved["last_batch_iteration"] + 1}  # DeepSpeed counts from -1
    mine = scheduler.state_dict()
    if unlike := difference(*([key for key in state if not key.startswith("_")] for state in (saved, mine))):
        raise CheckpointError(
            f"{run.weights.kind} has another scheduler: {unlike}. Pass load_lr_scheduler_states=False."
        )
    return saved


def _restore_optimizer(engine: Engine, zero: Replicas, run: Run) -> None:
    """A parameter that the checkpoint has no state for keeps its own."""
    optimizer, world = engine.optimizer, zero.layout.world
    names = {master: name for name, master in zero.named_masters().items() if name in run.settings}
    for group in optimizer.param_groups:
        for master in filter(names.__contains__, group["params"]):
            settings = run.settings[name := names[master]]
            group.update({key: settings[key] for key in HYPERPARAMETERS if key in settings and key in group})
            with world.together():
                state = run.states[name]() if name in run.states else {}
            for key, value in state.items():
                is_elementwise = isinstance(value, Tensor) and value.shape == run.weights.shapes[name]
                if not isinstance(optimizer, FusedAdamW) and not master.is_meta:  # others make it in their first step
                    fits = is_elementwise and key != "step"
                    optimizer.state[master][key] = torch.zeros_like(master) if fits else deepcopy(value)
                if isinstance(value, Tensor):
                    engine.set_full_optimizer_state(name, key, value)

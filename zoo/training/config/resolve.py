"""Combines a config, the keywords and the number of ranks."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from zoo.disk import whole_blocks
from zoo.errors import ArgumentError, InputError, ZooError
from zoo.inference.api import DTYPE_NAMES
from zoo.parallel.layout import Sizes
from zoo.training.config.check import Checked, check_keywords
from zoo.training.config.file import read_file
from zoo.training.config.optimization import decay_spec, optimizer_spec, scheduler_spec
from zoo.training.config.schema import FP16, Keywords, Switches
from zoo.training.config.settings import DiskSpec, LayerDropSpec, LossScaling, Settings
from zoo.training.config.watching import WatchSpec

OVERRIDES = tuple(Keywords.model_fields)
# Having no config means these values.
_NO_CONFIG = {"zero_optimization": {"stage": "auto"}, "bf16": {"enabled": "auto"}}
_DISK_KEYS = ("aio", "zero_optimization.offload_optimizer.nvme_path", "zero_optimization.offload_param.nvme_path")


def read_settings(
    config: Mapping[str, Any] | str | os.PathLike[str] | None, overrides: dict[str, Any], world_size: int
) -> Settings:
    """`overrides` holds those of `OVERRIDES` that the user passed. They win over `config`."""
    keywords = check_keywords(overrides)
    if config is None or isinstance(config, Mapping):
        return _read(_NO_CONFIG if config is None else config, keywords, world_size)
    if not isinstance(config, (str, os.PathLike)):
        raise ArgumentError(f"config cannot be a {type(config).__name__}. Pass a dict or the path of a JSON file.")
    raw = read_file(config)
    try:
        return _read(raw, keywords, world_size)
    except ZooError as error:
        raise type(error)(f"{config}: {error}") from None


def _read(raw: Mapping[str, Any], keywords: Keywords, world_size: int) -> Settings:
    """Without offload to disk its keys are hints, and so may hold anything."""
    settings = _resolve(Checked(raw, _DISK_KEYS), keywords, world_size)
    uses_disk = settings.offload_to_disk or settings.offload_activations == "disk"
    return _resolve(Checked(raw), keywords, world_size) if uses_disk else settings


def _resolve(checked: Checked, keywords: Keywords, world_size: int) -> Settings:
    config, given = checked.config, keywords.given()
    leaves, drop = config.zero_optimization.leaf_module, config.progressive_layer_drop
    switches = {name: given.get(name, getattr(config.zoo, name)) for name in Switches.model_fields}
    deepspeeds = {"tp_size": config.tensor_parallel.autotp_size or 1, "sp_size": config.sequence_parallel_size}
    switches |= {name: size for name, size in deepspeeds.items() if name not in given | config.zoo.given()}
    sizes = Sizes(*(switches.pop(f"{name}_size") for name in ("tp", "sp", "pp", "ep")))
    for name, is_set in (("pp_chunks", switches["pp_chunks"] > 1), ("pp_cuts", switches["pp_cuts"])):
        if is_set and sizes.pp == 1:
            raise InputError(f"{name} needs pp_size > 1. Set that too, or leave {name} out.")
    fits = sizes.fits(world_size)  # if not, `require_fit` refuses it later, when the model can tell what would do
    data_ranks = world_size // sizes.per_batch
    accumulation, micro_batch_size = _batch(checked, keywords, data_ranks, sizes.pp) if fits else (1, None)
    sharding = _sharding(checked, keywords, world_size // (sizes.tp * sizes.pp) if fits else 0)
    disk = _disk(checked, switches.pop("offload_folder"))
    return Settings(
        **sharding,
        **switches,
        disk=disk,
        sizes=sizes,
        dtype=keywords.dtype if "dtype" in given else _dtype(checked),
        reduce_dtype=DTYPE_NAMES[config.communication_data_type],
        accumulation=accumulation,
        micro_batch_size=micro_batch_size,
        clipping=given.get("gradient_clipping", config.gradient_clipping),
        loss_scaling=_loss_scaling(config.fp16),
        optimizer=optimizer_spec(checked, keywords),
        scheduler=scheduler_spec(checked, keywords),
        weight_decay_schedule=decay_spec(checked, keywords),
        lr_multipliers=tuple(config.zoo.lr_multipliers.items()),
        layer_drop=LayerDropSpec(drop.theta, drop.gamma) if drop.enabled else None,
        leaf_classes=leaves.classes,
        leaf_names=leaves.names,
        leaf_name_suffixes=leaves.name_suffixes,
        memory_limit=config.zoo.memory_limit,
        steps_per_print=config.steps_per_print,
        watch=WatchSpec.of(config, checked.faults),
        hints=tuple(checked.hints),  # last, since the calls above add to them
    )


def _batch(checked: Checked, keywords: Keywords, ranks: int, pipeline_ranks: int) -> tuple[int, int | None]:
    """Solves total = micro * accumulation * data-parallel ranks for the accumulation and the micro-batch size."""
    config = checked.config
    total = config.train_batch_size
    micro = keywords.micro_batch_size or config.train_micro_batch_size_per_gpu
    steps = keywords.gradient_accumulation_steps or config.gradient_accumulation_steps
    if pipeline_ranks > 1 and not (micro or steps):  # with 4 for each, a rank idles for under a fifth of the step
        steps = next((n for n in range(4 * pipeline_ranks, 0, -1) if total is None or total % (n * ranks) == 0), 1)
    if total is None:
        return steps or 1, micro
    if micro and steps and micro * steps * ranks != total:
        # A keyword displaces a key. The total goes last, since it alone changes results.
        if keywords.micro_batch_size and keywords.gradient_accumulation_steps:
            checked.hints.append("train_batch_size")
        elif keywords.micro_batch_size:
            steps = None
            checked.hints.append("gradient_accumulation_steps")
        elif keywords.gradient_accumulation_steps:
            micro = None
            checked.hints.append("train_micro_batch_size_per_gpu")
        else:
            raise InputError(
                f"train_batch_size is {total}, but train_micro_batch_size_per_gpu * gradient_accumulation_steps * "
                f"data-parallel ranks is {micro} * {steps} * {ranks} = {micro * steps * ranks}. Change one, or remove "
                "one to have it worked out."
            )
    if micro and steps:
        return steps, micro
    name, known = ("train_micro_batch_size_per_gpu", micro) if micro else ("gradient_accumulation_steps", steps or 1)
    other, rest = divmod(total, known * ranks)
    if rest:
        raise InputError(
            f"train_batch_size is {total}, which is not a multiple of {name} * data-parallel ranks = "
            f"{known} * {ranks} = {known * ranks}. Change one of them, such as train_batch_size to "
            f"{(other + 1) * known * ranks}."
        )
    return (other, known) if micro else (known, other)


def _sharding(checked: Checked, keywords: Keywords, ranks: int) -> dict[str, Any]:
    zero, given = checked.config.zero_optimization, keywords.given()
    state_on = given.get("offload_optimizer", "cpu" if zero.cpu_offload else zero.offload_optimizer.device)
    params_on = given.get("offload_params", "cpu" if zero.cpu_offload_param else zero.offload_param.device)
    optimizer, params = state_on != "none", params_on != "none"
    shard_size = keywords.shard_size or max(zero.mics_shard_size, 0)
    needs = {  # keyword: (its key, the lowest stage at which what was asked for works)
        "offload_optimizer": ("offload_optimizer", 1 if optimizer else 0),
        "offload_params": ("offload_param", 3 if params else 0),
        "shard_size": ("mics_shard_size", 1 if shard_size > 1 else 0),
    }
    stage = given.get("zero_stage", zero.stage)
    if stage is None:
        usual = 2 if ranks > 1 and "zero_optimization.stage" in checked.auto else 0
        stage = max(usual, *(lowest for _, lowest in needs.values()))
    for keyword, (key, lowest) in needs.items():
        if stage < lowest:
            if keyword in given:
                raise InputError(f"{keyword} needs ZeRO stage {lowest}, but the stage is {stage}. Raise zero_stage.")
            checked.hints.append(f"zero_optimization.{key}")  # DeepSpeed ignores it too
    shard_size = shard_size if stage and shard_size else ranks
    if ranks and ranks % shard_size:
        name = "shard_size" if keywords.shard_size else "zero_optimization.mics_shard_size"
        sizes = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
        raise InputError(
            f"{name} is {shard_size}, which does not divide the {ranks} ranks that hold the same weights. Use {sizes}."
        )
    optimizer, params = optimizer and stage >= 1, params and stage == 3
    unpinned = (optimizer and not zero.offload_optimizer.pin_memory) or (params and not zero.offload_param.pin_memory)
    return {
        "stage": stage,
        "shard_size": shard_size,
        "offload_optimizer": optimizer,
        "offload_params": params,
        "offload_to_disk": (optimizer and state_on == "disk") or (params and params_on == "disk"),
        "pin_memory": zero.cpu_offload_use_pin_memory and not unpinned,
    }


def _disk(checked: Checked, folder: str | None) -> DiskSpec:
    """`folder` is zoo's own key or keyword, which wins. All files lie in one folder."""
    zero, aio = checked.config.zero_optimization, checked.config.aio
    paths = {"offload_optimizer": zero.offload_optimizer, "offload_param": zero.offload_param}
    in_use_first = sorted(paths.values(), key=lambda offload: offload.device != "disk")
    folder = folder or next((offload.nvme_path for offload in in_use_first if offload.nvme_path), None)
    for name, offload in paths.items():
        if offload.nvme_path and offload.nvme_path != folder:
            checked.hints.append(f"zero_optimization.{name}.nvme_path")
    return DiskSpec(folder, whole_blocks(aio.block_size), aio.queue_depth)


def _dtype(checked: Checked) -> torch.dtype | None:
    bf16, fp16 = checked.config.bf16.enabled, checked.config.fp16.enabled
    if bf16 and fp16:
        raise InputError("bf16.enabled and fp16.enabled are both true. Keep one.")
    if bf16 or fp16:
        return torch.bfloat16 if bf16 else torch.float16
    return None if checked.auto & {"bf16.enabled", "fp16.enabled"} else torch.float32


def _loss_scaling(fp16: FP16) -> LossScaling:
    return LossScaling(
        static=fp16.loss_scale or None,
        initial=2.0**fp16.initial_scale_power,
        window=fp16.loss_scale_window,
        hysteresis=fp16.hysteresis,
        consecutive_hysteresis=fp16.consecutive_hysteresis,
        minimum=fp16.min_loss_scale,
    )

"""The keys and keywords that zoo honours, with their types. Defaults are DeepSpeed's; None means "not given"."""

import difflib
import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, BeforeValidator, Field

from zoo.errors import InputError, UnsupportedError
from zoo.inference.api import parse_dtype
from zoo.observe.cap import parse_limit
from zoo.training.config.file import is_comment
from zoo.training.config.kinds import Amount, Count, Integer, Lowered, Names, Section
from zoo.training.config.settings import OPTIMIZERS, DiskSpec
from zoo.training.config.watching import WatchKeys

_LINEAR_KEYS = ("warmup_num_steps", "warmup_type", "warmup_min_lr", "warmup_max_lr")
SCHEDULE_KEYS = {
    "WarmupLR": _LINEAR_KEYS,
    "WarmupDecayLR": (*_LINEAR_KEYS, "total_num_steps"),
    "WarmupCosineLR": ("warmup_num_steps", "warmup_type", "warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
}


def _device(value: Any) -> Any:
    return "none" if value is None or value is False else "disk" if value == "nvme" else value


def _folder(value: Any) -> Any:
    if isinstance(value, str) and (not value or "\0" in value):
        raise ValueError("It must name a folder")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _recomputation(value: Any) -> Any:
    return ("full" if value else "none") if isinstance(value, bool) else value


def _without_comments(value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError('It must be an object of name patterns and numbers, such as {"*.bias": 2}')
    return {name: item for name, item in value.items() if not is_comment(str(name))}


def _one_of(names: list[str], argument: str) -> AfterValidator:
    def check(name: str) -> str:
        known = {each.lower(): each for each in names}
        if name.lower() in known:
            return known[name.lower()]
        close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85)
        if close and name.lower() not in ("muadam", "muadamw"):  # other algorithms, not slips
            raise InputError(f"Did you mean {known[close[0]]!r}?")
        raise UnsupportedError(f"zoo builds {', '.join(names)}. Use one of them, or pass your own as {argument}=.")

    return AfterValidator(check)


Beta = Annotated[Amount, Field(lt=1)]
Stage = Annotated[Integer, Field(ge=0, le=3)]
Device = Annotated[Literal["cpu", "none", "disk"], BeforeValidator(_device)]
Folder = Annotated[str, BeforeValidator(_folder)]
Recomputation = Annotated[Literal["none", "selective", "full"], BeforeValidator(_recomputation)]


class OptimizerParams(Section):
    lr: Amount | None = None
    weight_decay: Amount | None = None
    betas: tuple[Beta, Beta] | None = None
    eps: Amount | None = None
    adam_w_mode: bool = True
    torch_adam: bool = False
    # The other classes of torch.optim.
    momentum: Amount | None = None
    dampening: Amount | None = None
    nesterov: bool | None = None
    alpha: Amount | None = None
    centered: bool | None = None
    rho: Amount | None = None
    lr_decay: Amount | None = None
    initial_accumulator_value: Amount | None = None
    momentum_decay: Amount | None = None
    decoupled_weight_decay: bool | None = None
    lambd: Amount | None = None
    t0: Amount | None = None
    etas: tuple[Amount, Amount] | None = None
    step_sizes: tuple[Amount, Amount] | None = None


class Optimizer(Section):
    type: Annotated[str, _one_of([cls.__name__ for cls in OPTIMIZERS.values()], "optimizer")] | None = None
    params: OptimizerParams = Field(default_factory=OptimizerParams)


class SchedulerParams(Section):
    warmup_num_steps: Annotated[Integer, Field(ge=0)] | None = None
    warmup_type: Annotated[Literal["log", "linear"], Lowered] | None = None
    total_num_steps: Count | None = None
    warmup_min_lr: Amount | None = None
    warmup_max_lr: Amount | None = None
    warmup_min_ratio: Amount | None = None
    cos_min_ratio: Amount | None = None


class Scheduler(Section):
    type: Annotated[str, _one_of(list(SCHEDULE_KEYS), "lr_scheduler")] | None = None
    params: SchedulerParams = Field(default_factory=SchedulerParams)


class BF16(Section):
    enabled: bool = False


class FP16(Section):
    enabled: bool = False
    loss_scale: Amount = 0.0
    initial_scale_power: Annotated[Integer, Field(ge=0, le=127)] = 16  # the scaled loss is a float32
    loss_scale_window: Count = 1000
    hysteresis: Count = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Annotated[Amount, Field(gt=0)] = 1.0


class Offload(Section):
    device: Device = "none"
    pin_memory: bool = True
    nvme_path: Folder | None = None


class Aio(Section):
    block_size: Annotated[Count, Field(le=1 << 28)] = DiskSpec.block_size
    queue_depth: Annotated[Count, Field(le=1024)] = DiskSpec.queue_depth


class LeafModule(Section):
    classes: Names = ()
    names: Names = ()
    name_suffixes: Names = ()


class Zero(Section):
    stage: Stage | None = None
    mics_shard_size: Annotated[Integer, Field(ge=-1)] = -1
    offload_optimizer: Offload = Field(default_factory=Offload)
    offload_param: Offload = Field(default_factory=Offload)
    leaf_module: LeafModule = Field(default_factory=LeafModule)
    # Older spellings.
    cpu_offload: bool = False
    cpu_offload_param: bool = False
    cpu_offload_use_pin_memory: bool = True


class LayerDrop(Section):
    enabled: bool = False
    theta: Annotated[Amount, Field(le=1)] = 1.0
    gamma: Amount = 0.001


class TensorParallel(Section):
    autotp_size: Annotated[Integer, Field(ge=0)] = 0


class WeightDecaySchedule(Section):
    style: Annotated[Literal["constant", "linear", "cosine"], Lowered] | None = None
    start: Amount | None = None
    end: Amount | None = None
    steps: Count | None = None


class Switches(Section):
    """Keys of the section "zoo" that are keywords too."""

    activation_checkpointing: Recomputation = "none"
    decay_norms_and_biases: bool = True
    keep_checkpoints: Count | None = None
    async_checkpoints: bool = False
    tp_size: Count = 1
    sp_size: Count = 1
    pp_size: Count = 1
    ep_size: Count = 1
    pp_chunks: Count = 1
    pp_cuts: tuple[Annotated[Integer, Field(ge=0)], ...] | None = None
    mlp_tile_size: Count | None = None
    offload_activations: Device = "none"
    offload_folder: Folder | None = None


class Zoo(Switches):
    weight_decay_schedule: WeightDecaySchedule = Field(default_factory=WeightDecaySchedule)
    lr_multipliers: Annotated[dict[str, Amount], BeforeValidator(_without_comments)] = Field(default={})
    memory_limit: Annotated[Any, BeforeValidator(parse_limit)] = None


class Config(WatchKeys):
    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count | None = None
    gradient_clipping: Amount = 1.0
    # transformers writes infinity here for "never".
    steps_per_print: Annotated[Count | None, BeforeValidator(lambda value: None if value == math.inf else value)] = None
    communication_data_type: Annotated[Literal["fp32", "bf16", "fp16"], Lowered] = "fp32"
    optimizer: Optimizer = Field(default_factory=Optimizer)
    scheduler: Scheduler = Field(default_factory=Scheduler)
    bf16: BF16 = Field(default_factory=BF16)
    fp16: FP16 = Field(default_factory=FP16)
    zero_optimization: Zero = Field(default_factory=Zero)
    progressive_layer_drop: LayerDrop = Field(default_factory=LayerDrop)
    aio: Aio = Field(default_factory=Aio)
    zoo: Zoo = Field(default_factory=Zoo)
    activation_checkpointing: Section = Field(default_factory=Section)
    data_types: Section = Field(default_factory=Section)
    tensor_parallel: TensorParallel = Field(default_factory=TensorParallel)
    sequence_parallel_size: Count = 1


class Keywords(Switches):
    """The keywords of `init_training` that win over the config."""

    zero_stage: Stage | None = None
    dtype: Annotated[torch.dtype | None, BeforeValidator(parse_dtype)] = None
    lr: Amount | None = None
    weight_decay: Amount | None = None
    gradient_accumulation_steps: Count | None = None
    micro_batch_size: Count | None = None
    gradient_clipping: Amount | None = None
    offload_optimizer: Device | None = None
    offload_params: Device | None = None
    shard_size: Count | None = None
    total_steps: Count | None = None

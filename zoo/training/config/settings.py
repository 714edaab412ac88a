"""What the engine is told: every value checked, every default filled in."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from zoo.parallel.layout import Sizes
from zoo.training.config.watching import WatchSpec

# These update each element on its own, so that stepping on shards equals stepping on whole tensors.
_ELEMENTWISE = ("AdamW", "Adam", "SGD", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {name.lower(): getattr(torch.optim, name) for name in _ELEMENTWISE}


@dataclass(frozen=True)
class LossScaling:
    static: float | None = None  # None: dynamic, by the fields below
    initial: float = 2.0**16
    window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    minimum: float = 1.0


@dataclass(frozen=True)
class OptimizerSpec:
    kind: str  # a key of OPTIMIZERS; "adam" adds the decay to the gradient
    params: dict[str, Any]  # keywords of `torch_class`
    configured: bool  # the user asked for it, in the config or by a keyword

    @property
    def torch_class(self) -> type[torch.optim.Optimizer]:
        return OPTIMIZERS[self.kind]


@dataclass(frozen=True)
class SchedulerSpec:
    kind: str  # "WarmupLR", "WarmupDecayLR" or "WarmupCosineLR"
    warmup_num_steps: int = 1000
    warmup_type: str = "log"
    total_num_steps: int = 0  # WarmupLR has no end
    warmup_min_lr: float = 0.0
    warmup_max_lr: float | None = None  # None: each parameter group's own rate
    warmup_min_ratio: float = 0.0
    cos_min_ratio: float = 1e-4


@dataclass(frozen=True)
class DecaySpec:
    style: str  # "constant", "linear" or "cosine"
    start: float
    end: float
    steps: int


@dataclass(frozen=True)
class LayerDropSpec:
    theta: float  # what the share of blocks to keep at the greatest depth falls to
    gamma: float  # how fast, by step


@dataclass(frozen=True)
class DiskSpec:
    """Ranks may differ in these, as their hosts' disks may."""

    folder: str | None = field(default=None, compare=False)  # None: zoo's cache
    block_size: int = field(default=4 << 20, compare=False)  # bytes a request
    queue_depth: int = field(default=8, compare=False)  # requests at a time


@dataclass(frozen=True)
class Settings:
    sizes: Sizes
    pp_chunks: int  # stages on each pipeline rank; several are interleaved
    pp_cuts: tuple[int, ...] | None  # the block at which each stage but the first starts; None: balanced by cost
    mlp_tile_size: int | None  # tokens that an MLP takes at a time
    stage: int
    shard_size: int  # ranks that share one copy of the sharded state
    offload_optimizer: bool
    offload_params: bool
    offload_to_disk: bool  # what those two offload lies in files
    offload_activations: Literal["none", "cpu", "disk"]
    disk: DiskSpec
    pin_memory: bool
    dtype: torch.dtype | None  # None: the model's own
    reduce_dtype: torch.dtype
    accumulation: int
    micro_batch_size: int | None
    clipping: float  # 0: off
    loss_scaling: LossScaling  # for float16 only
    optimizer: OptimizerSpec
    scheduler: SchedulerSpec | None
    weight_decay_schedule: DecaySpec | None
    lr_multipliers: tuple[tuple[str, float], ...]  # by a pattern of names; the first that fits counts
    decay_norms_and_biases: bool
    activation_checkpointing: Literal["none", "selective", "full"]
    layer_drop: LayerDropSpec | None
    leaf_classes: tuple[str, ...]
    leaf_names: tuple[str, ...]
    leaf_name_suffixes: tuple[str, ...]
    keep_checkpoints: int | None
    async_checkpoints: bool
    memory_limit: int | float | None  # bytes, or a share of the device
    steps_per_print: int | None
    watch: WatchSpec = field(compare=False)
    hints: tuple[str, ...]  # dotted keys that were set and have no effect

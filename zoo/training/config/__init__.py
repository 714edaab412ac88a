"""Turns DeepSpeed's JSON config and the keywords of `init_training` into `Settings`."""

from zoo.training.config.resolve import OVERRIDES, read_settings
from zoo.training.config.settings import (
    DecaySpec,
    DiskSpec,
    LayerDropSpec,
    LossScaling,
    OptimizerSpec,
    SchedulerSpec,
    Settings,
)
from zoo.training.config.watching import WatchSpec

__all__ = [
    "OVERRIDES",
    "DecaySpec",
    "DiskSpec",
    "LayerDropSpec",
    "LossScaling",
    "OptimizerSpec",
    "SchedulerSpec",
    "Settings",
    "WatchSpec",
    "read_settings",
]

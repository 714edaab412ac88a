"""How ranks share a model: DDP for stage 0, and FSDP2 for stages 1 to 3."""

from zoo.training.zero.replicas import Replicas
from zoo.training.zero.shards import Shards, shard
from zoo.training.zero.units import find_units

__all__ = ["Replicas", "Shards", "find_units", "shard"]

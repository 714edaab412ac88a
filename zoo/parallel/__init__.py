"""Ranks, and how they talk."""

from zoo.parallel.launch import Ranks, launch
from zoo.parallel.startup import timeout
from zoo.parallel.world import World, join_world

__all__ = ["Ranks", "World", "join_world", "launch", "timeout"]

"""`zoo.profile`: where a model's time, FLOPs and memory go."""

from zoo.profiling.api import Profile, profile

__all__ = ["Profile", "profile"]

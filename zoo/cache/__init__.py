"""The KV cache."""

from zoo.cache.memory import Memory
from zoo.cache.storage import KVCache, require_cache_memory

__all__ = ["KVCache", "Memory", "require_cache_memory"]

"""The KV cache."""

from zoo.cache.storage import KVCache, require_cache_memory

__all__ = ["KVCache", "require_cache_memory"]

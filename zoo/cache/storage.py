"""One growing buffer of keys and values. The caller's DynamicCache holds views of it."""

import math
import operator
import weakref
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from zoo.compat import dynamic_cache
from zoo.errors import InputError
from zoo.observe.memory import fits, require_memory
from zoo.ops import CacheLayout, CacheView
from zoo.ops.cpu.memory import HUGE_PAGE, on_huge_pages

MIN_HEADROOM = 128

_behind: "weakref.WeakKeyDictionary[DynamicCache, KVCache]" = weakref.WeakKeyDictionary()


def cache_bytes(layout: CacheLayout, batch: int, length: int) -> int:
    return math.prod(layout.shape(batch, length)) * layout.dtype.itemsize


def require_cache_memory(layout: CacheLayout, batch: int, length: int) -> None:
    what = f"The KV cache for {batch:,} sequences of {length:,} tokens"
    require_memory(cache_bytes(layout, batch, length), layout.device, what, "Use a smaller batch or fewer tokens.")


class KVCache:
    def __init__(self, layout: CacheLayout, batch: int, length: int, kept: bool = True, grows: bool = True) -> None:
        """An empty cache with room for `length` tokens. Unless it is `kept`, all layers take turns in one slot."""
        self.layout, self.batch, self.length = layout, batch, 0
        self._published: tuple[Tensor, ...] = ()
        if kept:
            self.storage = self._allocate(layout, length, spare=grows)
        else:
            one_layer = self._allocate(replace(layout, layers=1), length, spare=False)
            self.storage = one_layer.expand(layout.shape(batch, length))

    @classmethod
    def behind(cls, cache: DynamicCache, layout: CacheLayout, batch: int, new_tokens: int) -> "KVCache":
        """The buffer that holds `cache`'s contents, with room for `new_tokens` more."""
        tensors, known, length = dynamic_cache.cached_tensors(cache), _behind.get(cache), cache.get_seq_length()
        # Once transformers has cropped, reordered or extended the cache, it holds other tensors. Those are
        # copied, never written over, as someone may still be looking at them.
        if known and (known.layout, known.batch) == (layout, batch) and known._is_showing(tensors, length):
            known.reserve(new_tokens)
            return known
        shape = (batch, layout.kv_heads, length, layout.head_dim)
        is_alike = all((*tensor.shape[:2], length, *tensor.shape[3:]) == shape for tensor in tensors)
        if tensors and not (
            is_alike and len(tensors) == 2 * layout.layers and dynamic_cache.holds_enough(cache, length)
        ):
            raise InputError(
                f"The cache holds {len(tensors) // 2} layers of shape {tuple(tensors[0].shape)}, but this call needs "
                f"{layout.layers} of {shape}. Pass a cache that this model made for this batch, or an empty one."
            )
        fresh = cls(layout, batch, length + new_tokens, grows=new_tokens > 0)
        fresh.length = length
        if tensors:
            # A layer with a window holds only its last keys.
            parts = [
                view.tensor_split([length - x.shape[2]], 2) for view, x in zip(fresh._views(), tensors, strict=True)
            ]
            torch._foreach_zero_([dropped for dropped, _ in parts])
            torch._foreach_copy_([held for _, held in parts], tensors)
        return fresh

    @property
    def is_full(self) -> bool:
        return self.length == self.storage.shape[-2]

    def reserve(self, new_tokens: int) -> None:
        if self.length + new_tokens > self.storage.shape[-2]:
            larger = self._allocate(self.layout, self.length + new_tokens, spare=True)
            larger[..., : self.length, :] = self.storage[:, :, : self.batch, :, : self.length]
            self.storage, self._published = larger, ()

    def keep_sequences(self, order: list[int]) -> None:
        """Goes on with these sequences alone. Each must stay where it is, or come from beyond those that are kept.

        It writes over the others, so it is only for a cache that nobody else will look at.
        """
        held = self.storage[..., : self.length, :]
        for target, source in enumerate(order):
            if target != source:
                held[:, :, target] = held[:, :, source]
        self.batch = len(order)

    def key_positions(self, mask: Tensor | None) -> Tensor | None:
        """As a CacheView takes them. Keys past the end of the boolean `mask` count as real."""
        if mask is None:
            return None
        sequences, _, capacity = self.storage.shape[2:5]
        real = F.pad(mask, (0, capacity - mask.shape[1], 0, sequences - len(mask)), value=True)
        return (real.cumsum(1, dtype=torch.int32) * real - 1).contiguous()

    def attach(self, view: CacheView, mask: Tensor | None) -> None:
        """Points `view` at the end of this cache."""
        view.point_at(self.storage, self.length, self.key_positions(mask))

    def publish(self, cache: DynamicCache) -> None:
        dynamic_cache.set_cached_tensors(cache, self._views())
        self._published = tuple(dynamic_cache.cached_tensors(cache))
        _behind[cache] = self

    def _views(self) -> tuple[Tensor, ...]:
        return self.storage.flatten(0, 1)[..., : self.length, :].unbind()

    def _is_showing(self, tensors: list[Tensor], length: int) -> bool:
        same = len(tensors) == len(self._published) > 0 and all(map(operator.is_, tensors, self._published))
        return same and length == self.length

    def _allocate(self, layout: CacheLayout, length: int, spare: bool) -> Tensor:
        capacity = length + max(MIN_HEADROOM, length // 4)
        if not (spare and fits(cache_bytes(layout, self.batch, capacity), layout.device)):
            capacity = length
            require_cache_memory(layout, self.batch, length)
        with torch.inference_mode(False):  # a later call may write to it from outside inference mode
            storage = torch.empty(layout.shape(self.batch, capacity), dtype=layout.dtype, device=layout.device)
        on_huge_pages(storage, least_bytes=2 * HUGE_PAGE)  # each step reads all of it
        storage[..., length:, :] = 0  # saving a cache writes all of this, which must not hold someone's old data
        return storage

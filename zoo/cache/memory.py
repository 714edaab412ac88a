"""The keys and values that a decoder's cross-attention reads."""

from dataclasses import dataclass

from torch import Tensor

from zoo.cache.storage import KVCache
from zoo.ops import CacheView


@dataclass(frozen=True)
class Memory:
    cache: KVCache  # of the encoder's output
    mask: Tensor | None  # boolean [batch, keys]; None without padding

    def attach(self, view: CacheView) -> None:
        self.cache.attach(view, self.mask)

    def keep_sequences(self, order: list[int]) -> "Memory":
        """As the cache's. The result takes the place of this."""
        self.cache.keep_sequences(order)
        return Memory(self.cache, None if self.mask is None else self.mask[order])

    def view(self, tokens: int) -> CacheView:
        """For a call with that many queries a sequence."""
        view = CacheView(self.cache.layout, self.cache.batch, tokens, is_fixed=True)
        self.attach(view)
        return view

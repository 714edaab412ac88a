"""How transformers' `DynamicCache` holds keys and values."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


def is_plain_cache(cache: Any, windows: Sequence[int]) -> bool:
    """Its layers may drop keys, but only those that lie outside the `windows` of the model's."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(
        type(layer) is DynamicLayer or (type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == window)
        for layer, window in zip(cache.layers, chain(windows, repeat(0)), strict=False)
    )


def cached_tensors(cache: DynamicCache) -> list[Tensor]:
    """Keys and values by turns, for the layers that hold any."""
    held = (layer for layer in cache.layers if layer.keys is not None and layer.keys.numel())
    return [tensor for layer in held for tensor in (layer.keys, layer.values)]


def set_cached_tensors(cache: DynamicCache, tensors: tuple[Tensor, ...]) -> None:
    while 2 * len(cache.layers) < len(tensors):
        cache.layers.append(DynamicLayer())
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=False):
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        if layer.is_sliding:
            layer.cumulative_length = keys.shape[-2]
            if not layer.record_past:
                keys, values = (tensor[..., 1 - layer.sliding_window :, :] for tensor in (keys, values))
        layer.keys, layer.values = keys, values


def holds_enough(cache: DynamicCache, length: int) -> bool:
    """Whether each layer has all of the `length` keys before that a new token may see."""
    for layer in cache.layers[: len(cached_tensors(cache)) // 2]:  # T5's has as many as its encoder
        least = min(length, layer.sliding_window - 1) if layer.is_sliding else length
        if layer.get_seq_length() != length or not least <= layer.keys.shape[-2] <= length:
            return False
    return True

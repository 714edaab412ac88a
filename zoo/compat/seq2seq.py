"""The caches and the `generate` arguments of encoder-decoders."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from transformers import DynamicCache, EncoderDecoderCache

from zoo import compat
from zoo.compat import dynamic_cache

LOOP_ARGUMENTS = {"encoder_outputs", "decoder_attention_mask"}  # beyond those of a decoder alone


def new_cache(config: Any) -> EncoderDecoderCache:
    return EncoderDecoderCache(DynamicCache(config=config), DynamicCache(config=config))


def is_plain_cache(cache: Any, windows: Sequence[int]) -> bool:
    """It holds the encoder's keys for all layers or for none, and says so."""
    if type(cache) is not EncoderDecoderCache:
        return False
    own, cross = cache.self_attention_cache, cache.cross_attention_cache
    if own is cross or not (dynamic_cache.is_plain_cache(own, windows) and dynamic_cache.is_plain_cache(cross, ())):
        return False
    is_filled = bool(dynamic_cache.cached_tensors(cross))
    return all(bool(cache.is_updated.get(layer)) == is_filled for layer in range(len(windows)))


def mark_filled(cache: EncoderDecoderCache, layers: int) -> None:
    cache.is_updated.update(dict.fromkeys(range(layers), True))


def decoder_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a `generate` loop, as a model without an encoder would have them."""
    others = {name: value for name, value in arguments.items() if name not in LOOP_ARGUMENTS}
    cache = getattr(arguments.get(compat.CACHE), "self_attention_cache", None)
    return others | {
        "attention_mask": arguments.get("decoder_attention_mask"),
        "inputs_embeds": None,
        compat.CACHE: cache,
    }


def untie_head(model: Any, is_stored_apart: Callable[[str, str], bool]) -> None:
    """T5's config ties the head whatever its file says. For Flan-T5, `from_pretrained` then undoes that."""
    head, ties = "lm_head.weight", getattr(model, "all_tied_weights_keys", {})
    if hasattr(model.config, "scale_decoder_outputs") and head in ties and is_stored_apart(head, ties[head]):
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        del ties[head]

"""The caches and the `generate` arguments of encoder-decoders."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from zoo import compat

LOOP_ARGUMENTS = {"encoder_outputs", "decoder_attention_mask"}  # beyond those of a decoder alone


def new_cache(config: Any) -> EncoderDecoderCache:
    return EncoderDecoderCache(DynamicCache(config=config), DynamicCache(config=config))


def is_plain_cache(cache: Any, windows: Sequence[int]) -> bool:
    """It holds the encoder's keys for all layers or for none, and says so."""
    if type(cache) is not EncoderDecoderCache:
        return False
    own, cross = cache.self_attention_cache, cache.cross_attention_cache
    if own is cross or not (compat.is_plain_cache(own, windows) and compat.is_plain_cache(cross, ())):
        return False
    is_filled = bool(compat.cached_tensors(cross))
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


class ForwardSteps(compat.ForwardSteps):
    def step(self, sequences: Tensor) -> Tensor:
        update = self._model._update_model_kwargs_for_generation
        self._arguments = update(self._outputs, self._arguments, is_encoder_decoder=True)
        inputs = self._model.prepare_inputs_for_generation(sequences, next_sequence_length=1, **self._arguments)
        self._outputs = self._model(**inputs, return_dict=True)
        return self._outputs.logits[:, -1]

"""The method that takes the place of the `forward` of an encoder-decoder's decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.cache import KVCache, Memory
from zoo.compat import dynamic_cache, seq2seq
from zoo.errors import InputError
from zoo.inference.forward import output_of, run_request
from zoo.inference.request import Request, given_arguments, parameter_names, read_mask, read_request
from zoo.inject.injection import Binding, Fallback, injection_of


@dataclass(frozen=True)
class Source:
    """What a call says about the encoder."""

    states: Tensor
    mask: Tensor | None  # boolean; None without padding
    cache: Any  # an EncoderDecoderCache, or None


def decoder_forward(original: Callable[..., Any], backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (injection := injection_of(backbone)) is None:
        return original(backbone, *args, **kwargs)
    try:
        binding = injection.for_call(backbone)
        request, source = _read(binding, original, given_arguments(parameter_names(original), args, kwargs))
    except Fallback as reason:
        injection.count(str(reason))
    else:
        return _serve(binding, request, source)
    return original(backbone, *args, **kwargs)


def memory_behind(binding: Binding, cache: Any, batch: int, mask: Tensor | None) -> Memory:
    """Of a cache that holds the encoder's keys."""
    return Memory(KVCache.behind(cache.cross_attention_cache, binding.stack.layout, batch, 0), mask)


def _read(binding: Binding, forward: Callable[..., Any], given: dict[str, Any]) -> tuple[Request, Source]:
    config, table = binding.policy.config, binding.stack.embedding.tokens
    states, mask = given.pop("encoder_hidden_states", None), given.pop("encoder_attention_mask", None)
    cache = next((given.pop(name) for name in compat.CACHE_NAMES if name in given), None)
    if type(states) is not Tensor or not config.is_encoder_decoder:
        raise Fallback("the decoder runs without an encoder's output")
    if (states.ndim, states.dtype, states.device) != (3, table.dtype, table.device):
        raise Fallback("the encoder's output differs from the decoder in type or device, or is not 3-D")
    if not states.numel() or states.shape[2] != table.shape[1]:
        raise InputError(
            f"The encoder's output has shape {tuple(states.shape)}. Pass [batch, tokens, {table.shape[1]}]."
        )
    if cache is None and given.get("use_cache", config.use_cache):
        cache = seq2seq.new_cache(config)
    if cache is not None and not seq2seq.is_plain_cache(cache, binding.stack.windows):
        raise Fallback("the cache is not an EncoderDecoderCache of two plain DynamicCaches")
    stored = [] if cache is None else dynamic_cache.cached_tensors(cache.cross_attention_cache)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (states, *stored)):
        raise Fallback("gradients are needed")
    own = None if cache is None else cache.self_attention_cache
    request = read_request(binding, forward, (), given | {compat.CACHE: own})
    if len(request.shape) != 2 or len(states) != request.batch:
        raise Fallback("the encoder's output and the decoder's input differ in batch size")
    if stored and stored[0].shape[2] != states.shape[1]:
        raise Fallback("the cache holds the keys of an encoder's output of another length")
    return request, Source(states, read_mask(mask, states.shape[:2], 0, table.device), cache)


def _serve(binding: Binding, request: Request, source: Source) -> Any:
    stack, kept = binding.stack, source.cache
    if kept is not None and kept.cross_attention_cache.get_seq_length():
        memory = memory_behind(binding, kept, request.batch, source.mask)
    else:
        memory = binding.call(stack.remember, source.states, source.mask)
    fields = run_request(binding, request, memory)
    if kept is not None:
        memory.cache.publish(kept.cross_attention_cache)
        seq2seq.mark_filled(kept, stack.layout.layers)
    return output_of(binding, request, kept, fields)

"""The method that takes the place of the `forward` of an encoder-decoder's decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat, ops
from zoo.cache import KVCache, Memory
from zoo.compat import seq2seq
from zoo.containers.parts import MLP
from zoo.errors import InputError
from zoo.inference.request import Request, given_arguments, parameter_names, read_mask, read_request
from zoo.inference.step import borrow_step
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
    stored = [] if cache is None else compat.cached_tensors(cache.cross_attention_cache)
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
    if kept is None:
        cache = KVCache(stack.layout, request.batch, request.tokens, kept=False)
    else:
        cache = KVCache.behind(kept.self_attention_cache, stack.layout, request.batch, request.tokens)

    is_step = request.tokens == 1 and not request.inputs.is_floating_point() and not request.hidden_states
    run = _run_step if is_step else _run_eagerly
    states = [x.view(*request.shape, -1) for x in binding.attempt(lambda: run(binding, request, cache, memory))]

    if kept is not None:  # only now, so that an interrupted call leaves the caller's cache as it was
        cache.length += request.tokens
        cache.publish(kept.self_attention_cache)
        memory.cache.publish(kept.cross_attention_cache)
        seq2seq.mark_filled(kept, stack.layout.layers)
    output = binding.policy.output_class(
        last_hidden_state=states[-1],
        hidden_states=tuple(states) if request.hidden_states else None,
        **{compat.CACHE: kept},
    )
    return output if request.return_dict else output.to_tuple()


def _run_step(binding: Binding, request: Request, cache: KVCache, memory: Memory) -> list[Tensor]:
    with borrow_step(binding, request.batch, memory=memory) as step:
        step.start(request.batch, request.positions, request.length, request.inputs)
        cache.attach(step.buffers.cache, request.mask)
        return [step.run()[: request.batch].clone()]


def _run_eagerly(binding: Binding, request: Request, cache: KVCache, memory: Memory) -> list[Tensor]:
    stack, trace = binding.stack, list[Tensor]()
    view = ops.CacheView(stack.layout, request.batch, request.tokens)
    cache.attach(view, request.mask)
    with ops.using(binding.backend):
        context = stack.context(view, request.positions, None, memory.view(request.tokens))
        x = stack.forward(request.inputs, request.positions, context, trace if request.hidden_states else None)
        last = stack.hidden_state(x)
    # After an MLP that ends in float32, so does the original's residual.
    dtypes = [
        stack.layout.dtype,
        *(block.mlp.down.weight.dtype for block in stack.blocks if isinstance(block.mlp, MLP)),
    ]
    return [*(state.to(dtype) for state, dtype in zip(trace, dtypes, strict=False)), last]

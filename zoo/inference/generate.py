"""The methods that take the place of `generate`, and of its sampling and assisted loops.

transformers still prepares every call. Beam search keeps its loop, over the fused `forward`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from zoo import compat, ops
from zoo.cache import KVCache, require_cache_memory
from zoo.compat import dynamic_cache, loop, seq2seq
from zoo.errors import InputError
from zoo.inference.binding import bind_with_head
from zoo.inference.decode import Picker, ReplayLoop, Transcript, decode_by_forward
from zoo.inference.forward import inside_generate
from zoo.inference.prompt import needing_last_token
from zoo.inference.request import check_positions, input_shape, read_mask
from zoo.inference.rules import Rules, read_rules
from zoo.inference.seq2seq import memory_behind
from zoo.inference.speculation import Cursor, SpeculativeLoop, read_drafting
from zoo.inference.step import Continuation, borrow_step
from zoo.inject.injection import Binding
from zoo.observe import cap


@cap.explained
def checked_generate(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Refuses bad prompts before transformers trips over them."""
    ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    if (ids is not None or embeds is not None) and "custom_generate" not in kwargs:
        shape = input_shape(ids if embeds is None else None, embeds)
        continues = any(kwargs.get(name) is not None for name in compat.CACHE_NAMES)
        if isinstance(mask, Tensor) and (mask.shape[:-1] != shape[:-1] or (mask.shape != shape and not continues)):
            raise InputError(f"attention_mask has shape {tuple(mask.shape)}, but the prompt needs {tuple(shape)}.")
    with compat.set_to(inside_generate, True):
        return original(model, *args, **kwargs)


def fused_sample(
    original: Callable[..., Any],
    model: Any,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    config = generation_config
    if synced_gpus or (found := _bind(model, config, input_ids, arguments)) is None:
        return original(
            model, input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **arguments
        )

    binding, head = found
    rules = read_rules(logits_processor, stopping_criteria, config, input_ids.shape[1])
    transcript, steps = Transcript(input_ids, config, streamer), loop.ForwardSteps(model, config, arguments)
    _check_reach(binding, rules, input_ids, _of_decoder(arguments))

    shows_cache = loop.shows_cache(config, arguments[compat.CACHE])
    logits = _prefill(binding, steps, input_ids, arguments)
    if rules.fit_in_a_step and not transcript.keeps_scores:
        batch = len(logits)
        with _continuation(binding, batch, arguments) as start, borrow_step(binding, batch, head, start.memory) as step:
            picker = Picker(binding, step.sampling(batch), rules, transcript)
            ReplayLoop(picker, step, head, start, shows_cache).run(logits)
    else:
        state = ops.SampleState(logits.new_zeros(len(logits), dtype=torch.int64), binding.stack.vocab_of(head))
        decode_by_forward(Picker(binding, state, rules, transcript), logits, steps)
    return _finish(binding, transcript, config, streamer, arguments)


def fused_assisted(
    original: Callable[..., Any],
    model: Any,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    inputs_tensor: Tensor | None = None,
    assistant_model: Any = None,
    assistant_tokenizer: Any = None,
    tokenizer: Any = None,
    **arguments: Any,
) -> Any:
    def by_transformers() -> Any:
        given = input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, inputs_tensor
        return original(model, *given, assistant_model, assistant_tokenizer, tokenizer, **arguments)

    config = generation_config
    rules = read_rules(logits_processor, stopping_criteria, config, input_ids.shape[1])
    is_served = len(input_ids) == 1 and not synced_gpus and assistant_tokenizer is None and not rules.run_user_code
    is_served = is_served and config.prefill_chunk_size is None  # which transformers' loop ignores
    if not is_served or (found := _bind(model, config, input_ids, arguments)) is None:
        return by_transformers()
    binding, head = found
    make_drafter = read_drafting(model, binding, config, assistant_model, input_ids, inputs_tensor, arguments)
    if make_drafter is None:
        return by_transformers()

    transcript = Transcript(input_ids, config, None)
    _check_reach(binding, rules, input_ids, _of_decoder(arguments))
    logits = _prefill(binding, loop.ForwardSteps(model, config, arguments), input_ids, arguments)
    with _continuation(binding, 1, arguments) as start, ExitStack() as loans:
        cursor = Cursor(binding, head, start, loans)
        picker = Picker(binding, cursor.sampling, rules, transcript)
        SpeculativeLoop(picker, cursor, make_drafter(rules, loans), streamer).run(logits)
    return _finish(binding, transcript, config, streamer, arguments)


def _prefill(binding: Binding, steps: loop.ForwardSteps, input_ids: Tensor, arguments: dict[str, Any]) -> Tensor:
    keeps = arguments.get("logits_to_keep")
    with needing_last_token(binding if type(keeps) is int and keeps == 1 else None):
        return steps.prefill(input_ids)


def _finish(
    binding: Binding, transcript: Transcript, config: GenerationConfig, streamer: Any, arguments: dict[str, Any]
) -> Any:
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return transcript.sequences()
    return (GenerateEncoderDecoderOutput if binding.stack.cross_attentions else GenerateDecoderOnlyOutput)(
        sequences=transcript.sequences(),
        scores=transcript.scores,
        logits=transcript.logits,
        **{compat.CACHE: arguments[compat.CACHE]},
    )


@contextmanager
def _continuation(binding: Binding, batch: int, arguments: dict[str, Any]) -> Iterator[Continuation]:
    """After the prompt. In the end the caller's cache shows all that the steps have added."""
    layout, memory = binding.stack.layout, None
    if binding.stack.cross_attentions:
        shape = torch.Size([batch, arguments[compat.CACHE].cross_attention_cache.get_seq_length()])
        padding = read_mask(arguments.get("attention_mask"), shape, 0, layout.device)
        memory, arguments = memory_behind(binding, arguments[compat.CACHE], batch, padding), _of_decoder(arguments)
    cache = KVCache.behind(arguments[compat.CACHE], layout, batch, 1)
    mask = read_mask(arguments.get("attention_mask"), torch.Size([batch, cache.length]), 0, layout.device)
    if (position_ids := arguments.get("position_ids")) is None:
        position_ids = binding.policy.default_positions(torch.arange(cache.length, device=layout.device), mask)
    try:
        yield Continuation(cache, mask, memory, position_ids[..., -1].long() + 1)
    finally:
        cache.publish(arguments[compat.CACHE])


def _of_decoder(arguments: dict[str, Any]) -> dict[str, Any]:
    return seq2seq.decoder_arguments(arguments) if "encoder_outputs" in arguments else arguments


def _loop_serves(config: GenerationConfig, arguments: dict[str, Any]) -> bool:
    """If not, transformers' loop runs, and each `forward` in it decides for itself whether it is fused."""
    others = (value for name, value in _of_decoder(arguments).items() if name not in loop.LOOP_ARGUMENTS)
    masks = (arguments.get(name) for name in ("attention_mask", "decoder_attention_mask"))
    position_ids = arguments.get("position_ids")
    return (
        bool(arguments.get("use_cache"))
        and not (config.output_attentions or config.output_hidden_states)
        and all(value is None or value is False for value in others)
        and all(mask is None or (mask.ndim == 2 and bool(((mask == 0) | (mask == 1)).all())) for mask in masks)
        and (position_ids is None or not position_ids.is_floating_point())
    )


def _model_allows(binding: Binding, config: GenerationConfig, input_ids: Tensor, arguments: dict[str, Any]) -> bool:
    if binding.stack.cross_attentions:
        is_alike = "encoder_outputs" in arguments and len(arguments["encoder_outputs"][0]) == len(input_ids)
        return is_alike and seq2seq.is_plain_cache(arguments.get(compat.CACHE), binding.stack.windows)
    restart = binding.policy.restart_length()
    starts_over = restart is not None and input_ids.shape[1] <= restart < (config.max_length or math.inf)
    return not starts_over and dynamic_cache.is_plain_cache(arguments.get(compat.CACHE), binding.stack.windows)


def _bind(
    model: Any, config: GenerationConfig, input_ids: Tensor, arguments: dict[str, Any]
) -> tuple[Binding, ops.Linear] | None:
    found = bind_with_head(model) if _loop_serves(config, arguments) else None
    return found if found and _model_allows(found[0], config, input_ids, arguments) else None


def _check_reach(binding: Binding, rules: Rules, input_ids: Tensor, arguments: dict[str, Any]) -> None:
    """Fails now, not after minutes, a generation that cannot stop before it runs out of positions or memory."""
    steps = rules.certain_length - input_ids.shape[1] - 1  # the last token is never fed back
    if not 0 < steps < math.inf:
        return
    embeds, position_ids = arguments.get("inputs_embeds"), arguments.get("position_ids")
    if position_ids is not None:
        check_positions(binding.stack.embedding, 0, int(position_ids[..., -1].max()) + int(steps))
    length = (input_ids if embeds is None else embeds).shape[1] + int(steps)
    require_cache_memory(binding.stack.layout, len(input_ids), length)

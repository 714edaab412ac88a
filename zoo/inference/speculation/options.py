"""Reads from a call of `generate` who is to draft."""

import functools
import numbers
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from zoo.compat import assisted
from zoo.containers import Stack
from zoo.errors import InputError
from zoo.inference.binding import bind_with_head
from zoo.inference.request import INDEX_DTYPES
from zoo.inference.rules import Rules
from zoo.inference.speculation.assistant import Assistant, Helper
from zoo.inference.speculation.drafts import Drafter, Prices
from zoo.inference.speculation.lookup import Lookup
from zoo.inject.injection import Binding
from zoo.inject.origin import has_method_from
from zoo.inject.watch import is_patched

DEFAULT_NGRAM_SIZE = 2  # as in transformers


def read_drafting(
    model: Any,
    binding: Binding,
    config: GenerationConfig,
    assistant: Any,
    input_ids: Tensor,
    inputs: Tensor | None,
    arguments: dict[str, Any],
) -> Callable[[Rules, ExitStack], Drafter] | None:
    """What makes the drafter, or None if only transformers' loop knows it. `inputs` are an encoder's, if any."""
    has_own_code = any(is_patched(model, name) or not has_method_from(model, name) for name in assisted.METHODS)
    if has_own_code or not assisted.is_usual(config):
        return None
    stack, mask, source, source_mask = binding.stack, arguments.get("attention_mask"), None, None
    if stack.cross_attentions:
        mask, source_mask = arguments.get("decoder_attention_mask"), mask
        # Where the caller ran the encoder, transformers makes up ids of -100.
        source = inputs if inputs is not None and inputs.dtype in INDEX_DTYPES and inputs.min() >= 0 else None

    if config.prompt_lookup_num_tokens is not None:
        prices = Prices(stack, _count("prompt_lookup_num_tokens", config.prompt_lookup_num_tokens))
        size = _count("max_matching_ngram_size", config.max_matching_ngram_size or DEFAULT_NGRAM_SIZE)
        tokens = _real_tokens(source, source_mask, stack) + _real_tokens(input_ids, mask, stack)
        return lambda rules, loans: Lookup(tokens, size, prices)

    prices = Prices(stack, _count("num_assistant_tokens", assisted.assistant_tokens(assistant, config), least=0))
    found = bind_with_head(assistant)
    can_draft = found is not None and _can_assist(found[0].stack, stack, source)
    if stack.team is not None:
        can_draft = not stack.team.largest(not can_draft)[0]
    if found is None or not can_draft:
        return None
    confidence = assistant.generation_config.assistant_confidence_threshold or 0
    helper = Helper(assistant, *found, confidence, source, source_mask)
    return functools.partial(Assistant, helper, _real_tokens(input_ids, mask, stack), binding, prices)


def _can_assist(assistant: Stack, target: Stack, source: Tensor | None) -> bool:
    is_alike = bool(assistant.cross_attentions) == bool(target.cross_attentions) == (source is not None)
    return is_alike and assistant.embedding.vocab == target.embedding.vocab and assistant.team in (None, target.team)


def _real_tokens(ids: Tensor | None, mask: Tensor | None, stack: Stack) -> list[int]:
    """Without padding. Ids that a passed cache stands for were never checked, and a draft must not hold a bad one."""
    if ids is None:
        return []
    tokens, vocab = ids[0].tolist(), stack.embedding.vocab
    flags = [1] * len(tokens) + ([] if mask is None else mask[0].tolist())  # a mask also covers a passed cache
    pairs = zip(tokens, flags[len(flags) - len(tokens) :], strict=True)
    return [token for token, is_real in pairs if is_real and 0 <= token < vocab]


def _count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Real) or not (float(value) >= least and float(value).is_integer()):
        raise InputError(f"{name} is {value!r}. Pass a whole number of tokens, at least {least}.")
    return int(float(value))

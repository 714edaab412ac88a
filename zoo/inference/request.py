"""Reads the arguments of a backbone's `forward`. Each one is served, refused with an error, or sent to the original."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from zoo import compat, ops
from zoo.cache import require_cache_memory
from zoo.compat import dynamic_cache
from zoo.containers.parts import Embedding
from zoo.errors import ArgumentError, InputError, OutOfRangeError
from zoo.inject.injection import Binding, Fallback
from zoo.policies import DecoderPolicy

INDEX_DTYPES = (torch.int64, torch.int32)


@dataclass(frozen=True)
class Request:
    shape: torch.Size  # of the ids as given; GPT-2 takes several batch dimensions
    batch: int
    tokens: int
    inputs: Tensor  # ids [rows], or float32 embeddings [rows, width]
    positions: Tensor  # [rows], with the position table's offset added
    length: int  # the highest position, plus one
    mask: Tensor | None  # boolean [batch, past + tokens]; None without padding
    cache: DynamicCache | None
    returns_cache: bool
    hidden_states: bool
    return_dict: bool
    router_logits: bool = False


@functools.cache
def parameter_names(method: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))


def read_request(
    binding: Binding, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Request:
    given = given_arguments(parameter_names(forward), args, kwargs)
    config, embedding, layout = binding.policy.config, binding.stack.embedding, binding.stack.layout

    use_cache = given.pop("use_cache", getattr(config, "use_cache", False))
    hidden_states, return_dict = read_outputs(given, config)
    router_logits = wants_router_logits(given, binding.policy)
    ids, embeds, mask, position_ids = (
        given.pop(name, None) for name in ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
    )
    token_types = given.pop("token_type_ids", None) if binding.policy.embeds_token_types else None
    cache = next((given.pop(name) for name in compat.CACHE_NAMES if name in given), None)
    if given:
        raise Fallback(f"the argument {min(given)} was passed")
    if cache is not None and not dynamic_cache.is_plain_cache(cache, binding.stack.windows):
        raise Fallback(f"the cache is not a plain DynamicCache ({type(cache).__name__})")
    if torch.is_grad_enabled():
        differentiable = (embeds, mask, *(() if cache is None else dynamic_cache.cached_tensors(cache)))
        if any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in differentiable):
            raise Fallback("gradients are needed")

    shape = input_shape(ids, embeds)
    batch, tokens, past = shape[:-1].numel(), shape[-1], 0 if cache is None else cache.get_seq_length()
    if tokens > 1 and binding.policy.attends_ahead():
        raise Fallback("a prompt may attend in both directions")
    if cache is None and use_cache:
        require_cache_memory(layout, batch, tokens)
        cache = DynamicCache(config=config)
        if not dynamic_cache.is_plain_cache(cache, binding.stack.windows):
            raise Fallback("the config asks for a cache that drops keys")
    padding = read_mask(mask, shape, past, layout.device)
    if position_ids is None:
        position_ids = binding.policy.default_positions(
            torch.arange(past, past + tokens, device=layout.device), padding
        )
    else:
        position_ids = read_positions(position_ids, batch, tokens)
        if cache is None and mask is None and (position_ids.diff() != 1).any():
            raise Fallback("position_ids mark packed sequences")
    lowest, highest = map(int, position_ids.aminmax())
    check_positions(embedding, lowest, highest)
    positions = position_ids.to(layout.device, torch.int64).expand(batch, tokens) + embedding.position_offset
    return Request(
        shape=shape,
        batch=batch,
        tokens=tokens,
        inputs=_read_inputs(embedding, ids, embeds, token_types),
        positions=positions.flatten().contiguous(),
        length=highest + 1,
        mask=padding,
        cache=cache,
        returns_cache=bool(use_cache) or binding.policy.always_returns_cache,
        hidden_states=hidden_states,
        return_dict=return_dict,
        router_logits=router_logits,
    )


def read_outputs(given: dict[str, Any], config: Any) -> tuple[bool, bool]:
    """Takes from `given` whether to return all hidden states, and whether as a dict."""

    def option(name: str, default: bool) -> Any:
        return given.pop(name, getattr(config, name, default))

    if option("output_attentions", False):
        raise Fallback("attention weights were asked for")
    hidden_states = option("output_hidden_states", False)
    if hidden_states and (hidden_states is not True or getattr(config, "tie_last_hidden_states", None) is False):
        raise Fallback("a selection of hidden states was asked for")
    return bool(hidden_states), bool(option("return_dict", True))


def wants_router_logits(given: dict[str, Any], policy: DecoderPolicy) -> bool:
    """Takes that from `given`. A model without experts swallows the keyword."""
    wanted = given.pop("output_router_logits", getattr(policy.config, "output_router_logits", False))
    return bool(wanted and policy.weights.experts)


def input_shape(ids: Any, embeds: Any) -> torch.Size:
    if (ids is None) == (embeds is None):
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    name, tensor, rank = ("input_ids", ids, 2) if embeds is None else ("inputs_embeds", embeds, 3)
    _require_tensor(name, tensor)
    if not tensor.numel():
        raise InputError(f"{name} is empty, with shape {tuple(tensor.shape)}. Pass at least one sequence of one token.")
    if tensor.ndim < rank:
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, and lacks the batch dimension. Pass {name}[None].")
    return tensor.shape if embeds is None else tensor.shape[:-1]


def read_mask(mask: Any, shape: torch.Size, past: int, device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    if len(getattr(mask, "shape", ())) == 4 or isinstance(mask, dict):
        raise Fallback("the attention mask is a custom 4-D one")
    _require_tensor("attention_mask", mask)
    expected = (*shape[:-1], past + shape[-1])
    if mask.shape != expected:
        inputs = f"inputs of shape {tuple(shape)}" + (f" after {past} cached tokens" if past else "")
        raise InputError(f"attention_mask has shape {tuple(mask.shape)}, but {inputs} need {expected}.")
    real = mask == 1
    if real.all():
        return None
    if not (real | (mask == 0)).all():
        raise Fallback("the attention mask holds values other than 0 and 1")
    return real.to(device).reshape(-1, expected[-1])


def check_positions(embedding: Embedding, lowest: int, highest: int) -> None:
    if (limit := embedding.position_limit) == sys.maxsize:
        return
    if highest >= limit or lowest < -embedding.position_offset:
        raise OutOfRangeError(
            f"Position {highest if highest >= limit else lowest} is outside this model's {limit} learned positions. "
            f"Keep the prompt and the new tokens within {limit} together."
        )


def given_arguments(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, less those that change nothing."""
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or given.keys() & kwargs.keys():
        raise ArgumentError(f"forward() got too many arguments, or one twice. It takes {', '.join(names)}.")
    given.update((name, value) for name, value in kwargs.items() if name in names or name not in compat.IDLE_KEYWORDS)
    if given.get("is_causal") is True:
        del given["is_causal"]
    return {name: value for name, value in given.items() if value is not None}


def _read_inputs(embedding: Embedding, ids: Any, embeds: Any, token_types: Any) -> Tensor:
    table = embedding.tokens
    if embeds is None:
        inputs = read_ids("input_ids", ids, embedding)
    else:
        check_embeds(embeds, table)
        inputs = embeds.to(table.device, torch.float32).flatten(0, -2).contiguous()
    if token_types is None:
        return inputs
    types = read_ids("token_type_ids", token_types, embedding)
    if len(types) != len(inputs):
        raise Fallback("token_type_ids are broadcast over the inputs")
    with ops.using(ops.REFERENCE):
        return (embedding.look_up(inputs) if embeds is None else inputs) + embedding.look_up(types)


def check_embeds(embeds: Tensor, table: Tensor) -> None:
    if embeds.shape[-1] != table.shape[1] or not embeds.is_floating_point():
        found = f"{embeds.dtype} of width {embeds.shape[-1]}"
        raise InputError(f"inputs_embeds must be floats of width {table.shape[1]}, but it is {found}.")


def read_ids(name: str, ids: Any, embedding: Embedding) -> Tensor:
    _require_tensor(name, ids)
    if ids.dtype not in INDEX_DTYPES:
        raise ArgumentError(f"{name} must hold int64 or int32 token ids, not {ids.dtype}.")
    ids = ids.to(embedding.tokens.device, torch.int64, copy=True).flatten().contiguous()  # so it stays as checked
    lowest, highest = map(int, ids.aminmax())
    if lowest < 0 or highest >= embedding.vocab:
        raise OutOfRangeError(
            f"{name} holds the token id {lowest if lowest < 0 else highest}, outside this model's vocabulary of "
            f"{embedding.vocab}. Use the model's own tokenizer, or call resize_token_embeddings after adding tokens."
        )
    return ids


def read_positions(position_ids: Any, batch: int, tokens: int) -> Tensor:
    _require_tensor("position_ids", position_ids)
    if position_ids.dtype not in INDEX_DTYPES:
        raise Fallback("position_ids are not integers")
    if position_ids.shape[-1:] != (tokens,) or position_ids.numel() not in (tokens, batch * tokens):
        found = tuple(position_ids.shape)
        raise InputError(f"position_ids has shape {found}, but the inputs need ({batch}, {tokens}) or (1, {tokens}).")
    return position_ids.reshape(-1, tokens)


def _require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentError(
            f"{name} must be a tensor, not a {type(value).__name__}. Tokenize with return_tensors='pt'."
        )

"""The methods that take the place of a model's `forward`."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.cache import KVCache, Memory
from zoo.errors import unknown_keyword
from zoo.inference.prompt import run_prompt
from zoo.inference.request import Request, parameter_names, read_request
from zoo.inference.step import borrow_step
from zoo.inject.injection import Binding, Fallback, injection_of
from zoo.observe import cap

inside_generate = ContextVar("zoo_inside_generate", default=False)


@cap.explained
def checked_forward(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """transformers swallows a misspelt keyword, such as `attention_masks`, and computes something else."""
    if not torch.compiler.is_compiling() and not inside_generate.get():  # `generate` has checked the user's keywords
        names = parameter_names(original)
        for name in kwargs.keys() - compat.KNOWN_KEYWORDS - set(names):
            # A user's hook may be what the keyword is for.
            if kwargs[name] is not None and not any(map(compat.has_user_hooks, model.modules())):
                raise unknown_keyword("forward", name, (*names, *compat.KNOWN_KEYWORDS))
    return original(model, *args, **kwargs)


def fused_forward(original: Callable[..., Any], backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # torch.compile and torch.export trace the original code, and their result never comes back here.
    if torch.compiler.is_compiling() or (injection := injection_of(backbone)) is None:
        return original(backbone, *args, **kwargs)
    try:
        binding = injection.for_call(backbone)
        request = read_request(binding, original, args, kwargs)
    except Fallback as reason:
        injection.count(str(reason))
    else:
        return _serve(binding, request)
    return original(backbone, *args, **kwargs)


def unbinding_apply(original: Callable[..., Any], backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Lets go of the old weights as soon as `.to` has replaced them."""
    result = original(backbone, *args, **kwargs)
    if injection := injection_of(backbone):
        injection.drop_stale_memory()
    return result


def _serve(binding: Binding, request: Request) -> Any:
    return output_of(binding, request, request.cache if request.returns_cache else None, run_request(binding, request))


def run_request(binding: Binding, request: Request, memory: Memory | None = None) -> dict[str, Any]:
    """Extends the request's cache, and returns the other fields of the output."""
    layout = binding.stack.layout
    if request.cache is None:
        cache = KVCache(layout, request.batch, request.tokens, kept=False)
    else:
        cache = KVCache.behind(request.cache, layout, request.batch, request.tokens)

    def run() -> tuple[list[Tensor], list[Tensor]]:
        wants_more = request.hidden_states or request.router_logits
        if request.tokens == 1 and not request.inputs.is_floating_point() and not wants_more:
            return [_run_step(binding, request, cache, memory)], []
        return run_prompt(binding, request, cache, memory)

    states, scores = binding.attempt(run)
    states = [state.view(*request.shape[:-1], -1, state.shape[1]) for state in states]

    if request.cache is not None:  # only now, so that an interrupted call leaves the caller's cache as it was
        cache.length += request.tokens
        cache.publish(request.cache)
    return {
        "last_hidden_state": states[-1],
        "hidden_states": tuple(states) if request.hidden_states else None,
    } | ({"router_logits": tuple(scores)} if request.router_logits else {})


def output_of(binding: Binding, request: Request, cache: Any, fields: dict[str, Any]) -> Any:
    output = binding.policy.output_class(**fields, **{compat.CACHE: cache})
    return output if request.return_dict else output.to_tuple()


def _run_step(binding: Binding, request: Request, cache: KVCache, memory: Memory | None) -> Tensor:
    with borrow_step(binding, request.batch, memory=memory) as step:
        step.start(request.batch, request.positions, request.length, request.inputs)
        cache.attach(step.buffers.cache, request.mask)
        return step.run()[: request.batch].clone()

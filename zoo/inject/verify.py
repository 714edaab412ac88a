"""The probe: runs each fused stage on the input that the original stage had, and compares the outputs."""

import copy
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from zoo import ops
from zoo.cache import KVCache
from zoo.compat.experts import are_plain, eagerly
from zoo.containers import Stack
from zoo.containers.parts import Context, Mixture, collecting_scores
from zoo.errors import DiskError, UnsupportedError
from zoo.inject.noise import noise_of, rounding_activations
from zoo.inject.swap import original_class
from zoo.ops.quantized import exact_products
from zoo.ops.reference.experts import route
from zoo.policies import DecoderPolicy

BATCH, TOKENS, PADDING = 2, 10, 3
POSITION_RANGE = 512  # RoPE positions are spread over this, so that slow frequencies count too
SAMPLER_VOCAB = 300
FLOAT32_TOLERANCE = 2e-5
LEAST_LEAD = 1e-4  # of the largest score: by less than this, even float32 may choose another expert


@dataclass
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor


@contextmanager
def own_hook(module: nn.Module, hook: Callable[..., Any]) -> Iterator[None]:
    """A forward hook, taking (module, args, kwargs, output), that other threads' calls do not set off."""
    thread = threading.get_ident()
    with module.register_forward_hook(
        lambda *call: hook(*call) if threading.get_ident() == thread else None, with_kwargs=True
    ):
        yield


def probe(policy: DecoderPolicy, backbone: nn.Module, stack: Stack, backend: ops.Backend) -> None:
    """Raises UnsupportedError where the results differ by more than rounding explains."""
    with torch.no_grad(), torch.autocast(stack.layout.device.type, enabled=False), ops.using(backend):
        try:
            with exact_products():
                stage = _first_difference(policy, backbone, stack, noise_of(backbone, backend.name))
            stage = stage or _sampler_difference(backend, stack.layout.device)
        except (MemoryError, DiskError):
            raise
        except Exception as error:
            raise UnsupportedError(f"the probe could not run ({type(error).__name__}: {error})") from error
    if stage:
        raise UnsupportedError(f"the probe found that the fused {stage} gives other results than the original")


def _first_difference(policy: DecoderPolicy, backbone: nn.Module, stack: Stack, noise: float) -> str | None:
    ids, mask, positions, extra = _inputs(policy, backbone, stack)
    with _noting_choices(backbone) as choices:
        calls, last_hidden = _run_original(backbone, policy.blocks, input_ids=ids, attention_mask=mask.long(), **extra)
    if [call.module for call in calls] != list(attrgetter(policy.blocks)(backbone)):
        return "order of blocks"
    real = mask.flatten()
    if not last_hidden.flatten(0, 1)[real].isfinite().all():
        raise ArithmeticError("the original model's output is not finite")

    def rows(hidden: Tensor) -> Tensor:
        return hidden.flatten(0, 1).float().contiguous()

    def compared(hidden: Tensor) -> Tensor:
        """Every real token as a prompt, the last tokens as a decode step, and one of them as a step alone."""
        return torch.cat([rows(hidden)[real], hidden[:, -1].float(), hidden[:1, -1].float()])

    dtype, cache = stack.layout.dtype, KVCache(stack.layout, BATCH, ids.shape[1], kept=False)
    distance = functools.partial(_distance, dtype=dtype, least=max(FLOAT32_TOLERANCE, noise))
    prompt = _context(stack, cache, mask, positions, past=0)
    step = _context(stack, cache, mask, positions, past=ids.shape[1] - 1)
    own_cache = KVCache(stack.layout, 1, ids.shape[1], kept=False)  # a GPU has other kernels for batch 1
    alone = _context(stack, own_cache, mask[:1], positions[:1], past=ids.shape[1] - 1)
    embedded = stack.embedding(ids.flatten(), positions.flatten())
    if not distance(embedded[real], rows(calls[0].args[0])[real], 0) <= 1:
        return "embedding"
    for index, (block, call) in enumerate(zip(stack.blocks, calls, strict=True)):
        x = call.args[0]
        if index and not torch.equal(compared(x), compared(calls[index - 1].output)):
            return f"path into {policy.blocks}.{index}"
        with collecting_scores() as scores:
            ours = torch.cat([block.forward(rows(x), prompt)[real], block.forward(rows(x[:, -1:]), step)])
        own_cache.storage[0] = cache.storage[0, :, :1]
        ours = torch.cat([ours, block.forward(rows(x[:1, -1:]), alone)])
        theirs, start = compared(call.output), compared(x)
        clear = None
        if isinstance(block.mlp, Mixture):
            if not _routes_alike(block.mlp, *(tensor[real] for tensor in choices.pop(0))):
                return f"router of {policy.blocks}.{index}"
            own_scores = compared(scores[0].unflatten(0, mask.shape))
            clear = is_clear_choice(own_scores, block.mlp.experts.top_k, dtype, least=5 * noise)
        if distance(ours, theirs, start, clear) <= 1:
            continue
        # Some real blocks amplify rounding. The original, run in a wider type, shows how much.
        exact = compared(_run_wider(call, dtype))
        if noise and dtype == torch.float32:  # a half type rounds more coarsely by itself
            with rounding_activations(rounding := copy.deepcopy(call.module)):
                theirs = compared(hidden_of(rounding(*call.args, **call.kwargs)))
        if not distance(ours, exact, start, clear) <= 1 + 2 * distance(theirs, exact, start, clear):
            return f"block {policy.blocks}.{index}"
    final = stack.hidden_state(rows(calls[-1].output)).float()
    return None if distance(final[real], rows(last_hidden)[real], 0) <= 1 else "final norm"


def _sampler_difference(backend: ops.Backend, device: torch.device) -> str | None:
    logits = 4 * torch.arange(2 * SAMPLER_VOCAB, dtype=torch.float32, device=device).sin().view(2, -1)
    filters = ops.SampleSettings(greedy=False, temperature=0.8, top_k=50, top_p=0.8, min_p=0.1)
    picks = []
    for one, settings in itertools.product((backend, ops.REFERENCE), (ops.SampleSettings(), filters)):
        state = ops.SampleState(torch.zeros(2, dtype=torch.int64, device=device), SAMPLER_VOCAB)
        state.configure(settings)
        state.uniform.fill_(0.7)
        with ops.using(one):
            ops.sample(logits, state)
        picks.append(state.tokens.tolist())
    return None if picks[:2] == picks[2:] else "sampler"


@contextmanager
def _noting_choices(backbone: nn.Module) -> Iterator[list[tuple[Tensor, ...]]]:
    """What each mixture's experts are given: the rows, their choices, and the shares of those."""
    noted: list[tuple[Tensor, ...]] = []
    with ExitStack() as hooks:
        for experts in filter(are_plain, backbone.modules()):
            hooks.enter_context(own_hook(experts, lambda _, args, kwargs, __: noted.append((*args, *kwargs.values()))))
        yield noted


def _routes_alike(mixture: Mixture, x: Tensor, choices: Tensor, shares: Tensor) -> bool:
    """Goes by how the chosen experts score and not by which they are, so that near ties do not matter."""
    scores = ops.linear(x.float(), mixture.router)
    own_shares, own_choices = route(scores, mixture.experts.top_k, mixture.experts.normalizes)
    if choices.shape != own_choices.shape:
        return False
    ranked, order = scores.gather(1, choices).sort(descending=True)
    slack, eps = _rounding(scores, x.dtype)[:, None], torch.finfo(x.dtype).eps
    has_same_shares = (shares.gather(1, order) - own_shares).abs() <= (slack + eps) * own_shares + FLOAT32_TOLERANCE
    return bool((has_same_shares & (scores.gather(1, own_choices) - ranked <= slack)).all())


def _rounding(scores: Tensor, dtype: torch.dtype, least: float = 0.0) -> Tensor:
    return max(4 * torch.finfo(dtype).eps, LEAST_LEAD, least) * scores.abs().amax(1)


def is_clear_choice(scores: Tensor, top_k: int, dtype: torch.dtype, least: float = 0.0) -> Tensor:
    """For each row, whether its chosen experts lead the others by more than rounding could change."""
    ranked = nn.functional.pad(scores.sort(descending=True).values, (0, 1), value=-torch.inf)
    return ranked[:, top_k - 1] - ranked[:, top_k] > _rounding(scores, dtype, least)


def _distance(
    found: Tensor,
    expected: Tensor,
    start: Tensor | int,
    clear: Tensor | None = None,
    *,
    dtype: torch.dtype,
    least: float,
) -> float:
    """The mean error of a token, in units of what rounding explains.

    It is weighed against what the stage added to `start`, as a large residual would hide a wrong block.
    A token whose choice of experts is not `clear` may rightly get others, so it counts only towards the median.
    """
    eps = torch.finfo(dtype).eps
    allowed = max(2 * eps, least) * (expected - start).norm(dim=-1) + eps * expected.norm(dim=-1)
    errors = (found - expected).norm(dim=-1) / allowed.clamp_min(1e-30)
    if clear is None:
        return float(errors.mean())
    return float(errors.median().maximum(errors[clear].mean()) if clear.any() else errors.median())


def _inputs(policy: DecoderPolicy, backbone: nn.Module, stack: Stack) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    embedding, device = stack.embedding, stack.layout.device
    tokens = min(TOKENS, embedding.position_limit)
    generator = torch.Generator().manual_seed(0)  # the user's random stream is left alone
    ids = torch.randint(embedding.vocab, (BATCH, tokens), generator=generator, device="cpu").to(device)
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[1, : min(PADDING, tokens - 1)] = False
    indices, extra = torch.arange(tokens, device=device), {}
    if stack.rotary is not None and "position_ids" in inspect.signature(backbone.forward).parameters:
        span = min(stack.rotary.steady_length or POSITION_RANGE, POSITION_RANGE, embedding.position_limit)
        positions = extra["position_ids"] = (indices * (span - 1) // tokens)[None]
    else:
        positions = policy.default_positions(indices, mask)
    return ids, mask, positions.expand(BATCH, tokens) + embedding.position_offset, extra


def _context(stack: Stack, cache: KVCache, mask: Tensor, positions: Tensor, past: int) -> Context:
    view = ops.CacheView(stack.layout, cache.batch, mask.shape[1] - past)
    cache.length = past
    cache.attach(view, mask)
    return stack.context(view, positions[:, past:].flatten().contiguous(), stack.frequencies(int(positions.max()) + 1))


def _run_original(backbone: nn.Module, blocks: str, **arguments: Any) -> tuple[list[Call], Tensor]:
    calls: list[Call] = []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls.append(Call(module, args, kwargs, hidden_of(output)))

    with ExitStack() as hooks:
        for block in dict.fromkeys(backbone.get_submodule(blocks).children()):
            hooks.enter_context(own_hook(block, record))
        output = original_class(backbone).forward(backbone, use_cache=False, **arguments)
    return calls, output[0]


def _run_wider(call: Call, dtype: torch.dtype) -> Tensor:
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.to(wider) if x.is_floating_point() else x, (call.args, call.kwargs)
    )
    with eagerly(block := copy.deepcopy(call.module).to(wider)):
        return hidden_of(block(*args, **kwargs))


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]

"""Attention over a prompt: flash-attn where it is installed and has proved itself, else torch's SDPA."""

import functools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from zoo.errors import ZooWarning
from zoo.ops.reference.attention import attend
from zoo.ops.state import CacheView
from zoo.ops.weights import Scoring

MAX_FLASH_HEAD_DIM = 256
FLASH_TOLERANCE = 4  # relative error against SDPA, in roundings of the dtype


@dataclass(frozen=True)
class Packing:
    """A batch without its padding, as flash-attn takes it."""

    query_rows: Tensor
    key_sequences: Tensor
    key_slots: Tensor
    query_starts: Tensor
    key_starts: Tensor


class PromptAttention:
    def __init__(self, arch: int) -> None:
        self._arch = arch
        self._proven: set[tuple[object, ...]] = set()
        # Working one out waits for the GPU, so it is done once a call and not once a layer.
        self._packings: weakref.WeakKeyDictionary[CacheView, tuple[object, Packing | None]] = (
            weakref.WeakKeyDictionary()
        )

    @functools.cached_property
    def flash(self) -> Callable[..., Tensor] | None:
        if self._arch < 80:
            return None
        try:
            from flash_attn import flash_attn_varlen_func
        except Exception as error:  # a build for another torch fails in many ways
            if not (isinstance(error, ModuleNotFoundError) and error.name == "flash_attn"):
                _warn(f"it did not import ({error})")
            return None
        return flash_attn_varlen_func

    def __call__(self, query: Tensor, scoring: Scoring, cache: CacheView, layer: int) -> Tensor:
        dim = cache.layout.head_dim
        suits = query.dtype != torch.float32 and dim % 8 == 0 and dim <= MAX_FLASH_HEAD_DIM
        if not suits or (flash := self.flash) is None or (packing := self._packing(cache)) is None:
            return attend(query, scoring, cache, layer, query.dtype)

        features = scoring.slopes is None, scoring.window, cache.key_positions is None, cache.past == 0
        kind = (query.dtype, query.shape[1], cache.layout.kv_heads, dim, cache.batch == 1, *features)
        try:
            found = _flash_attention(flash, packing, query, scoring, cache, layer)
            if kind not in self._proven:
                _check(found, attend(query, scoring, cache, layer, torch.float32))
                self._proven.add(kind)
            return found
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.flash = None
            _warn(str(error))
            return attend(query, scoring, cache, layer, query.dtype)

    def _packing(self, cache: CacheView) -> Packing | None:
        known = self._packings.get(cache)
        if known is None or known[0] is not cache.pointing:
            known = self._packings[cache] = cache.pointing, _pack(cache)
        return known[1]


def _pack(cache: CacheView) -> Packing | None:
    """None unless all padding is on the left: elsewhere a padding token sees keys, and flash-attn would drop it."""
    length = cache.past + cache.tokens
    if cache.key_positions is None:
        keys = torch.ones(cache.batch, length, dtype=torch.bool, device=cache.layout.device)
    else:
        keys = cache.key_positions[:, :length] >= 0
        if (keys[:, :-1] & ~keys[:, 1:]).any() or not keys[:, -1].all():
            return None
    queries = keys[:, cache.past :]

    def starts(real: Tensor) -> Tensor:
        return F.pad(real.sum(1).cumsum(0), (1, 0)).int()

    sequences, slots = keys.nonzero(as_tuple=True)
    return Packing(queries.flatten().nonzero()[:, 0], sequences, slots, starts(queries), starts(keys))


def _flash_attention(
    flash: Callable[..., Tensor], packing: Packing, query: Tensor, scoring: Scoring, cache: CacheView, layer: int
) -> Tensor:
    length, padded = cache.past + cache.tokens, cache.key_positions is not None
    keys, values = cache.storage[layer, ..., :length, :]
    queries = rearrange(query, "n (h d) -> n h d", d=cache.layout.head_dim)
    # Causal masking, the window and ALiBi are all aligned to each sequence's last key, as zoo's are.
    attended = flash(
        queries[packing.query_rows] if padded else queries,
        keys[packing.key_sequences, :, packing.key_slots].contiguous(),
        values[packing.key_sequences, :, packing.key_slots].contiguous(),
        cu_seqlens_q=packing.query_starts,
        cu_seqlens_k=packing.key_starts,
        max_seqlen_q=cache.tokens,
        max_seqlen_k=length,
        softmax_scale=scoring.scale,
        causal=True,
        window_size=(scoring.window - 1, 0) if scoring.window else (-1, -1),
        alibi_slopes=scoring.slopes,
    ).flatten(1)
    if not padded:
        return attended.contiguous()
    out = torch.zeros_like(query)
    if scoring.average_when_blind:
        group = queries.shape[1] // cache.layout.kv_heads
        out.copy_(repeat(values.float().mean(2), "b h d -> (b t) (h g d)", t=cache.tokens, g=group))
    return out.index_copy_(0, packing.query_rows, attended)


def _check(found: Tensor, expected: Tensor) -> None:
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)
    if not error <= FLASH_TOLERANCE * torch.finfo(found.dtype).eps:
        raise ArithmeticError(f"its result differs from SDPA's by {error:.1%}")


def _warn(reason: str) -> None:
    warnings.warn(f"Prompts run on SDPA and not on flash-attn: {reason}.", ZooWarning, stacklevel=3)

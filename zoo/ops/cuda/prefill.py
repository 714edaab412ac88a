"""Attention over a prompt: flash-attn where it is installed and has proved itself, else torch's SDPA."""

import weakref
from dataclasses import dataclass

import torch
from einops import rearrange, repeat
from torch import Tensor

from zoo.ops.cuda.flash import Flash, FlashUser, cap_keyword, check_against_sdpa, starts_of
from zoo.ops.reference.attention import attend
from zoo.ops.state import CacheView
from zoo.ops.weights import Scoring


@dataclass(frozen=True)
class Packing:
    """A batch without its padding, as flash-attn takes it."""

    query_rows: Tensor
    key_count: int
    query_starts: Tensor
    key_starts: Tensor


class PromptAttention(FlashUser):
    subject = "Prompts run"

    def __init__(self, arch: int) -> None:
        super().__init__(arch)
        # Working one out waits for the GPU, so it is done once a call and not once a layer.
        self._packings: weakref.WeakKeyDictionary[CacheView, tuple[object, Packing | None]] = (
            weakref.WeakKeyDictionary()
        )

    def __call__(self, query: Tensor, scoring: Scoring, cache: CacheView, layer: int) -> Tensor:
        dim = cache.layout.head_dim
        flash = None if cache.is_fixed or scoring.learned else self._flash_for(query.dtype, dim)
        if flash is None or (packing := self._packing(cache)) is None:
            return attend(query, scoring, cache, layer, query.dtype)

        features = scoring.slopes is None, scoring.window, scoring.cap, cache.key_positions is None, cache.past == 0
        kind = (query.dtype, query.shape[1], cache.layout.kv_heads, dim, cache.batch == 1, *features)
        with self._on_trial():
            found = _flash_attention(flash, packing, query, scoring, cache, layer)
            if kind not in self._proven:
                check_against_sdpa(found, attend(query, scoring, cache, layer, torch.float32))
                self._proven.add(kind)
            return found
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
    query_rows = queries.flatten().nonzero()[:, 0]
    return Packing(query_rows, int(keys.sum()), starts_of(queries.sum(1)), starts_of(keys.sum(1)))


def _packed_keys(packing: Packing, cache: CacheView, layer: int) -> Tensor:
    """[2, keys, heads, head_dim]. Indices that each chunk of a prompt kept would grow with its square."""
    stored, ends = cache.storage[layer, ..., : cache.length, :].transpose(2, 3), packing.key_starts[1:]
    if cache.key_positions is None:
        return stored.flatten(1, 2).contiguous()
    counting = torch.arange(packing.key_count, dtype=ends.dtype, device=ends.device)
    sequences = torch.searchsorted(ends, counting, right=True)
    return stored[:, sequences, counting - ends[sequences] + cache.length].contiguous()


def _flash_attention(
    flash: Flash, packing: Packing, query: Tensor, scoring: Scoring, cache: CacheView, layer: int
) -> Tensor:
    length, padded = cache.past + cache.tokens, cache.key_positions is not None
    keys, values = _packed_keys(packing, cache, layer)
    queries = rearrange(query, "n (h d) -> n h d", d=cache.layout.head_dim)
    # Causal masking, the window and ALiBi are all aligned to each sequence's last key, as zoo's are.
    attended = flash(
        queries[packing.query_rows] if padded else queries,
        keys,
        values,
        cu_seqlens_q=packing.query_starts,
        cu_seqlens_k=packing.key_starts,
        max_seqlen_q=cache.tokens,
        max_seqlen_k=length,
        softmax_scale=scoring.scale,
        causal=True,
        window_size=(scoring.window - 1, 0) if scoring.window else (-1, -1),
        alibi_slopes=scoring.slopes,
        **cap_keyword(scoring.cap),
    ).flatten(1)
    if not padded:
        return attended.contiguous()
    out = torch.zeros_like(query)
    if scoring.average_when_blind:
        group = queries.shape[1] // cache.layout.kv_heads
        means = cache.storage[layer, 1, ..., :length, :].float().mean(2)
        out.copy_(repeat(means, "b h d -> (b t) (h g d)", t=cache.tokens, g=group))
    return out.index_copy_(0, packing.query_rows, attended)

"""The definition of `ops.attention`, on torch's SDPA. Prompts on a GPU run on it too."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from zoo.ops.state import CacheView
from zoo.ops.weights import Scoring

QUERY_CHUNK = 512  # bounds the mask of a long prompt


def capped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def attend(query: Tensor, scoring: Scoring, cache: CacheView, layer: int, dtype: torch.dtype) -> Tensor:
    """Computes in `dtype`, and returns the query's."""
    queries = rearrange(query.to(dtype), "(b t) (h d) -> b h t d", b=cache.batch, d=cache.layout.head_dim)
    stored = cache.storage[layer, ..., : cache.length, :].to(dtype)
    # Not all of SDPA's memory-saving kernels take grouped heads, and its last resort holds every score.
    group = queries.shape[1] // cache.layout.kv_heads
    keys, values = stored.repeat_interleave(group, 2) if group > 1 else stored
    is_plain = scoring.slopes is None and not (scoring.cap or scoring.learned or 0 < scoring.window < cache.length)
    if is_plain and cache.past == 0 and cache.key_positions is None:
        out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scoring.scale)
    elif is_plain and query.is_cuda and not cache.is_fixed and cache.key_positions is None:
        out = attend_after_past(queries, keys, values, scoring.scale)
    else:
        parts = []
        for first in range(0, cache.tokens, QUERY_CHUNK):
            chunk = queries[:, :, first : first + QUERY_CHUNK]
            at = torch.arange(chunk.shape[2], device=query.device) + (cache.past + first)
            end = None if scoring.average_when_blind else cache.past + first + QUERY_CHUNK  # none sees a later key
            parts.append(_masked(chunk, at, keys[:, :, :end], values[:, :, :end], scoring, cache))
        out = torch.cat(parts, 2)
    return rearrange(out, "b h t d -> (b t) (h d)").to(query.dtype).contiguous()


def attend_after_past(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Causal attention of the last tokens, for which a GPU's kernels need no mask."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # it imports torch's compiler, which takes seconds

    # `causal_lower_right` hands its arguments to Tensor.__new__ too, which takes them for a shape to allocate.
    causal = CausalBias.__new__(CausalBias)
    CausalBias.__init__(causal, CausalVariant.LOWER_RIGHT, queries.shape[2], keys.shape[2])
    return F.scaled_dot_product_attention(queries, keys, values, causal, scale=scale)


def _masked(queries: Tensor, at: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, cache: CacheView) -> Tensor:
    length = keys.shape[2]
    slots = torch.arange(length, device=at.device)
    positions = (slots[None] if cache.key_positions is None else cache.key_positions[:, :length])[:, None, None]
    distance = at[:, None] - slots
    visible = (distance >= 0) & (distance < (scoring.window or length + cache.tokens)) & (positions >= 0)
    bias = queries.new_zeros(())
    if scoring.slopes is not None:
        # Counted from the last real key that the query sees, so that the keys that matter keep their digits.
        origin = positions.cummax(-1).values[:, :, 0, at, None]
        bias = (scoring.slopes[:, None, None] * (positions - origin)).to(queries.dtype)
    if learned := scoring.learned:
        buckets = learned.buckets[distance.clamp(0, len(learned.buckets) - 1)]
        bias = bias + learned.table[buckets].permute(2, 0, 1).to(queries.dtype)
    # A blind query is zeroed and shown every key, which averages the values.
    blind = ~visible.any(-1, keepdim=True)
    bias = torch.where(visible, bias, -torch.inf).masked_fill(blind, 0)
    queries = queries.masked_fill(blind, 0)
    if scoring.cap:  # which SDPA lacks
        scores = capped(queries.float() @ keys.float().mT * scoring.scale, scoring.cap) + bias
        out = scores.softmax(-1).to(values.dtype) @ values
    else:
        out = F.scaled_dot_product_attention(queries, keys, values, bias, scale=scoring.scale)
    return out if scoring.average_when_blind else out.masked_fill(blind, 0)

"""Stands in for flash-attn 2.8, with its signature, checks and meaning."""

import torch


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0 and q.shape[2] == k.shape[2] <= 256
    for starts, total, longest in ((cu_seqlens_q, len(q), max_seqlen_q), (cu_seqlens_k, len(k), max_seqlen_k)):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and isinstance(longest, int)
        assert starts[0] == 0 and starts[-1] <= total and starts.diff().max() <= longest
    assert alibi_slopes is None or (alibi_slopes.dtype, alibi_slopes.shape) == (torch.float32, q.shape[1:2])
    assert (return_attn_probs, block_table) == (False, None) and 0 <= dropout_p < 1
    assert len(cu_seqlens_q) == len(cu_seqlens_k) and (max_seqlen_q > 1 or len(q) == len(cu_seqlens_q) - 1)

    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    pieces = (
        x[: starts[-1]].float().split(starts.diff().tolist())
        for x, starts in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    )
    outputs = []
    for queries, keys, values in zip(*pieces, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * (softmax_scale or q.shape[2] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        slots = torch.arange(len(keys), device=q.device)  # the last query is level with the last key
        distance = torch.arange(len(keys) - len(queries), len(keys), device=q.device)[:, None] - slots
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * distance.abs()
        left, right = window_size[0], 0 if causal else window_size[1]
        hidden = ((distance > left) & (left >= 0)) | ((-distance > right) & (right >= 0))
        weights = torch.dropout(scores.masked_fill(hidden, -torch.inf).softmax(-1), dropout_p, True)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    unwritten = torch.full_like(q[cu_seqlens_q[-1] :], torch.nan)
    return torch.cat([*outputs, unwritten]).to(q.dtype)


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    """Like the real one, it never waits for the host, so it can be captured."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.ndim == 4 and k.shape == v.shape and len(q) == len(k) > 0 and q.shape[2:] == k.shape[2:]
    assert q.shape[3] <= 256
    assert (dropout_p, window_size, softcap, alibi_slopes, return_attn_probs) == (0, (-1, -1), 0, None, False)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * (softmax_scale or q.shape[3] ** -0.5)
    if causal:  # the last query is level with the last key
        scores = scores + torch.full_like(scores, -torch.inf).triu(k.shape[1] - q.shape[1] + 1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v.float()).to(q.dtype)

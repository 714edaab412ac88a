"""Training's attention on flash-attn."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo.ops.cuda.flash import Flash, FlashUser, cap_keyword, check_against_sdpa, starts_of
from zoo.ops.training.dropout import NO_DROPOUT
from zoo.ops.training.operands import Sequences
from zoo.ops.training.reference import Kernels
from zoo.ops.weights import Scoring


@dataclass(frozen=True)
class Runs:
    """One run of rows for each document."""

    rows: Tensor | None  # None for all
    starts: Tensor
    longest: int

    @classmethod
    def of(cls, rows: Tensor | None, lengths: Tensor) -> "Runs":
        # Told that the longest is 1, flash-attn takes every run to have one query, even an empty one.
        return cls(rows, starts_of(lengths), max(2, int(lengths.max())))

    def take(self, x: Tensor) -> Tensor:
        return x if self.rows is None else x.index_select(0, self.rows)


@dataclass(frozen=True)
class Documents:
    tokens: Runs
    tails: Runs | None = None  # the padding after each document, which sees all of it


class TrainingAttention(FlashUser):
    subject = "Training runs"

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sequences: Sequences, rate: float
    ) -> Tensor | None:
        """None if the call is left to SDPA."""
        if rate == 1 or (flash := self._flash_for(query.dtype, query.shape[2])) is None:
            return None
        if "documents" not in sequences.derived:  # it waits for the GPU, so once a call and not once a layer
            sequences.derived["documents"] = _documents(sequences, query.device)
        documents, alibi = sequences.derived["documents"], scoring.slopes is not None
        scoring = scoring if scoring.window < sequences.tokens else replace(scoring, window=0)
        # flash-attn's ALiBi and window would place a tail's queries among the keys, not after them.
        if documents is None or ((alibi or scoring.window) and documents.tails is not None):
            return None
        sizes = query.shape[1], key.shape[1], query.shape[2]
        kind = query.device, query.dtype, *sizes, alibi, bool(scoring.window), scoring.cap, rate
        if kind not in self._proven:
            # A new thread has none of the caller's modes: checkpointing's hooks, autocast, no_grad.
            with self._on_trial(), ThreadPoolExecutor(1) as thread:
                thread.submit(_probe, flash, *kind).result()
                self._proven.add(kind)
        # Not on trial: checkpointing ends a recomputation by raising from within.
        return _attend(flash, query, key, value, scoring, documents, rate) if kind in self._proven else None


def _documents(sequences: Sequences, device: torch.device) -> Documents | None:
    """None if a document has padding between its tokens, or all is padding."""
    batch, tokens = sequences.batch, sequences.tokens
    if sequences.starts is None and sequences.key_positions is None:
        starts = torch.arange(0, batch * tokens + 1, tokens, dtype=torch.int32, device=device)
        return Documents(Runs(None, starts, tokens))
    slots = torch.arange(tokens, device=device).expand(batch, tokens)
    begins = (slots == (0 if sequences.starts is None else sequences.starts)).flatten()
    document = begins.cumsum(0) - 1
    if sequences.key_positions is None:
        return Documents(Runs.of(None, document.bincount()))
    real, blind = sequences.key_positions.flatten() >= 0, sequences.blind()
    trails = ~real if blind is None else ~(real | blind.flatten())
    if not real.any() or (trails[:-1] & real[1:] & ~begins[1:]).any():
        return None
    rows, tails, count = real.nonzero()[:, 0], trails.nonzero()[:, 0], int(document[-1]) + 1
    lengths, tail_lengths = (document[chosen].bincount(minlength=count) for chosen in (rows, tails))
    kept = lengths > 0
    return Documents(Runs.of(rows, lengths[kept]), Runs.of(tails, tail_lengths[kept]) if len(tails) else None)


def _attend(
    flash: Flash, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, documents: Documents, rate: float
) -> Tensor:
    tokens = documents.tokens
    key, value = tokens.take(key), tokens.take(value)

    def attended(queries: Runs) -> Tensor:
        return flash(
            queries.take(query),
            key,
            value,
            cu_seqlens_q=queries.starts,
            cu_seqlens_k=tokens.starts,
            max_seqlen_q=queries.longest,
            max_seqlen_k=tokens.longest,
            dropout_p=rate,
            softmax_scale=scoring.scale,
            causal=queries is tokens,
            alibi_slopes=scoring.slopes,
            window_size=(scoring.window - 1, 0) if scoring.window else (-1, -1),
            **cap_keyword(scoring.cap),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    if tokens.rows is None:
        return attended(tokens)
    out = query.new_zeros(query.shape)
    for queries in (tokens, documents.tails):
        if queries is not None and queries.rows is not None:
            out.index_copy_(0, queries.rows, attended(queries))
    return out


def _probe(
    flash: Flash,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    dim: int,
    alibi: bool,
    windowed: bool,
    cap: float,
    rate: float,
) -> None:
    """Compares with SDPA on a small batch of its own: the caller's may be huge, or have overflowed."""
    # Autograd's thread for this device may be the very one that waits for this.
    with torch.accelerator.device_index(device.index), torch.autograd.set_multithreading_enabled(False):
        generator, slots = torch.Generator().manual_seed(0), torch.arange(24, device=device)
        *qkv, grad = (
            torch.randn(48, count, dim, generator=generator, device="cpu").to(device, dtype).requires_grad_()
            for count in (heads, kv_heads, kv_heads, heads)
        )
        real = torch.stack([slots >= 3, slots < (24 if alibi or windowed else 19)])
        sequences = Sequences.of(2, 24, real, slots[None] == 10)
        slopes = torch.linspace(0.1, 0.5, heads, device=device).float() if alibi else None
        scoring = Scoring(0.7 * dim**-0.5, slopes, 5 * windowed, cap=min(cap, 1.5))
        documents, (query, key, value) = _documents(sequences, device), qkv
        assert documents is not None
        found = _attend(flash, query, key, value, scoring, documents, 0.0)
        expected = Kernels().library_attention(
            query.float(), key.float(), value.float(), scoring, sequences, NO_DROPOUT
        )
        check_against_sdpa(found, expected)
        for ours, theirs in zip(*(torch.autograd.grad(out, qkv, grad) for out in (found, expected)), strict=True):
            check_against_sdpa(ours, theirs, "gradient")
        if rate:  # the masks cannot be compared, but some builds refuse dropout, or its backward pass
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.autograd.grad(_attend(flash, query, key, value, scoring, documents, rate), qkv, grad)

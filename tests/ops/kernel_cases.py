"""Random arguments for each op, and a comparison of any back end with the reference on them."""

from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

from zoo import ops
from zoo.ops.backends import REFERENCE
from zoo.ops.reference import ACTIVATIONS
from zoo.ops.reference.sampling import weights
from zoo.ops.state import FINISHED, INVALID, RUNNING

dtypes = st.sampled_from(list(ops.DTYPES))
norms = st.sampled_from([None, "rms", "layer", "bare", "rms_plus_one"])
# Around each edge of a vector, a tile and a panel.
rows = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 49, 200])
widths = st.sampled_from([1, 6, 16, 31, 32, 34, 64, 77, 130, 576])
head_dims = st.sampled_from([2, 6, 16, 32, 64, 80, 128])


def assert_matches(found, expected, dtype):
    """The kernels and the reference round a half-precision operand at different points: a few steps of it."""
    found = found.cpu()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    assert (found.float() - expected.float()).abs().max() <= tolerance * max(1, expected.abs().max())


@dataclass
class Maker:
    """Makes the same tensors for any device."""

    dtype: torch.dtype
    device: torch.device

    def randn(self, *shape, scale=1.0, dtype=None):
        return (torch.randn(shape) * scale).to(self.device, dtype or self.dtype)

    def norm(self, kind, width):
        if kind in (None, "bare"):
            return kind and ops.Norm("layer", 1e-5)
        return ops.Norm(kind, 1e-5, 1 + self.randn(width, scale=0.2), self.randn(width) if kind == "layer" else None)

    def linear(self, features, width, bias):
        return ops.Linear(self.randn(features, width, scale=width**-0.5), self.randn(features) if bias else None)

    def cache(self, batch, tokens, past, kv_heads, head_dim, padded=False):
        """Two layers. What no kernel may read is NaN."""
        layout = ops.CacheLayout(2, kv_heads, head_dim, self.dtype, self.device)
        length = past + tokens
        storage = self.randn(*layout.shape(batch, length + 1))
        storage[0], storage[..., length:, :] = torch.nan, torch.nan
        real = (torch.rand(batch, length + 1) > 0.2) & (torch.arange(length + 1) >= torch.randint(length, (batch, 1)))
        positions = (real.cumsum(1) * real - 1).int().to(self.device) if padded else None
        view = ops.CacheView(layout, batch, tokens)
        view.point_at(storage, past, positions)
        return view


def compare(backend, device, dtype, run):
    results = []
    for one, where in ((backend, device), (REFERENCE, "cpu")):
        torch.manual_seed(0)
        with ops.using(one):
            results.append(run(Maker(dtype, torch.empty(0, device=where).device)))
    for found, expected in zip(*results, strict=True):
        assert_matches(found, expected, dtype)


rowwise = {"dtype": dtypes, "rows": rows, "width": widths, "norm": norms, "residual": st.booleans()}


def check_rowwise(backend, device, dtype, rows, width, norm, residual):
    def run(make):
        ids = torch.randint(7, (rows,)).to(make.device)
        added = make.randn(rows, width, dtype=torch.float32) if residual else None
        x = ops.embed(ids, make.randn(7, width), added)
        frequencies = torch.rand(width).to(make.device)
        normed = [ops.norm(y, make.norm(norm, width), out) for y, out in ((x, dtype), (x.to(dtype), torch.float32))]
        normed.append(ops.norm(x, make.norm(norm, width), scale=0.7, residual=added))
        return x, *normed, ops.rope_table(ids * 20011 - 3, frequencies, 1.25)

    compare(backend, device, dtype, run)


linear = {
    **rowwise,
    "features": widths,
    "activation": st.sampled_from(list(ACTIVATIONS)),
    "gated": st.booleans(),
    "bias": st.booleans(),
    "wide_input": st.booleans(),
    "cap": st.sampled_from([0.0, 0.0, 0.5, 30.0]),
}


def check_linear(
    backend, device, dtype, rows, width, norm, residual, features, activation, gated, bias, wide_input, cap=0.0
):
    def run(make):
        y = ops.linear(
            make.randn(rows, width, dtype=torch.float32 if wide_input else dtype),
            make.linear(features, width, bias),
            norm=make.norm(norm, width),
            activation=activation,
            gate=make.linear(features, width, bias) if gated else None,
            residual=make.randn(rows, features, dtype=torch.float32) if residual else None,
            dtype=torch.float32 if residual else dtype,
            scale=0.8 if cap else 1.0,
            cap=cap,
        )
        return [y]

    compare(backend, device, dtype, run)


heads = {
    "dtype": dtypes,
    "batch": st.integers(1, 3),
    "tokens": st.sampled_from([1, 1, 2, 3, 4, 13, 50, 100]),
    "past": st.sampled_from([0, 1, 47, 300]),
    "kv_heads": st.integers(1, 3),
    "group": st.sampled_from([1, 2, 3, 5]),
}
qkv = {
    **heads,
    "head_dim": head_dims,
    "width": widths,
    "norm": norms,
    "layout": st.sampled_from(["separate", "concatenated", "interleaved"]),
    "rope": st.booleans(),
    "bias": st.booleans(),
}


def check_qkv(backend, device, dtype, batch, tokens, past, kv_heads, group, head_dim, width, norm, layout, rope, bias):
    counts = (kv_heads * group, kv_heads, kv_heads)

    def run(make):
        if layout == "separate":
            parts = [ops.Heads(make.linear(n * head_dim, width, bias), n, 0, head_dim) for n in counts]
        elif layout == "concatenated":
            whole = make.linear(sum(counts) * head_dim, width, bias)
            parts = [ops.Heads(whole, counts[i], sum(counts[:i]) * head_dim, head_dim) for i in range(3)]
        else:
            whole, stride = make.linear(sum(counts) * head_dim, width, bias), (group + 2) * head_dim
            parts = [ops.Heads(whole, counts[0], 0, stride, group)]
            parts += [ops.Heads(whole, kv_heads, first * head_dim, stride) for first in (group, group + 1)]
        cache = make.cache(batch, tokens, past, kv_heads, head_dim)
        table = make.randn(batch * tokens, head_dim, dtype=torch.float32).clamp(-1, 1) if rope else None
        x = make.randn(batch * tokens, width, dtype=torch.float32)
        query = ops.qkv(x, ops.QKV(*parts), cache, 1, norm=make.norm(norm, width), rope=table)
        return query, cache.storage.nan_to_num(), cache.storage.isnan().float()

    compare(backend, device, dtype, run)


rotate = {
    **heads,
    "head_dim": head_dims,
    "norm": st.one_of(norms, st.just("spanning")),
    "turning": st.sampled_from([0, 0.3, 1]),
    "neighbours": st.booleans(),
}


def check_rotate(backend, device, dtype, batch, tokens, past, kv_heads, group, head_dim, norm, turning, neighbours):
    def run(make):
        cache, pairs = make.cache(batch, tokens, past, kv_heads, head_dim), int(turning * head_dim) // 2
        query = make.randn(batch * tokens, kv_heads * group * head_dim)
        table = make.randn(batch * tokens, 2 * pairs, dtype=torch.float32).clamp(-1, 1) if pairs else None
        if norm == "spanning":
            widths = query.shape[1], kv_heads * head_dim
            norms = ops.HeadNorms(*(make.norm("rms", n) for n in widths), shares=(1 / widths[0], 0.5 / widths[1]))
        else:
            norms = norm and ops.HeadNorms(make.norm(norm, head_dim), make.norm(norm, head_dim))
        ops.rotate(query, cache, 1, table, neighbours, norms)
        return query, cache.storage.nan_to_num(), cache.storage.isnan().float()

    compare(backend, device, dtype, run)


attention = {
    **heads,
    "head_dim": st.one_of(head_dims, st.just(7)),
    "padded": st.booleans(),
    "alibi": st.booleans(),
    "window": st.sampled_from([0, 0, 1, 5, 70]),
    "average": st.booleans(),
    "extra": st.sampled_from([None, None, "cap", "learned", "cross"]),
}


def check_attention(
    backend, device, dtype, batch, tokens, past, kv_heads, group, head_dim, padded, alibi, window, average, extra=None
):
    def run(make):
        cache = make.cache(batch, tokens, past, kv_heads, head_dim, padded)
        slopes = (torch.rand(kv_heads * group) / 4).to(make.device) if alibi else None
        scoring = ops.Scoring(2 * head_dim**-0.5, slopes, window, average, cap=2.5 * (extra == "cap"))
        if extra == "learned":
            table, buckets = make.randn(5, kv_heads * group + 1)[:, 1:], torch.randint(5, (20,)).int()
            scoring = replace(scoring, learned=ops.LearnedBias(table, buckets.to(make.device)))
        if extra == "cross":
            fixed = ops.CacheView(cache.layout, batch, tokens, is_fixed=True)
            fixed.point_at(cache.storage, past + 1, cache.key_positions)
            cache, scoring = fixed, replace(scoring, slopes=None, window=0)
        return [ops.attention(make.randn(batch * tokens, kv_heads * group * head_dim), scoring, cache, 1)]

    compare(backend, device, dtype, run)


sample = {
    "vocab": st.sampled_from([1, 5, 64, 101, 3000]),
    "spread": st.sampled_from([0.01, 3.0, 50.0]),
    "ties": st.booleans(),
    "settings": st.builds(
        ops.SampleSettings,
        greedy=st.sampled_from([False, False, False, True]),
        temperature=st.sampled_from([1.0, 0.3, 5.0]),
        top_k=st.sampled_from([0, 1, 7, 5000]),
        top_p=st.sampled_from([1.0, 0.0, 0.53, 0.97]),
        min_p=st.sampled_from([0.0, 0.11, 1.0]),
        penalty=st.sampled_from([1.0, 1.7]),
        ban_stops=st.booleans(),
    ),
}


def sample_once(backend, device, logits, settings, uniform, seen=False, stops=False, status=0):
    state = ops.SampleState(torch.zeros(len(logits), dtype=torch.int64, device=device), logits.shape[1])
    state.configure(settings)
    for buffer, value in ((state.uniform, uniform), (state.seen, seen), (state.stops, stops), (state.status, status)):
        buffer.copy_(torch.as_tensor(value))
    with ops.using(backend):
        ops.sample(logits.to(device), state)
    return state


def check_sample(backend, device, vocab, spread, ties, settings, batch=12):
    torch.manual_seed(0)
    logits = torch.randn(batch, vocab) * spread
    logits = logits.bfloat16().float() if ties else logits
    logits[1, 1::2] = -torch.inf
    given = {
        "uniform": torch.cat([torch.zeros(1), torch.rand(batch - 1)]),
        "seen": torch.rand(batch, vocab) < 0.3,
        "stops": torch.arange(vocab) % 5 == 4,
        "status": (torch.arange(batch) == 2) * FINISHED,
    }
    settings = replace(settings, pad=vocab - 1)
    found = sample_once(backend, device, logits, settings, **given)
    expected = sample_once(REFERENCE, "cpu", logits, settings, **given)
    for name in ("tokens", "status", "seen"):
        assert torch.equal(getattr(found, name).cpu(), getattr(expected, name)), name


def check_last_draw(backend, device):
    """The largest random number must not run past the last token that has a chance."""
    logits, settings = torch.randn(8, 1000), ops.SampleSettings(greedy=False, top_k=300)
    logits[:, 900:] = -torch.inf
    state = sample_once(backend, device, logits, settings, uniform=1 - 2.0**-24)
    assert (weights(logits, settings).gather(1, state.tokens.cpu()[:, None]) > 0).all()


def check_undrawable_scores(backend, device, greedy):
    logits = torch.randn(4, 70)
    logits[0, 69], logits[1], logits[2, 3] = torch.nan, -torch.inf, torch.inf
    state = sample_once(backend, device, logits, ops.SampleSettings(greedy=greedy), uniform=0.5)
    undrawable = RUNNING if greedy else INVALID
    assert state.status.tolist() == [INVALID, undrawable, undrawable, RUNNING]
    assert state.tokens[:3].tolist() == [0, 0, 3 if greedy else 0]

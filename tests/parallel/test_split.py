"""Shard plans, for any sizes."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from zoo.parallel.split import Split, even_spans, head_spans


@given(size=st.integers(1, 9), extra=st.integers(0, 3000), unit=st.sampled_from([1, 16]))
def test_even_spans_cover_everything_once_and_evenly(size, extra, unit):
    spans = even_spans(size + extra, size, unit)
    lengths = [stop - start for start, stop in spans]
    assert [index for span in spans for index in range(*span)] == list(range(size + extra))
    assert len(spans) == size and min(lengths) > 0 and max(lengths) <= 1.25 * min(lengths) + 1


@given(kv_heads=st.integers(1, 8), group=st.integers(1, 8), data=st.data())
def test_each_query_head_lies_on_one_rank_with_its_kv_head(kv_heads, group, data):
    size = data.draw(st.integers(1, kv_heads * group))
    shares = [(range(*queries), range(*keys)) for queries, keys in head_spans(kv_heads * group, kv_heads, size)]
    assert len(shares) == size and [head for queries, _ in shares for head in queries] == list(range(kv_heads * group))
    for queries, keys in shares:
        assert queries and len(queries) % len(keys) == 0
        assert [keys[index // (len(queries) // len(keys))] for index in range(len(queries))] == [
            q // group for q in queries
        ]

    split, whole = Split(0, tuple(((keys.start, keys.stop),) for _, keys in shares)), torch.arange(kv_heads)
    owned = [split.take(whole, rank)[at : at + b - a] for rank in range(size) for at, (a, b) in split.owned(rank)]
    assert torch.equal(torch.cat(owned), whole)

"""The ways in which CPU attention shares out its work: split keys, tiles of queries and runs of panels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import kernel_cases as cases
from tests.ops.test_cpu_kernels import backend_with, teams
from zoo import ops
from zoo.graph.replay import CpuReplay

long_contexts = cases.attention | {
    "batch": st.sampled_from([1, 2]),
    "tokens": st.sampled_from([1, 1, 2, 5, 12, 16, 150]),
    "past": st.sampled_from([63, 255, 256, 700, 2100]),
    "kv_heads": st.sampled_from([1, 3]),
    "group": st.sampled_from([1, 3, 4, 7]),
    "head_dim": st.sampled_from([7, 32, 64, 80, 96]),
    "window": st.sampled_from([0, 0, 5, 300]),
}


@given(**teams, **long_contexts)
def test_long_contexts(isa, threads, **case):
    cases.check_attention(backend_with(isa, threads), "cpu", **case)


@pytest.mark.parametrize("tokens", [1, 12, 200])
def test_results_do_not_depend_on_the_number_of_threads(isa, tokens):
    make, results = cases.Maker(torch.float32, torch.device("cpu")), []
    cache, query = make.cache(1, tokens, 900, 3, 32, padded=True), make.randn(tokens, 9 * 32)
    for threads in (1, 2, 5):
        with ops.using(backend_with(isa, threads)):
            results.append(ops.attention(query, ops.Scoring(0.2, window=700), cache, 1))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("tokens", [1, 12])
def test_one_recording_serves_any_number_of_splits(isa, tokens):
    make, backend = cases.Maker(torch.float32, torch.device("cpu")), backend_with(isa, 2)
    cache, query = make.cache(1, tokens, 1000, 3, 32), make.randn(tokens, 9 * 32)

    def attend():
        return ops.attention(query, ops.Scoring(0.2), cache, 1)

    replay = CpuReplay(attend, backend)
    for past in (1000, 10, 300, 1000):
        cache.point_at(cache.storage, past, None)
        with ops.using(ops.REFERENCE):
            cases.assert_matches(replay(), attend(), torch.float32)


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_nan_in_one_split_shows(isa, tokens):
    make = cases.Maker(torch.float32, torch.device("cpu"))
    cache, query = make.cache(1, tokens, 600, 2, 32), make.randn(tokens, 6 * 32)
    cache.storage[1, 0, 0, 1, 400, 5] = torch.nan
    with ops.using(backend_with(isa, 2)):
        clean, spoilt = ops.attention(query, ops.Scoring(0.2), cache, 1).chunk(2, 1)
    assert clean.isfinite().all() and spoilt.isnan().all()

"""Each C++ kernel against the reference, on every instruction set that this machine has."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import kernel_cases as cases
from zoo import ops
from zoo.ops.backends import cpu_backend
from zoo.ops.cpu import CpuBackend
from zoo.ops.cpu.bandwidth import BandwidthMeter
from zoo.ops.reference import ACTIVATIONS

teams = {"threads": st.sampled_from([1, 2, 2, 3, 4])}
products = {**teams, "library": st.sampled_from([False, False, True])}


def backend_with(isa, threads, library=False):
    torch.set_num_threads(threads)
    backend = CpuBackend(isa)
    backend.library_dtypes = set(ops.DTYPES) if library else set()
    return backend


@given(**teams, **cases.rowwise)
def test_embed_norm_and_rope_table(isa, threads, **case):
    cases.check_rowwise(backend_with(isa, threads), "cpu", **case)


@given(**products, **cases.linear)
def test_linear(isa, threads, library, **case):
    cases.check_linear(backend_with(isa, threads, library), "cpu", **case)


@pytest.mark.parametrize("dtype", list(ops.DTYPES))
@pytest.mark.parametrize(("rows", "width", "features"), [(400, 4100, 40), (1, 96, 9001)])
def test_linear_in_several_blocks_or_with_stolen_strips(isa, dtype, rows, width, features):
    cases.check_linear(backend_with(isa, 3), "cpu", dtype, rows, width, "rms", True, features, "silu", True, True, True)


@given(**products, **cases.qkv)
def test_qkv(isa, threads, library, **case):
    cases.check_qkv(backend_with(isa, threads, library), "cpu", **case)


@given(**teams, **cases.rotate)
def test_rotate(isa, threads, **case):
    cases.check_rotate(backend_with(isa, threads), "cpu", **case)


@given(**teams, **cases.attention)
def test_attention(isa, threads, **case):
    cases.check_attention(backend_with(isa, threads), "cpu", **case)


@given(**teams, **cases.sample)
def test_sample(isa, threads, **case):
    cases.check_sample(backend_with(isa, threads), "cpu", **case)


def test_the_largest_draw_picks_a_possible_token(isa):
    cases.check_last_draw(cpu_backend(isa), "cpu")


@pytest.mark.parametrize("greedy", [False, True])
def test_scores_without_a_best_token_mark_the_row(isa, greedy):
    cases.check_undrawable_scores(cpu_backend(isa), "cpu", greedy)


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_activations_hold_far_from_zero(isa, activation):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e4, -100, -88, 88, 100, 1e4, torch.nan])])
    with ops.using(cpu_backend(isa)):
        found = ops.linear(torch.ones(1, 1), ops.Linear(x[:, None].contiguous()), activation=activation)[0]
    expected = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_exact(isa, dtype):
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[None]
    wide = every_half.float()
    halfway = (wide[:, 1:] / 2 + wide[:, :-1] / 2).contiguous()
    floats = torch.cat([halfway, halfway * 1.0001, wide * 1.5, torch.tensor([[65519.0, 65520.0]])], 1)
    floats[floats.abs() < 2e-38] = 0  # AVX-512 flushes float32's subnormals when it narrows them
    with ops.using(cpu_backend(isa)):
        torch.testing.assert_close(ops.norm(every_half, None), wide, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(ops.norm(floats, None, dtype), floats.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_results_do_not_depend_on_the_number_of_threads(isa):
    x, linear = torch.randn(1, 300), ops.Linear(torch.randn(2000, 300))
    results = []
    for threads in (1, 2, 5):
        with ops.using(backend_with(isa, threads)):
            results.append(ops.linear(x, linear))
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_bandwidth_meter_reads_its_whole_buffer(isa, monkeypatch):
    meter, ticks = BandwidthMeter(cpu_backend(isa), size=15 << 16), iter(range(100))
    monkeypatch.setattr("zoo.ops.cpu.bandwidth.time.perf_counter", lambda: next(ticks))
    assert meter.measure(passes=2) == 15 << 16  # which any number of streams divides

"""The op for a mixture of experts, against the plain sum over each row's choices."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.kernel_cases import Maker, assert_matches, dtypes, rows
from zoo import ops
from zoo.errors import InputError
from zoo.ops.backends import cpu_backend

CPU = torch.device("cpu")
sizes = st.sampled_from([1, 6, 32, 77, 136])


def operands(device, dtype, rows, width, features, count, top_k, normalizes=True):
    torch.manual_seed(0)
    make = Maker(dtype, device)
    gate_up, down = make.randn(count, 2 * features, width, scale=width**-0.5), make.randn(count, width, features)
    x, scores, residual = (make.randn(rows, n, dtype=torch.float32) for n in (width, count, width))
    return x, scores, ops.Experts(gate_up, down * features**-0.5, "silu", min(top_k, count), normalizes), residual


def check_experts(backend, device, dtype, *shape, adds=True):
    """The weights of experts that no row chose are NaN."""
    x, scores, experts, residual = operands(device, dtype, *shape)
    shares, choices = scores.softmax(1).topk(experts.top_k)
    weights = torch.zeros_like(scores).scatter(1, choices, shares / (shares.sum(1, True) if experts.normalizes else 1))
    gate, up = (x @ experts.gate_up.float().mT).chunk(2, -1)
    expected = ((F.silu(gate) * up) @ experts.down.float().mT * weights.t()[..., None]).sum(0) + residual * adds
    experts.gate_up[weights.sum(0) == 0] = experts.down[weights.sum(0) == 0] = torch.nan
    with ops.using(backend):
        assert_matches(ops.experts(x, scores, experts, residual if adds else None), expected.cpu(), dtype)


def check_odd_scores(backend, device):
    x, scores, experts, _ = operands(device, torch.float32, 6, 8, 8, 40, 3, False)
    scores[0], scores[1, 35], scores[2], scores[3], scores[4, 1:] = torch.nan, torch.nan, -torch.inf, 0.5, -torch.inf
    with ops.using(backend):
        found = ops.experts(x, scores, experts)
    assert found[:3].isnan().all()
    assert_matches(found[3:], ops.REFERENCE.experts(x, scores, experts, None)[3:].cpu(), torch.float32)


@pytest.fixture
def backend(target):
    return ops.select_backend(CPU)


@settings(max_examples=25)
@given(dtypes, rows, sizes, sizes, st.sampled_from([1, 3, 40]), st.integers(1, 4), st.booleans(), st.integers(1, 3))
def test_any_shape(backend, dtype, rows, width, features, count, top_k, flag, threads):
    torch.set_num_threads(threads)
    check_experts(backend, CPU, dtype, rows, width, features, count, top_k, flag, adds=threads != 2)


def test_groups_beyond_the_cache_and_shared_by_rows(isa):
    torch.set_num_threads(2)
    check_experts(cpu_backend(isa), CPU, torch.bfloat16, 300, 1100, 8, 2, 2)


def test_nan_infinite_and_equal_scores(backend):
    check_odd_scores(backend, CPU)


def test_sizes_are_checked():
    x, scores, experts, _ = operands(CPU, torch.float32, 2, 8, 8, 4, 2)
    with pytest.raises(InputError, match="choose 5 experts"):
        ops.experts(x, scores, replace(experts, top_k=5))
    with pytest.raises(InputError, match="router's scores"):
        ops.experts(x, torch.zeros(2, 5), experts)
    with pytest.raises(InputError, match="gate and up"):
        ops.experts(x, scores, replace(experts, gate_up=experts.gate_up[:3]))

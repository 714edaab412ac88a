"""GroupNorm, bias + residual and fingerprints against float64, on every instruction set that this machine has."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import diffusion_cases as cases
from tests.ops.diffusion_cases import BF16, F32
from zoo.ops.cpu import CpuBackend
from zoo.ops.diffusion import GroupNorm
from zoo.ops.diffusion.native import NativeOps
from zoo.ops.training import Branch
from zoo.ops.training.cpu import CpuKernels

OPS = ["group_norm", "bias_residual", "fingerprint"]


@pytest.fixture
def ops(isa):
    return NativeOps(CpuKernels(CpuBackend(isa)))


@pytest.mark.parametrize("op", OPS)
@settings(max_examples=25)
@given(threads=st.integers(1, 3), data=st.data())
def test_op(ops, op, threads, data):
    torch.set_num_threads(threads)
    getattr(cases, f"check_{op}")(ops, "cpu", **data.draw(st.fixed_dictionaries(getattr(cases, op))))


@pytest.mark.parametrize("op", OPS[:2])
@settings(max_examples=15)
@given(data=st.data())
def test_the_reference(op, data):
    getattr(cases, f"check_{op}")(cases.REFERENCE, "cpu", **data.draw(st.fixed_dictionaries(getattr(cases, op))))


@pytest.mark.parametrize("pixels", [3001, pytest.param(2**20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", cases.HARD_INPUTS)
def test_the_variance_stays_accurate(ops, name, pixels):
    cases.check_hard_input(ops, "cpu", name, pixels)


@pytest.mark.parametrize(("pixels", "size"), [(1, 1), (1, 5), (9, 1)])
def test_one_pixel_or_one_channel_a_group(ops, pixels, size):
    cases.check_group_norm(ops, "cpu", F32, 2, pixels, 3, size, [None, None, F32, F32], True, frozen=[0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16])
@pytest.mark.parametrize("size", [4, 10, 20, 30, 40, 60, 80])
def test_stable_diffusions_groups(ops, dtype, size):
    cases.check_group_norm(ops, "cpu", dtype, 2, 1024, 32, size, [F32, dtype, F32, F32], True)


def test_the_number_of_threads_changes_no_bit(ops):
    x, results = torch.randn(2, 700, 30, requires_grad=True), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        out = ops.group_norm(Branch(x), GroupNorm(3, 1e-5), silu=True)
        results.append(torch.stack([out, *torch.autograd.grad(out, x, x)]))
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["values_that_are_not_finite", "every_edit_shows", "empty_inputs", "bad_operands"])
def test_edge(ops, name):
    getattr(cases, f"check_{name}")(ops, "cpu")

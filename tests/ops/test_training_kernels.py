"""The training ops' results and gradients against the reference, on every instruction set that this machine has."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.ops import training_cases as cases
from zoo import ops
from zoo.ops import training
from zoo.ops.cpu import CpuBackend
from zoo.ops.training.cpu import CpuKernels

teams = {"threads": st.sampled_from([1, 2, 2, 3])}


def kernels_with(isa, threads=2, library=False):
    torch.set_num_threads(threads)
    kernels = CpuKernels(CpuBackend(isa))
    kernels.library_dtypes = set(ops.DTYPES) if library else set()
    return kernels


@pytest.mark.parametrize("op", ["residual_norm", "activate", "rope", "project", "attention", "cross_entropy", "adam"])
@given(**teams, data=st.data())
def test_op(isa, op, threads, data):
    case = data.draw(st.fixed_dictionaries(getattr(cases, op)))
    getattr(cases, f"check_{op}")(kernels_with(isa, threads), "cpu", **case)


@pytest.mark.parametrize("op", ["project", "cross_entropy", "adam"])
@given(data=st.data())
def test_the_reference_of_an_op_matches_torch(op, data):
    getattr(cases, f"check_{op}")(cases.REFERENCE, "cpu", **data.draw(st.fixed_dictionaries(getattr(cases, op))))


@given(**cases.attention | {"rate": st.just(0.0), "dtype": st.just(torch.float32)})
def test_attention_on_sdpa(**case):
    kernels = training.Kernels()
    kernels.attention = kernels.library_attention
    cases.check_attention(kernels, "cpu", **case)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_of_several_blocks_in_each_direction(isa, transposed):
    cases.check_project(kernels_with(isa, 3), "cpu", torch.float32, True, 801, 530, [790], True, transposed)


def test_dropout_keeps_its_share_and_shows_no_pattern():
    masks = [(training.Dropout.draw(0.25)(torch.ones(500, 400)) > 0).float() for _ in range(2)]
    assert abs(masks[0].mean() - 0.75) < 0.005
    first = masks[0] - 0.75
    for other in (masks[1] - 0.75, first.roll(1, 0), first.roll(1, 1)):
        assert abs((first * other).mean() / first.var()) < 0.01
    assert abs(training.Dropout.draw(0.25)(torch.ones(500, 400)).mean() - 1) < 0.01


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_reaches_the_loss_and_the_norm(isa, bad):
    kernels, x = kernels_with(isa), torch.randn(3, 37)
    x[1, 36] = bad
    assert kernels.cross_entropy(x, torch.tensor([0, 0, 0]), None).isfinite().tolist() == [True, False, True]
    assert not kernels.squares([x]).sum().isfinite()


def test_bad_operands_never_reach_a_kernel(isa):
    kernels, x, head = kernels_with(isa), torch.randn(4, 8), ops.Linear(torch.randn(5, 8))
    freed = torch.randn(5, 8)
    freed.untyped_storage().resize_(0)
    heads, sequences = torch.randn(4, 3, 8), training.Sequences(1, 4)
    for match, call in {
        "outside this model's vocabulary": lambda: training.linear_cross_entropy(kernels, x, head, torch.arange(2, 6)),
        "3 labels for 4 tokens": lambda: training.linear_cross_entropy(kernels, x, head, torch.arange(3)),
        "int64": lambda: training.linear_cross_entropy(kernels, x, head, torch.zeros(4)),
        "has not gathered": lambda: training.project(kernels, x, [ops.Linear(freed)]),
        "of width 8": lambda: training.project(kernels, x[:, :7], [head]),
        "float64": lambda: kernels.activate(training.Branch(x.double()), None, "relu"),
        r"\(8,\)": lambda: kernels.activate(training.Branch(x, torch.zeros(7)), None, "relu"),
        r"\(4, 8\)": lambda: kernels.rope(heads, x[:3]),
        "2 KV heads": lambda: kernels.attention(
            heads, heads[:, :2], heads[:, :2], ops.Scoring(1), sequences, training.NO_DROPOUT
        ),
    }.items():
        with pytest.raises(zoo.ZooError, match=match):
            call()


def test_lazy_logits_pass_for_the_real_ones():
    # Sums of sixteenths are exact in whichever order this processor's library takes them.
    x, weight = ((torch.randint(-8, 9, shape) / 16).requires_grad_() for shape in ((2, 3, 8), (5, 8)))
    expected = x @ weight.t()

    def lazy():
        return training.lazy_logits(kernels_with("portable"), x, ops.Linear(weight))

    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, value: 2 * value)

    assert lazy().contiguous().shape == (2, 3, 5)
    for use in (lambda y: y[:, :-1].log_softmax(-1), Doubled.apply, lambda y: y.mul_(3), lambda y: torch.cat([y, y])):
        grads = (torch.autograd.grad(use(y).square().sum(), (x, weight)) for y in (lazy(), x @ weight.t()))
        torch.testing.assert_close(*grads)
    with torch.no_grad():
        file, kept = io.BytesIO(), lazy()
        torch.save(lazy(), file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for found in (torch.tensor(lazy().tolist()), torch.from_numpy(lazy().numpy()), copy.deepcopy(lazy()), loaded):
            torch.testing.assert_close(found, expected)
        kept.keep_weights()
        weight.zero_()
        torch.testing.assert_close(kept + 0, expected)

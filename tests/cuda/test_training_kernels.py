"""Each CUDA training kernel's results and gradients against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cuda.test_kernels import sparse
from tests.ops import training_cases as cases
from zoo import ops
from zoo.ops import training
from zoo.ops.abi import abi

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
OPS = ["residual_norm", "activate", "rope", "cross_entropy", "adam"]


@pytest.fixture
def check(kernels, in_every_order):
    """Runs function(kernels, device, ...) in every order of threads."""
    return lambda function, *args, **case: in_every_order(lambda _, device: function(kernels, device, *args, **case))


@pytest.mark.parametrize("op", OPS)
@settings(max_examples=8)
@given(data=st.data())
def test_op(check, op, data):
    check(getattr(cases, f"check_{op}"), **data.draw(st.fixed_dictionaries(getattr(cases, op))))


@pytest.mark.slow
@pytest.mark.parametrize("op", [*OPS, "project"])
@settings(max_examples=60)
@given(data=st.data())
def test_op_widely(check, op, data):
    check(getattr(cases, f"check_{op}"), **data.draw(st.fixed_dictionaries(getattr(cases, op))))


@pytest.mark.parametrize(
    ("dtype", "masters", "width", "norm"),
    [
        (BF16, True, 2048, "rms"),
        (F32, True, 776, "layer"),
        (F16, False, 35, "layer"),
        (F32, True, 1001, "layer"),
        (BF16, False, 16384, "rms"),
        (F32, True, 20008, "layer"),
    ],
)
def test_each_form_of_residual_norm(kernels, check, dtype, masters, width, norm):
    kernels.norm_parts = 2  # so that a block takes several rows
    check(cases.check_residual_norm, dtype, masters, 5, width, "both", True, 0.3, norm, True)


@pytest.mark.parametrize(("inputs", "norm"), [("residual", "rms"), ("branch", "bare"), ("both", None)])
def test_residual_norm_without_an_operand(check, inputs, norm):
    check(cases.check_residual_norm, F32, True, 3, 776, inputs, False, 0.3, norm, False)


@pytest.mark.parametrize("width", [776, 1001])
def test_the_dropout_mask_is_the_references(kernels, width):
    x, dropout = torch.ones(9, width, device=kernels.device, requires_grad=True), training.Dropout(0.5, 2**62 - 12345)
    out, _ = kernels.residual_norm(None, training.Branch(x), dropout, None, F32)
    expected = dropout(torch.ones(9, width))
    assert torch.equal(out.cpu(), expected)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0].cpu(), expected)


@pytest.mark.parametrize("activation", list(cases.ACTIVATIONS))
def test_activations(check, activation):
    check(cases.check_activate, F32, True, 2, 520, activation, True, True)


@pytest.mark.parametrize(("dtype", "width", "gated"), [(BF16, 2056, True), (F16, 1032, False), (BF16, 131, True)])
def test_each_form_of_activate(check, dtype, width, gated):
    check(cases.check_activate, dtype, True, 3, width, "silu", gated, True)


@pytest.mark.parametrize(("dtype", "head_dim"), [(BF16, 128), (F32, 80), (F16, 14)])
def test_each_form_of_rope(check, dtype, head_dim):
    check(cases.check_rope, dtype, 6, 5, head_dim, True)


@pytest.mark.parametrize(("dtype", "vocab"), [(BF16, 50257), (F32, 50257), (F16, 4099), (BF16, 3)])
def test_each_form_of_cross_entropy(check, dtype, vocab):
    """An odd vocabulary starts each row at another alignment. The labels lie at both ends of a row, and within."""

    def run(kernels, device):
        logits, labels = (torch.randn(9, vocab) * 3).to(dtype), torch.tensor([0, vocab - 1, vocab // 2] * 3)
        logits[:3, 1 : vocab // 2] = -torch.inf
        found, scale = logits.to(device, copy=True), torch.tensor(64.0)
        losses = kernels.cross_entropy(found, labels.to(device), scale.to(device))
        expected = logits.double().log_softmax(1)
        cases.assert_matches(losses, -expected.gather(1, labels[:, None])[:, 0].float(), F32)
        # Element by element: nearly all of a gradient is too small for a bound on the largest error to see.
        expected = (expected.exp() - torch.nn.functional.one_hot(labels, vocab)) * scale
        limits = torch.finfo(dtype)
        torch.testing.assert_close(found.cpu().double(), expected, rtol=max(limits.eps, 1e-5), atol=limits.tiny)

    check(run)


@pytest.mark.parametrize("misaligned", [False, True])
def test_each_form_of_adam(check, misaligned):
    check(cases.check_adam, [7, 16384, 0, 40001, 1], 0.1, misaligned, misaligned)


def test_operands_that_are_not_aligned(check):
    def run(kernels, make):
        x, bias = make.leaf(3 * 32 + 1)[1:].view(3, 32), make.weight(33)[1:]
        norm, table = ops.Norm("rms", 1e-5, bias), make.randn(3, 16, dtype=F32)
        return [
            *kernels.residual_norm(None, training.Branch(x), training.NO_DROPOUT, norm, BF16),
            kernels.activate(training.Branch(x.clone(), bias), training.Branch(x.clone()), "silu"),
            kernels.rope(x.view(3, 2, 16), table),
        ]

    check(cases.compare, BF16, run)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("column", [0, 400, 775])
def test_a_value_that_is_not_finite_spreads(kernels, bad, column):
    x, labels = torch.randn(3, 776, device=kernels.device), torch.ones(3, dtype=torch.int64, device=kernels.device)
    x[1, column] = bad
    assert not kernels.squares([x]).sum().isfinite()
    dropped = training.Dropout(1.0, 0)
    outputs = [
        *kernels.residual_norm(None, training.Branch(x), dropped, ops.Norm("rms", 1e-5), F32),
        kernels.activate(training.Branch(x), training.Branch(x), "relu"),
    ]
    outputs += kernels.cross_entropy(x, labels, x.new_ones(()))[:, None], x
    assert [output.isfinite().all(1).tolist() for output in outputs] == [[True, False, True]] * 5


def test_rows_past_two_to_the_31(kernels):
    """The autograd functions would allocate whole results, so the launches are made here."""
    device, launch, rows, width = kernels.device, kernels.backend.launch, 2**20 + 1, 2048
    x, out = sparse(device, rows, width), sparse(device, rows, width)
    sums, table = (sparse(device, rows, 2 * size).view(F32) for size in (width, 64))
    labels, losses = torch.zeros(rows, dtype=torch.int64, device=device), torch.zeros(rows, device=device)
    x[-1], table[-1] = torch.randn(width), torch.randn(64)
    at, to, last, half = x.data_ptr(), out.data_ptr(), x[-1:].cpu(), abi.BFLOAT16
    summed = abi.Input(sums.data_ptr(), abi.FLOAT32, rows, width, abi.NORM_RMS)
    kernels.backend.gpu.last_blocks = 2

    def launched(args, result=out):
        launch(args)
        return result[-1:]

    args = abi.ResidualNormArgs(abi.OP_RESIDUAL_NORM, None, at, half, sum=summed, out=to, out_dtype=half)
    cases.assert_matches(launched(args), torch.rms_norm(last, [width]), BF16)
    args = abi.ResidualNormGradArgs(abi.OP_RESIDUAL_NORM_GRAD, summed, sum_grad=summed.data, parts=rows)
    args.branch_grad, args.branch_dtype = to, half
    cases.assert_matches(launched(args), last, BF16)
    args = abi.ActivateArgs(abi.OP_ACTIVATE, at, None, half, rows=rows, width=width, activation=abi.ACT_RELU, out=to)
    cases.assert_matches(launched(args), last.relu(), BF16)
    args = abi.RopeArgs(abi.OP_ROPE, abi.HeadRows(at, width, 64), half, rows, 32, 64, table.data_ptr(), 0, to)
    cases.assert_matches(launched(args), cases.REFERENCE.rope(last.view(1, 32, 64), table[-1:].cpu()).flatten(1), BF16)
    args = abi.CrossEntropyArgs(abi.OP_CROSS_ENTROPY, at, half, rows, width, labels.data_ptr(), None, losses.data_ptr())
    cases.assert_matches(launched(args, losses), -last.float().log_softmax(1)[:, 0], F32)


def test_a_tensor_past_two_to_the_31(kernels):
    weight, grad, mean, square = (sparse(kernels.device, 2 * (2**31 + 5)).view(F32) for _ in range(4))
    grad[-5:], kernels.backend.gpu.last_blocks = 2, 1
    assert kernels.squares([grad])[-1] == 20
    kernels.adam([training.AdamTensor(weight, grad, mean, square, 1)], training.AdamStep(0.5, (0, 0), 0, 0, True, 1))
    assert weight[-5:].tolist() == [-0.5] * 5

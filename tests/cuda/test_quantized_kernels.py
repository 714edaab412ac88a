"""The kernels for quantized weights against the reference."""

import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cuda.quantized_cases import check_exact_product, check_experts, linears_coded, random_codes
from tests.cuda.test_kernels import BF16, F16, F32, cards, use_card
from tests.ops import kernel_cases as cases
from zoo import ops
from zoo.errors import KernelError
from zoo.ops import cuda as cuda_ops
from zoo.ops.cuda.plans import Card
from zoo.ops.quantized import PANEL, WIDTHS, Quantized

slow = pytest.mark.slow
codings = st.tuples(st.sampled_from(WIDTHS), st.sampled_from([0, 0, 5, 20]), st.sampled_from([0, 0, 0, 7, 16]))


@pytest.fixture
def launched(cuda, monkeypatch):
    kernels, launch = [], cuda.gpu.launch
    monkeypatch.setattr(cuda.gpu, "launch", lambda one, args: (kernels.append(one.kernel), launch(one, args)))
    return kernels


def is_form(kernels, form):
    """`form` is macros without their prefix."""
    wanted = {f"ZOO_{macro}" for macro in form.split()}
    products = [kernel for kernel in kernels if kernel.name.startswith("quantized")]
    return products and all(wanted <= set(kernel.macros) for kernel in products)


# dtype, coding, rows, width, features, multiprocessors, and the form that must run
PRODUCTS = [
    (BF16, (4, 0, 0), 1, 2336, 67, 1, "TENSOR_CORES=1 QUADS=8 ROWS=1 UNROLLED=5 N=4 TOGETHER=4"),
    (BF16, (8, 20, 0), 2, 1056, 21, 132, "TENSOR_CORES=1 QUADS=4 ROWS=2 UNROLLED=3 N=4 TOGETHER=4"),
    (F16, (6, 0, 0), 19, 288, 40, 1, "TENSOR_CORES=1 QUADS=8 ROWS=16 N=4 TOGETHER=4"),
    (F16, (8, 5, 7), 7, 61, 19, 132, "TENSOR_CORES=1 QUADS=4 ROWS=8 N=1 TOGETHER=1"),
    (F32, (6, 4, 0), 5, 544, 37, 132, "TENSOR_CORES=0 QUADS=4 ROWS=4 N=4 TOGETHER=4"),
]


@pytest.mark.parametrize(("dtype", "coding", "rows", "width", "features", "multiprocessors", "form"), PRODUCTS)
def test_each_form_of_product(
    cuda, in_every_order, launched, dtype, coding, rows, width, features, multiprocessors, form
):
    use_card(cuda, multiprocessors)
    in_every_order(check_exact_product, dtype, coding, rows, width, features)
    assert is_form(launched, form)


@slow
@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("rows", [1, 2, 3, 8, 13])
@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 4), (BF16, 6), (BF16, 8), (F16, 4), (F32, 4), (F32, 8)])
def test_every_tile(cuda, dtype, bits, rows, multiprocessors):
    use_card(cuda, multiprocessors)
    check_exact_product(cuda, cuda.gpu.device, dtype, (bits, 0, 0), rows, 4128, 70)


def test_each_form_of_norm_and_epilogue(in_every_order, launched):
    with linears_coded((4, 0, 0)):
        in_every_order(cases.check_linear, BF16, 3, 96, "layer", False, 21, "silu", True, True, True)
        assert is_form(launched, "NORM=NORM_LAYER")
        launched.clear()
        in_every_order(cases.check_linear, BF16, 5, 32, "rms", True, 5, "gelu", False, True, True, cap=0.5)
        assert launched[0].name == "norm_rows" and is_form(launched, "NORM=NORM_NONE IN=Bf16")


@pytest.mark.parametrize(
    ("dtype", "coding", "batch", "head_dim", "layout", "form"),
    [(BF16, (6, 0, 0), 1, 24, "interleaved", "TOGETHER=4"), (F32, (8, 3, 16), 3, 6, "separate", "TOGETHER=1 N=1")],
)
def test_each_form_of_qkv(in_every_order, launched, dtype, coding, batch, head_dim, layout, form):
    with linears_coded(coding):
        in_every_order(cases.check_qkv, dtype, batch, 1, 5, 2, 2, head_dim, 64, "rms", layout, True, True)
    assert is_form(launched, form)


@slow
@settings(max_examples=30)
@given(coding=codings, **cards, **cases.linear | {"rows": st.sampled_from([1, 2, 4, 5, 17, 65])})
def test_linear(cuda, in_every_order, coding, multiprocessors, **case):
    use_card(cuda, multiprocessors)
    with linears_coded(coding):
        in_every_order(cases.check_linear, **case | {"features": min(case["features"], 77)})


@slow
@settings(max_examples=20)
@given(
    coding=codings,
    **cards,
    **cases.qkv | {"tokens": st.sampled_from([1, 1, 7]), "head_dim": st.sampled_from([2, 6, 8, 16])},
)
def test_qkv(cuda, in_every_order, coding, multiprocessors, **case):
    use_card(cuda, multiprocessors)
    with linears_coded(coding):
        in_every_order(cases.check_qkv, **case)


@settings(max_examples=10)
@given(st.integers(0, 40), st.integers(0, 31), st.integers(1, 5), st.integers(1, 250), st.integers(1, 50))
def test_any_part_of_a_matrix(cuda, first_row, first_column, rows, width, features):
    """Odd offsets and enough rows, so that one compiled kernel serves all."""
    coding = 8, first_row | 1, first_column | 1
    check_exact_product(cuda, cuda.gpu.device, F16, coding, rows + 4, width, features)


@pytest.mark.parametrize(("coding", "width"), [((6, 0, 4), 548), ((4, 5, 7), 61)])
def test_each_form_of_embed(in_every_order, coding, width):
    def check(backend, device):
        table, residual = random_codes((21, width), BF16, device, *coding), torch.randn(25, width).to(device)
        with ops.using(backend):
            found = ops.embed(torch.arange(25, device=device).flip(0), table, residual, first=2)
        assert torch.equal(found, torch.nn.functional.pad(table.widened(F32), (0, 0, 2, 2)).flip(0) + residual)

    in_every_order(check)


def test_each_form_of_a_long_prompt_is_widened_in_pieces(in_every_order, launched, monkeypatch):
    monkeypatch.setattr(cuda_ops, "WIDENED_AT_ONCE", 128 * 40)
    with linears_coded((8, 3, 4)):
        in_every_order(cases.check_linear, BF16, 65, 40, None, True, 136, "none", False, True, False)
    assert [kernel.name for kernel in launched[:3]] == ["widen", "widen", "epilogue"]


# Rows, width, features, experts, top_k.
@pytest.mark.parametrize(
    ("dtype", "coding", "shape"),
    [
        (BF16, (4, 0, 0), (1, 32, 96, 4, 2)),
        (F32, (4, 0, 0), (11, 7, 5, 3, 2)),  # odd sizes, and more rows to an expert than one pass takes
        pytest.param(BF16, (8, 16, 0), (21, 64, 32, 3, 2), marks=slow),
        pytest.param(F16, (6, 3, 9), (3, 140, 22, 40, 2), marks=slow),
        pytest.param(BF16, (4, 0, 0), (100, 32, 24, 3, 2), marks=slow),  # one expert at a time, some widened
    ],
)
def test_each_form_of_experts(cuda, in_every_order, dtype, coding, shape):
    use_card(cuda, 1)
    in_every_order(check_experts, dtype, coding, *shape)


def test_a_norm_folds_into_the_projection_after_it(in_every_order, launched):
    def check(backend, device):
        def run(make):
            normed = ops.norm(make.randn(6, 64, dtype=F32), make.norm("layer", 64))
            return normed, ops.linear(normed, make.linear(20, 64, True))

        with linears_coded((8, 0, 0)), backend.for_step() as folding:
            cases.compare(folding, device, F32, run)

    in_every_order(check)
    assert {kernel.name for kernel in launched} == {"quantized_projection"}


@slow
def test_a_card_without_the_tensor_core_instruction(cuda, executor):
    executor.card = Card(arch=75, multiprocessors=40)
    check_exact_product(cuda, "cpu", F16, (4, 0, 0), 5, 64, 9)
    assert is_form(executor.launched, "TENSOR_CORES=0")


@slow
@pytest.mark.parametrize(("dtype", "rows"), [(BF16, 2), (BF16, 4), (BF16, 16), (F32, 4)])
def test_a_row_that_is_not_finite_spoils_no_other(cuda, dtype, rows):
    weight, x = random_codes((9, 96), dtype, cuda.gpu.device, 4), torch.randn(rows, 96).to(cuda.gpu.device, dtype)
    with ops.using(cuda):
        expected = ops.linear(x, ops.Linear(weight))
        x[0, 3], x[0, 95] = torch.nan, torch.inf
        found = ops.linear(x, ops.Linear(weight))
    assert found[0].isnan().all() and torch.equal(found[1:], expected[1:])


def test_codes_that_are_not_aligned_are_refused(cuda):
    weight = random_codes((16, 32), F32, cuda.gpu.device, 4)
    shifted = weight.words.new_zeros(weight.words.numel() + 1)[1:].view(weight.words.shape)
    with ops.using(cuda), pytest.raises(KernelError, match="multiple of 4 bytes"):
        ops.linear(torch.ones(1, 32, device=cuda.gpu.device), ops.Linear(weight.but(words=shifted)))


def test_codes_past_two_to_the_31_words(cuda):
    def sparse(dtype, *shape):
        if device.type == "cuda":
            return torch.zeros(shape, dtype=dtype, device=device)
        memory = mmap.mmap(-1, dtype.itemsize * torch.Size(shape).numel(), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    device, panels = cuda.gpu.device, 2**23 + 1
    last = random_codes((PANEL, 61), F16, device, 8)
    words, scales = sparse(torch.uint8, panels, *last.words.shape[1:]), sparse(F16, panels, *last.scales.shape[1:])
    words[-1:], scales[-1:] = last.words, last.scales
    far = Quantized(words, scales, (PANEL - 1, 61), F16, (panels - 1) * PANEL + 1)
    x = torch.randn(7, 61).to(device, F16)
    with ops.using(cuda):
        found = ops.linear(x, ops.Linear(far))
    cases.assert_matches(found, (x.float() @ last.widened(F32)[1:].t()).cpu(), F32)

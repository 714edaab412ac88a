"""The CPU's attention without a cache against float64, on every instruction set that this machine has."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zoo.errors import InputError
from zoo.ops.cpu import CpuBackend
from zoo.ops.diffusion import CpuOps, DiffusionOps
from zoo.ops.training import Kernels
from zoo.ops.training.cpu import CpuKernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REFERENCE = DiffusionOps(Kernels())
LAYOUTS = {
    "dense": lambda x: x,
    "fused": lambda x: torch.stack([x * math.nan, x, x * math.nan], 2)[:, :, 1],
    "padded heads": lambda x: torch.cat([x * math.nan, x], 3)[..., x.shape[3] :],
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "one for the batch": lambda x: x[:1].expand_as(x),
    "one for all heads": lambda x: x[:, :, :1].expand_as(x),
}
BIASES = {
    "full": lambda b, h, q, k: torch.randn(b, h, q, k),
    "by head": lambda b, h, q, k: torch.randn(h, q, k),
    "by key": lambda b, h, q, k: torch.randn(b, 1, 1, k),
    "by query": lambda b, h, q, k: torch.randn(q, 1),
    "scalar": lambda b, h, q, k: torch.randn(()),
    "expanded": lambda b, h, q, k: torch.randn(1, 1, q, k).expand(b, h, q, k),
    "transposed": lambda b, h, q, k: torch.randn(b, 1, k, q).mT,
    "holes": lambda b, h, q, k: torch.randn(b, 1, q, k).masked_fill(torch.rand(b, 1, q, k) < 0.5, -math.inf),
}


def ops_with(isa, threads=2, library=False):
    torch.set_num_threads(threads)
    backend = CpuBackend(isa)
    backend.library_dtypes = set(DTYPES) if library else set()
    return CpuOps(CpuKernels(backend))


def operands(batch=2, heads=2, queries=29, keys=101, dim=10, dtype=torch.float32):
    return [torch.randn(batch, tokens, heads, dim).to(dtype) for tokens in (queries, keys, keys)]


def exact(query, key, value, scale, bias=None, causal=False):
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double(), key.double()) * scale
    if causal:
        bias = torch.full(scores.shape[2:], -math.inf).triu(1)
    scores = scores if bias is None else scores + bias.double()
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value.double())


def check(ops, query, key, value, scale, bias=None, causal=False):
    args = query, key, value, scale, bias, causal
    out, expected = ops.attention(*args), exact(*args)
    assert out.shape == expected.shape and out.dtype == query.dtype and out.is_contiguous()
    by_torch = REFERENCE.attention(query, key, value, scale, None if bias is None else torch.atleast_2d(bias), causal)
    error, torchs = ((x - expected).norm() for x in (out, by_torch))
    assert error <= 1.5 * torchs + 1e-6 * expected.norm()
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        ((2, 2, 130, 200, 40), False),
        ((1, 1, 801, 77, 8), False),  # more queries than a thread takes at once
        ((1, 1, 25, 97, 512), False),
        ((1, 3, 77, 77, 64), True),
        ((1, 1, 210, 199, 7), True),
        ((2, 1, 97, 200, 6), True),
        ((3, 2, 1, 1, 1), False),
    ],
)
def test_shapes_give_the_same_on_any_team(isa, dtype, shape, causal):
    args = *map(LAYOUTS["fused"], operands(*shape, dtype)), shape[-1] ** -0.5, None, causal
    assert torch.equal(check(ops_with(isa, 1), *args), ops_with(isa, 3).attention(*args))


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 110), st.integers(1, 210), st.integers(1, 50)),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    mask=st.sampled_from([None, None, "causal", "causal", *BIASES]),
    scale=st.sampled_from([0.2, 1.0, -0.3, 0.0]),
    threads=st.sampled_from([1, 3]),
)
def test_any_case(isa, shape, dtype, layouts, mask, scale, threads):
    torch.manual_seed(0)
    qkv = [LAYOUTS[layout](x) for layout, x in zip(layouts, operands(*shape, dtype), strict=True)]
    bias = BIASES[mask](*shape[:4]).to(dtype) if mask in BIASES else None
    causal = mask == "causal"
    # torch scales its causal mask too, so it can be compared with only at a positive scale.
    check(ops_with(isa, threads), *qkv, abs(scale) + 0.1 if causal else scale, bias, causal)


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("form", BIASES)
def test_forms_of_bias(isa, form, library):
    check(ops_with(isa, 1, library), *operands(), 0.3, BIASES[form](2, 2, 29, 101))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", BIASES)
def test_each_layout_with_each_bias(isa, dtype, layout, form):
    qkv = map(LAYOUTS[layout], operands(2, 3, 53, 197, 40, dtype))
    check(ops_with(isa, 3), *qkv, 0.2, BIASES[form](2, 3, 53, 197).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [30.0, 1e12])
def test_large_scores(isa, dtype, scale):
    check(ops_with(isa), *operands(keys=300, dtype=dtype), scale)


@pytest.mark.parametrize("dtype", DTYPES)
def test_hidden_keys_have_no_weight(isa, dtype):
    query, key, value = operands(keys=300, dtype=dtype)
    value[:, :200] = torch.finfo(dtype).max / 1024
    for hidden in (-math.inf, torch.finfo(dtype).min):
        bias = torch.zeros(300, dtype=dtype).masked_fill(torch.arange(300) < 200, hidden)
        check(ops_with(isa), query, key, value, 0.3, bias)


def test_queries_that_see_nothing(isa):
    query, key, value = operands()
    bias = torch.zeros(29, 101)
    bias[3], bias[4] = -math.inf, torch.finfo(torch.float32).min
    out = check(ops_with(isa), query, key, value, 0.3, bias)
    assert not out[:, 3].any()
    torch.testing.assert_close(out[:, 4], value.mean(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("operand", range(4))
def test_nan_reaches_what_depends_on_it(isa, dtype, operand):
    *qkv, bias = tensors = *operands(dtype=dtype), torch.zeros(2, 2, 29, 101)
    tensors[operand][1, 1, 0, 2] = math.nan
    assert torch.equal(ops_with(isa).attention(*qkv, 0.3, bias).isnan(), exact(*qkv, 0.3, bias).isnan())


@pytest.mark.parametrize("size", ["batch", "heads", "queries", "keys", "dim"])
def test_empty_inputs(isa, size):
    qkv = operands(**{size: 0})
    assert torch.equal(ops_with(isa).attention(*qkv, 0.3), torch.zeros_like(qkv[0]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wanted", [(0, 1, 2), (2,), (3,)])
def test_gradients_are_rounded_once_even_under_autocast(dtype, wanted):
    tensors, grad = [*operands(dtype=dtype), torch.randn(29, 101).to(dtype)], operands(dtype=dtype)[0]
    leaves = [tensors[i].requires_grad_() for i in wanted]
    with torch.autocast("cpu", torch.bfloat16):
        out = ops_with("portable").attention(*tensors[:3], 0.3, tensors[3])
    expected = exact(*tensors[:3], 0.3, tensors[3])
    torch.testing.assert_close(out, expected.to(dtype))
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, grad.to(x.dtype)) for x in (out, expected)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"query": torch.zeros(2, 29, 20)}, "batch, tokens, heads"),
        ({"query": torch.zeros(2, 29, 2, 10, dtype=torch.float64)}, "not torch.float64"),
        ({"query": torch.zeros(2, 29, 2, 10, device="meta")}, "the query .* on meta"),
        ({"key": torch.zeros(2, 101, 1, 10)}, "the key"),
        ({"key": torch.zeros(2, 101, 2, 20)[..., ::2]}, "the key to be dense"),
        ({"value": torch.zeros(2, 100, 2, 10)}, "the value"),
        ({"value": torch.zeros(2, 101, 2, 10, dtype=torch.bfloat16)}, "the value .* torch.bfloat16"),
        ({"bias": torch.zeros(29, 100)}, "broadcast"),
        ({"bias": torch.zeros(1, 1, 1, 1, 101)}, "broadcast"),
        ({"bias": torch.zeros(101, dtype=torch.bool)}, "torch.bool"),
        ({"bias": torch.zeros(101, device="meta")}, "on meta"),
        ({"bias": torch.zeros(101), "causal": True}, "not both"),
    ],
)
def test_bad_input(change, cause):
    good = dict(zip(("query", "key", "value"), operands(), strict=True))
    with pytest.raises(InputError, match=cause):
        ops_with("portable").attention(**good | change, scale=0.3)


@pytest.mark.parametrize("operand", range(4))
def test_a_tensor_whose_memory_was_freed(operand):
    *qkv, bias = tensors = *map(LAYOUTS["heads first"], operands()), torch.zeros(101, dtype=torch.float16)
    tensors[operand].untyped_storage().resize_(0)
    with pytest.raises(InputError, match="is empty"):
        ops_with("portable").attention(*qkv, 0.3, bias)

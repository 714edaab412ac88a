"""The CPU's ops for encoders against float64, on every instruction set that this machine has."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import assert_close
from tests.ops.test_attend import REFERENCE, ops_with
from zoo.errors import InputError
from zoo.ops import Linear
from zoo.ops.diffusion import Packing
from zoo.ops.training import Dropout


def exact(qkv, lengths, causal, dropout):
    """Sequence by sequence. The dropout mask's rows are [batch, heads, longest]."""
    heads, longest, results = qkv[0].shape[2], max(lengths), []
    kept = dropout(torch.ones(len(lengths), heads, longest, longest))
    for mask, query, key, value in zip(kept, *(x[0].double().split(lengths) for x in qkv), strict=True):
        scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
        scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1) * mask[:, : len(key), : len(key)], value))
    return torch.cat(results)[None].float()


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 130), min_size=1, max_size=4).filter(any),
    dim=st.sampled_from([5, 16, 40]),
    causal=st.booleans(),
    rate=st.sampled_from([0.0, 0.3]),
)
def test_packed_attention(isa, lengths, dim, causal, rate):
    packing = Packing(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])
    whole, grad = torch.randn(1, sum(lengths), 3, 2, dim, requires_grad=True), torch.randn(1, sum(lengths), 2, dim)
    qkv, ops = whole.unbind(2), ops_with(isa)
    with torch.random.fork_rng():
        expected = exact(qkv, lengths, causal, Dropout.draw(rate))
    found = ops.self_attention(*qkv, 0.3, None, causal, packing, rate)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out, whole, grad)[0] for out in (found, expected)))
    with torch.no_grad():
        for each in (ops, REFERENCE):
            found = each.self_attention(*qkv, 0.3, None, causal, packing)
            assert_close(found, exact(qkv, lengths, causal, Dropout.draw(0)))


def test_a_packing_must_fit(isa):
    real, x = torch.tensor([[True, True], [True, False]]), torch.randn(1, 4, 2, 8)
    for packing in (Packing(real), Packing(real, 4)):
        with pytest.raises(InputError):
            ops_with(isa).self_attention(x, x, x, 1.0, packing=packing)


@pytest.mark.parametrize("rows", [2, 37])
@pytest.mark.parametrize("activation", ["gelu", "relu", "quick_gelu"])
def test_the_activation_in_a_products_epilogue(isa, rows, activation):
    x, linear = torch.randn(rows, 20), Linear(torch.randn(43, 20), torch.randn(43))
    assert_close(ops_with(isa).activated(x, linear, activation), REFERENCE.activated(x, linear, activation))


def test_gelu_is_as_exact_as_float32(isa):
    x = torch.cat([torch.linspace(-9, 9, 4001), torch.tensor([-1e30, 1e30, torch.nan])])[:, None]
    found = ops_with(isa).activated(x, Linear(torch.ones(1, 1)), "gelu")
    torch.testing.assert_close(found.double(), F.gelu(x.double()), rtol=2e-7, atol=2e-7, equal_nan=True)

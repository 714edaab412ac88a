"""Quantized models through the CUDA kernels and graph replay, and those kernels as NVRTC compiles them."""

import copy
from types import SimpleNamespace

import pytest
import torch

from tests.cuda.quantized_cases import unwritten
from tests.cuda.test_compiler import CARDS, QUANTIZED, SHAPES, check_compiled
from tests.cuda.test_models import assert_on_cuda, generate, same_tokens
from tests.models import assert_close, fuse, left_padded, prompt, tiny
from tests.policies.test_experts import build
from zoo import ops
from zoo.ops.cuda import CudaBackend
from zoo.ops.cuda.plans import Card
from zoo.ops.quantized import Quantized

slow = pytest.mark.slow
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def quantized_pair(cuda, plain, scheme, dtype=F32):
    """A float32 model that holds the widened weights, and the quantized one."""
    plain = plain.requires_grad_(False).to(cuda.gpu.device, dtype)
    model = fuse(plain, quantize=scheme, device=cuda.gpu.device)
    coded = {name: weight for name, weight in model.named_parameters() if isinstance(weight, Quantized)}
    assert coded
    plain.float()
    for name, weight in coded.items():
        plain.get_parameter(name).copy_(weight.widened(F32))
    return plain, model


def last_graph(cuda):
    return {launch.kernel.name for launch in cuda.gpu.graphs[-1]} if hasattr(cuda.gpu, "graphs") else None


def test_decoding_replays_the_quantized_kernels(cuda):
    plain, model = quantized_pair(cuda, tiny("llama", num_hidden_layers=1), "int4")
    same_tokens(plain, model, **left_padded(3, 7, 5), max_new_tokens=4)
    assert_on_cuda(model)
    if names := last_graph(cuda):
        assert {"quantized_projection", "widen"} <= names and names.isdisjoint({"gemv", "embed", "epilogue"})
        assert cuda.gpu.replays > 2


@slow
@pytest.mark.parametrize(("family", "scheme"), [("llama", "int8"), ("gpt2", "int4"), ("mixtral", "int4")])
def test_every_batch_bucket(cuda, family, scheme):
    plain = build(family, num_hidden_layers=1) if family == "mixtral" else tiny(family, num_hidden_layers=1)
    plain, model = quantized_pair(cuda, plain, scheme)
    for batch in (1, 2, 3, 8, 9, 17):
        same_tokens(plain, model, prompt(batch, 2), max_new_tokens=3)
    ids = prompt(2, 30).to(model.device)
    assert_close(model(ids).logits, plain(ids).logits)
    assert_on_cuda(model)


@slow
@pytest.mark.parametrize(("dtype", "scheme"), [(BF16, "int4"), (F16, "int8")])
def test_half_precision_at_every_batch_bucket(cuda, dtype, scheme):
    exact, model = quantized_pair(cuda, tiny("llama", num_hidden_layers=1), scheme, dtype)
    rounded = copy.deepcopy(exact).to(dtype)
    for batch in (1, 2, 4, 8, 16, 17, 65):
        ids = prompt(batch, 2).to(model.device)
        result = generate(
            model, ids, max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        expected, plain = (each(result.sequences[:, :-1]).logits[:, 1:].float() for each in (exact, rounded))
        assert (torch.stack(result.logits, 1) - expected).norm() <= 1.5 * (plain - expected).norm()
        if names := last_graph(cuda):
            assert ("epilogue" in names, "quantized_projection" in names) == (batch > 64, batch <= 64)
    assert_on_cuda(model)


def launches_of(card, dtype, bits, shape, batch):
    """Of a layer, its experts and the head. Nothing runs, so the weights are never given any memory."""
    found, (hidden, inner, heads, kv_heads, vocab) = [], SHAPES[shape]
    gpu = SimpleNamespace(name="", card=card, device=torch.device("cpu"), launch=lambda one, _: found.append(one))

    def linear(features, width, bits=bits):
        return ops.Linear(unwritten((features, width), bits, dtype))

    dim, norm = hidden // heads, ops.Norm("rms", 0, torch.empty(hidden, dtype=dtype))
    norm = ops.Norm("layer", 0, norm.weight, norm.weight) if shape == "gpt2" else norm
    qkv = ops.QKV(*(ops.Heads(linear(n * dim, hidden), n, 0, dim) for n in (heads, kv_heads, kv_heads)))
    cache = ops.CacheView(ops.CacheLayout(1, kv_heads, dim, dtype, torch.device("cpu")), batch, 1)
    head, up = linear(vocab, hidden, max(bits, 6)), linear(inner, hidden)
    experts = (unwritten((8, *size), bits, dtype) for size in ((2 * inner, hidden), (hidden, inner)))
    with ops.using(CudaBackend(gpu)):
        x = ops.embed(torch.zeros(batch, dtype=torch.int64), head.weight)
        query = ops.qkv(x, qkv, cache, 0, norm=norm, rope=torch.empty(batch, dim))
        ops.linear(query, linear(hidden, hidden), residual=x)
        y = ops.linear(x, up, norm=norm, gate=None if shape == "gpt2" else up, dtype=dtype)
        ops.linear(y, linear(hidden, inner), residual=x)
        ops.linear(x, head, norm=norm)
        ops.experts(x, torch.empty(batch, 8), ops.Experts(*experts, "silu", 2, True))
    return [launch for launch in found if launch.kernel.name in QUANTIZED]


def kernels_in(launches):
    return sorted({launch.kernel for launch in launches}, key=repr)


@pytest.mark.parametrize("shape", ["llama-1b", "llama-8b", "llama-70b"])
def test_products_nearly_fill_an_h100_at_batch_one(shape):
    launches = [one for one in launches_of(CARDS[2], BF16, 4, shape, 1) if one.kernel.name.startswith("quantized")]
    assert len(launches) == 7 and min(one.grid[0] * one.grid[1] for one in launches) >= 128


def test_an_odd_vocabulary_keeps_the_wide_loads():
    products = [one.kernel for one in launches_of(CARDS[2], BF16, 4, "gpt2", 1) if "ZOO_BITS=6" in one.kernel.macros]
    assert {"ZOO_N=4", "ZOO_TOGETHER=4"} <= set(products[-1].macros)


def test_a_product_asks_for_its_codes_at_once_and_converts_none(tmp_path):
    check_compiled([launches_of(CARDS[2], BF16, 4, "llama-8b", 1)[3].kernel], 90, tmp_path, wide_quantized=True)


@slow
@pytest.mark.parametrize(
    ("card", "dtype", "bits", "shape", "batches"),
    [
        (CARDS[2], BF16, 4, "llama-8b", (1, 2, 4, 8, 16)),
        (CARDS[2], BF16, 8, "llama-8b", (1, 16)),
        (CARDS[2], F32, 4, "gpt2", (1, 4)),
        (CARDS[0], F16, 4, "gpt2", (1, 4)),
        (CARDS[1], BF16, 8, "llama-1b", (2,)),
        (CARDS[3], BF16, 4, "llama-70b", (1, 16)),
        (Card(75, 40), F16, 8, "llama-1b", (1, 4)),
        (Card(120, 170), F16, 4, "llama-8b", (1,)),
    ],
    ids=lambda value: f"sm_{value.arch}" if isinstance(value, Card) else str(value),
)
def test_they_compile_without_spills_and_with_wide_loads(card, dtype, bits, shape, batches, tmp_path):
    kernels = kernels_in(launch for batch in batches for launch in launches_of(card, dtype, bits, shape, batch))
    assert {kernel.name for kernel in kernels} == QUANTIZED
    check_compiled(kernels, card.arch, tmp_path, wide_quantized=True)

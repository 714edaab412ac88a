"""The kernels for a mixture of experts: on the executor, and as NVRTC compiles them."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.cuda.test_compiler import CARDS, check_compiled, disassemble
from tests.models import fuse, prompt
from tests.ops.test_experts import check_experts, check_odd_scores
from tests.policies.test_experts import build
from zoo import ops
from zoo.ops.cuda import CudaBackend, compiler

slow = pytest.mark.slow


# Rows, width, features, experts, top_k, normalizes.
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, (1, 16, 264, 8, 2, True)),  # several warps share an expert
        (torch.float32, (11, 7, 5, 3, 2, False)),  # odd sizes, and more rows to an expert than one pass takes
        pytest.param(torch.float16, (3, 1032, 8, 40, 34, True), marks=slow),  # more choices than lanes
        pytest.param(torch.bfloat16, (2, 8, 8, 300, 2, False), marks=slow),  # more experts than threads
        pytest.param(torch.bfloat16, (40, 8, 8, 3, 2, True), marks=slow),  # the library's products
    ],
)
def test_experts(in_every_order, dtype, shape):
    in_every_order(check_experts, dtype, *shape, adds=shape[-1])


@slow
def test_nan_infinite_and_equal_scores(in_every_order):
    in_every_order(check_odd_scores)


@slow
def test_a_large_batch_routes_inside_the_graph(cuda, executor):
    plain = build("mixtral", num_hidden_layers=1, num_experts=2)
    model, ids = fuse(plain), prompt(17, 2)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, plain)))
    names = [launch.kernel.name for launch in executor.graphs[-1]]
    assert executor.replays > 1 and names[names.index("route") :][:3] == ["route", "experts_up", "experts_down"]


def expert_kernels(card, dtype, shapes=((4096, 14336, 2), (2048, 768, 8)), batches=(1, 8)):
    """Of Mixtral 8x7B and Qwen3-30B-A3B. Nothing runs, so the weights are never given any memory."""
    found = set()
    gpu = SimpleNamespace(name="", card=card, device=torch.device("cpu"), launch=lambda one, _: found.add(one.kernel))
    for width, features, top_k in shapes:
        weights = (torch.empty(top_k, *shape, dtype=dtype) for shape in ((2 * features, width), (width, features)))
        experts = ops.Experts(*weights, "silu", top_k, True)
        with ops.using(CudaBackend(gpu)):
            for batch in batches:
                ops.experts(torch.empty(batch, width), torch.empty(batch, top_k), experts)
    return sorted(found, key=repr)


@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        (CARDS[2], torch.bfloat16),
        *(pytest.param(*case, marks=slow) for case in ((CARDS[0], torch.float16), (CARDS[3], torch.float32))),
    ],
)
def test_they_compile_without_spills_and_with_wide_loads(card, dtype, tmp_path):
    kernels = expert_kernels(card, dtype)
    assert {kernel.name for kernel in kernels} == {"route", "experts_up", "experts_down"}
    check_compiled(kernels, card.arch, tmp_path)
    for kernel in (kernels[0], kernels[-2]):
        code = disassemble(compiler.compile_kernel(kernel, card.arch)[0], tmp_path)
        streamed = re.findall(r"LDG\S*\.NA\S*", code)
        assert streamed and all(".128" in load for load in streamed) and not re.search(r"\b(LDL|STL)\b", code), kernel

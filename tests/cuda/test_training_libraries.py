"""What training on a GPU leaves to flash-attn, SDPA and cuBLAS."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.cuda.flash_double import flash_attn_varlen_func
from tests.ops import training_cases as cases
from zoo import ops
from zoo.errors import ZooWarning
from zoo.ops import training
from zoo.ops.training import cuda as cuda_kernels
from zoo.ops.training import flash

BF16, F16 = torch.bfloat16, torch.float16
# A letter is a token, a dot is padding, and a capital or a comma begins a document.
LAYOUTS = {
    "plain": ["aaaaaaa", "aaaaaaa"],
    "packed": ["aaAaaaA", "aAaaaaa"],
    "left": ["...aaaa", "aaaaaaa", "......."],
    "packed and left": [".aaAaa,", "a,..aAa"],
    "right": ["aa.....", "aaaaaaa", ".aaaaa."],
    "packed and right": ["aa.Aaaa", "aaaAaa."],
}


def sequences_of(layout, device):
    def marks(characters):
        marked = torch.tensor([[c in characters for c in row] for row in layout], device=device)
        return marked if marked.any() else None

    padding = marks(".,")
    return training.Sequences.of(len(layout), len(layout[0]), None if padding is None else ~padding, marks("A,"))


def operands(make, layout, alibi=False, dim=16):
    qkv = make.leaf(len("".join(layout)), 10, dim).split([6, 2, 2], 1)
    slopes = (torch.rand(6) / 2).to(make.device) if alibi else None
    return *qkv, ops.Scoring(0.2, slopes), sequences_of(layout, make.device)


def attend(kernels, layout=LAYOUTS["plain"], dtype=BF16, **options):
    def run(kernels, make):
        return [kernels.attention(*operands(make, layout, **options), training.NO_DROPOUT)]

    cases.compare(kernels, kernels.device, dtype, run)


@pytest.mark.parametrize("alibi", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_on_flash_attn(kernels, install, name, alibi):
    calls = install()
    attend(kernels, LAYOUTS[name], F16, alibi=alibi)
    calls.clear()
    attend(kernels, LAYOUTS[name], F16, alibi=alibi)
    tails = [] if alibi else [True, False]
    assert [call["causal"] for call in calls] == (tails if "right" in name else [True])


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_real_flash_attn(kernels, on_gpu, name):
    if not on_gpu or kernels.flash_attention.flash is None:
        pytest.skip("needs a GPU and flash-attn")
    for alibi in (False, True):
        attend(kernels, LAYOUTS[name], alibi=alibi)


@settings(max_examples=100)
@given(st.lists(st.text("aaA..,", min_size=5, max_size=5), min_size=1, max_size=2))
def test_any_layout(kernels, install, layout):
    install()
    attend(kernels, layout, F16)


@pytest.mark.parametrize("case", [{"dtype": torch.float32}, {"dim": 12}, {"layout": ["aa.aa"]}, {"layout": ["..."]}])
def test_what_flash_attn_cannot_do_goes_to_sdpa(kernels, install, case):
    calls = install()
    attend(kernels, **case)
    assert not calls


def test_the_documents_are_found_once_a_call(kernels, install):
    install()
    attend(kernels)
    arguments = operands(cases.Leaves(BF16, kernels.device, False), LAYOUTS["right"])
    with mock.patch.object(flash, "_documents", wraps=flash._documents) as finding:
        for _ in range(3):
            kernels.attention(*arguments, training.NO_DROPOUT)
    assert finding.call_count == 1


def wrong_gradient(q, k, v, **options):
    return flash_attn_varlen_func(q, 2 * k - k.detach(), v, **options)


def always_causal(*qkv, causal, **options):
    return flash_attn_varlen_func(*qkv, causal=True, **options)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(wrong_gradient, "gradient differs"), (always_causal, "result differs"), (lambda q, k, v: q, "unexpected")],
)
def test_a_faulty_flash_attn_gives_one_warning(kernels, install, function, reason):
    install(function)
    with pytest.warns(ZooWarning, match=f"Training runs on SDPA.*{reason}") as caught:
        attend(kernels)
        attend(kernels, alibi=True)
    assert len(caught) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_probe_disturbs_neither_dropout_nor_recomputation(kernels, install, reentrant):
    calls, results = install(), []
    for wrap in (lambda function, x: checkpoint(function, x, use_reentrant=reentrant), lambda function, x: function(x)):
        torch.manual_seed(0)
        make = cases.Leaves(BF16, kernels.device, False)
        query, *others = operands(make, LAYOUTS["right"])
        out = wrap(lambda x, others=others: kernels.attention(x, *others, training.Dropout(0.5, 0)), query)
        out.float().square().sum().backward()
        results.append([out, make.leaves[0].grad, torch.rand(3, device=kernels.device)])
    torch.testing.assert_close(*results)
    assert calls[-1]["dropout_p"] == 0.5


def test_the_probe_runs_in_inference_mode(kernels, install):
    calls, arguments = install(), operands(cases.Leaves(BF16, kernels.device, False), LAYOUTS["plain"])
    with torch.inference_mode():
        kernels.attention(*arguments, training.NO_DROPOUT)
    assert calls[-1]["cu_seqlens_q"].tolist() == [0, 7, 14]


@pytest.mark.parametrize(("name", "takes_groups", "kv_heads"), [("plain", 1, 2), ("plain", 0, 6), ("left", 1, 6)])
def test_sdpa_gets_grouped_heads_only_where_it_is_fast(kernels, monkeypatch, name, takes_groups, kv_heads):
    kernels.flash_attention.flash = None
    monkeypatch.setattr(cuda_kernels, "can_use_flash_attention", lambda parameters: takes_groups)
    functional = torch.nn.functional
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as sdpa:
        attend(kernels, LAYOUTS[name])
    assert sdpa.call_args.args[1].shape[1] == kv_heads


@contextlib.contextmanager
def cublas_double(accumulates):
    """Gives torch's products the `out_dtype` that they have on a GPU. `accumulates` is None if that is refused."""
    mm, addmm, calls = torch.mm, torch.addmm, set()

    def wide_mm(a, b, out_dtype=None, *, out):
        calls.add(out_dtype and "mm")
        return mm(a.to(out.dtype), b.to(out.dtype), out=out) if out_dtype else mm(a, b, out=out)

    def wide_addmm(c, a, b, out_dtype=None, *, out):
        if not out_dtype:
            return addmm(c, a, b, out=out)
        if accumulates is None:
            raise RuntimeError("self and mat2 must have the same dtype")
        calls.add("addmm")
        return addmm(c, a.float(), b.float(), beta=accumulates, out=out)

    with mock.patch.multiple(torch, mm=wide_mm, addmm=wide_addmm):
        yield calls


@pytest.mark.parametrize(("accumulates", "used"), [(1, {"mm", "addmm"}), (0, {"mm"}), (None, {"mm"})])
def test_float32_products_are_used_only_where_they_work(kernels, executor, accumulates, used):
    with cublas_double(accumulates) as calls:
        assert (kernels.widens(BF16, False), kernels.widens(BF16, True)) == (True, "addmm" in used)
        calls.clear()
        cases.check_cross_entropy(kernels, "cpu", BF16, True, 17, 32, 101, True, 7, 1.0)
    assert calls - {None} == used


@pytest.mark.parametrize("transposed", [False, True])
def test_weight_gradients_on_this_torch(kernels, transposed):
    cases.check_project(kernels, kernels.device, BF16, True, 33, 64, [16, 31], True, transposed)

"""Prompts on flash-attn, against its double."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cuda.flash_double import flash_attn_varlen_func
from tests.models import assert_fused, fuse, left_padded, tiny
from tests.ops import kernel_cases as cases
from zoo import ops
from zoo.errors import ZooWarning
from zoo.ops.cuda.prefill import PromptAttention


def attend(
    cuda, dtype=torch.bfloat16, pads=(0, 3), past=0, group=2, dim=16, alibi=False, window=0, average=False, hole=False
):
    def run(make):
        cache = make.cache(len(pads), 9, past, 2, dim)
        real = torch.arange(past + 10) >= torch.tensor(pads)[:, None]
        real[0, past + 4] &= not hole
        if not real.all():
            cache.point_at(cache.storage, past, (real.cumsum(1) * real - 1).int().to(make.device))
        slopes = (torch.rand(2 * group) / 2).to(make.device) if alibi else None
        scoring = ops.Scoring(0.4, slopes, window, average)
        return [ops.attention(make.randn(len(pads) * 9, 2 * group * dim), scoring, cache, 1) for _ in range(2)]

    cases.compare(cuda, cuda.gpu.device, dtype, run)


SHAPES = {
    "dtype": st.sampled_from([torch.bfloat16, torch.float16]),
    "pads": st.lists(st.integers(0, 8), min_size=1, max_size=3),
    "past": st.sampled_from([0, 6]),
    "group": st.sampled_from([1, 3]),
    "alibi": st.booleans(),
    "window": st.sampled_from([0, 1, 4]),
    "average": st.booleans(),
}


@given(**SHAPES)
def test_flash_attention_equals_the_reference(cuda, install, **case):
    calls, cuda.prompt_attention = install(), PromptAttention(90)
    attend(cuda, **case)
    assert len(calls) == 2


@given(**SHAPES)
def test_the_real_flash_attn(cuda, on_gpu, **case):
    if not on_gpu or cuda.prompt_attention.flash is None:
        pytest.skip("needs a GPU and flash-attn")
    attend(cuda, **case)


@pytest.mark.parametrize(
    "case", [{"dtype": torch.float32}, {"dim": 12}, {"dim": 264}, {"hole": True}, {"pads": (0, 9)}]
)
def test_what_flash_attn_cannot_do_goes_to_sdpa(cuda, install, case):
    calls = install()
    attend(cuda, **case)
    assert not calls


def test_an_old_card_never_tries_it(cuda, install):
    calls, cuda.prompt_attention = install(), PromptAttention(75)
    attend(cuda)
    assert not calls


def without_alibi(*args, alibi_slopes, **kwargs):
    return flash_attn_varlen_func(*args, **kwargs)


def test_each_new_feature_is_compared_with_sdpa_once(cuda, install):
    calls = install(without_alibi)
    attend(cuda)
    with pytest.warns(ZooWarning, match="differs from SDPA") as caught:
        attend(cuda, alibi=True)
        attend(cuda)
    assert (len(calls), len(caught)) == (3, 1)


def test_an_older_signature_or_a_broken_build(cuda, install, monkeypatch, tmp_path):
    install(lambda q, k, v: None)
    with pytest.warns(ZooWarning, match="unexpected keyword"):
        attend(cuda)
    monkeypatch.delitem(sys.modules, "flash_attn")
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    cuda.prompt_attention = PromptAttention(90)
    with pytest.warns(ZooWarning, match="undefined symbol"):
        attend(cuda)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_in_a_model(cuda, install, family):
    calls, exact = install(), tiny(family).to(cuda.gpu.device).requires_grad_(False)
    inputs = {name: value.to(exact.device) for name, value in left_padded(4, 20).items()}
    model, expected = fuse(exact, dtype=torch.float16, device=exact.device), exact(**inputs).logits
    calls.clear()
    error, plain_error = ((m(**inputs).logits - expected)[1].abs().mean() for m in (model, exact.half()))
    assert error <= 1.5 * plain_error
    assert [call["cu_seqlens_k"].tolist() for call in calls] == [[0, 4, 24]] * 2
    assert_fused(model)

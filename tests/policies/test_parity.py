"""Each architecture, over its config space, against transformers."""

import copy

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import zoo
from tests.models import (
    FAMILIES,
    HALVES,
    VARIANTS,
    assert_close,
    assert_fused,
    assert_same_tokens,
    check_half_precision,
    fuse,
    left_padded,
    load_real,
    pair,
    prompt,
    step_logits,
    tiny,
)
from zoo.policies.bloom import alibi_slopes


def check_variant(variant, **overrides):
    plain, model = pair(variant, **overrides)
    # Short prompts first: with dynamic RoPE the plain model remembers the longest that it has seen.
    assert_same_tokens(plain, model, **left_padded(3, 10))
    for inputs in ({"input_ids": prompt(1, 30)}, left_padded(3, 40)):
        assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert_fused(model)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_space(variant):
    check_variant(variant)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_back_end(family, target):
    assert zoo.report(check_variant(family)).backend == target


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision(family, dtype, target):
    check_half_precision(tiny(family), dtype, prompt(3, 40), prefix=30)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_config_space_on_every_back_end_and_dtype(variant, target):
    check_variant(variant)
    for dtype in HALVES:
        check_half_precision(tiny(variant), dtype, prompt(6, 16), prefix=10)


@settings(max_examples=15)
@given(
    family=st.sampled_from(FAMILIES),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 4),
    half_head=st.integers(1, 20),
    inner=st.integers(1, 90),
)
def test_any_sizes(family, kv_heads, group, half_head, inner):
    torch.manual_seed(0)
    heads = kv_heads * group
    width = heads * 2 * half_head + 2 * heads
    sizes = {
        "gpt2": {"n_embd": width, "n_head": heads, "n_inner": inner},
        "bloom": {"hidden_size": width, "n_head": heads},
        "opt": {"hidden_size": width, "num_attention_heads": heads, "ffn_dim": inner},
        "llama": {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        | {"head_dim": 2 * half_head, "intermediate_size": inner},
    }
    check_variant(family, **sizes[family])


@pytest.mark.parametrize("heads", [1, 2, 3, 6, 12, 16, 20, 32, 112])
def test_alibi_slopes(heads):
    expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(torch.tensor(alibi_slopes(heads)), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_needs_no_setting(family):
    (plain, model), ids = pair(family), prompt(1, 1200)
    assert_close(model(ids).logits, plain(ids).logits)
    assert_fused(model)


@pytest.mark.parametrize("variant", [*FAMILIES, "llama-dynamic", "llama-longrope"])
def test_calls_leave_nothing_behind(variant):
    plain, model = pair(variant)
    for shape in ((1, 300), (1, 1), (5, 20), (2, 17)):
        assert_same_tokens(copy.deepcopy(plain), model, prompt(*shape))
    assert_fused(model)


TASKS = [hf.AutoModel, hf.AutoModelForSequenceClassification, hf.AutoModelForQuestionAnswering]


@pytest.mark.parametrize("auto", TASKS, ids=lambda auto: auto.__name__)
@pytest.mark.parametrize("family", FAMILIES)
def test_base_models_and_task_heads(family, auto):
    (plain, model), inputs = pair(family, auto), left_padded(4, 9)
    found, expected = model(**inputs), plain(**inputs)
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    assert_close(found[0], expected[0])
    assert_fused(model)


def test_gpt2_double_heads_with_token_types():
    plain, model = pair("gpt2", hf.GPT2DoubleHeadsModel)
    inputs = {"input_ids": prompt(2, 3, 7), "token_type_ids": prompt(2, 3, 7), "attention_mask": torch.ones(2, 3, 7)}
    inputs["attention_mask"][0, 1, 5:] = 0
    found, expected = model(**inputs), plain(**inputs)
    assert_close(found.logits, expected.logits)
    assert_close(found.mc_logits, expected.mc_logits)
    assert_fused(model)


REAL = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def check_real(name, prompt_tokens=None):
    plain, ids = load_real(name)
    model = fuse(plain)
    assert_close(step_logits(model, ids, prefix=30), plain(ids).logits)
    assert_same_tokens(plain, model, ids[:, :prompt_tokens], max_new_tokens=24, pad_token_id=0)
    assert_fused(model)
    for dtype in HALVES:
        check_half_precision(plain, dtype, ids, prefix=30)


def test_a_real_model():
    check_real(REAL[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_models_on_every_back_end(name, target):
    check_real(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "EleutherAI/gpt-neo-125m"])
def test_more_real_models(name):
    check_real(name, prompt_tokens=30)  # after the whole text, Pythia's two best tokens tie even in float64

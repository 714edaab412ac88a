import copy
import functools

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import zoo
from tests import diffusion, encoders
from tests.conformance import assert_all_fused, build
from tests.models import assert_fused, fuse, pair, prompt, tiny
from tests.profiling.closed_form import block_flops, forward_flops, head_flops
from tests.training.runs import assert_trains_fused, lora, steady

FAMILIES = ["gpt2", "llama"]
shared_pair = functools.cache(pair)


def measure(subject, call, *args, **kwargs):
    with zoo.profile(subject, trace=False) as found:
        result = call(*args, **kwargs)
    return found, result


def flops_by_module(found):
    """Without RoPE's table, whose angles some releases of transformers make by a product, and zoo does not."""
    return {path: cost.flops for path, cost in found.modules.items() if not path.endswith("rotary_emb")}


def by_torch(call, *args, **kwargs):
    """Its counter has no formula for the CPU's attention kernel."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call(*args, **kwargs)
    return counter.get_total_flops()


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=5)
@given(batch=st.integers(1, 3), tokens=st.integers(1, 70), inference_mode=st.booleans())
def test_a_forward_pass_has_the_closed_form(family, batch, tokens, inference_mode):
    (plain, fused), ids = shared_pair(family), prompt(batch, tokens)
    counts = []
    for model in (plain, fused):
        with torch.inference_mode(inference_mode):
            found, output = measure(model, model, ids)
            assert torch.equal(output.logits, model(ids).logits)
        assert found.flops == pytest.approx(forward_flops(model.config, batch, tokens), rel=0.02)
        assert found.parameters == plain.num_parameters()
        counts.append(flops_by_module(found))
    leaves = [path for path, module in plain.named_modules() if hasattr(module, "weight") or path.endswith("attn")]
    assert [counts[1][path] for path in leaves] == [counts[0][path] for path in leaves]
    assert_fused(fused)


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_are_counted_at_each_length(family, target):
    (plain, fused), ids, options = pair(family), prompt(2, 6), {"max_new_tokens": 9, "do_sample": False}
    config, expected_tokens = plain.config, fused.generate(ids, **options)  # records the step before the profile
    expected = config.num_hidden_layers * block_flops(config, 2, 6) + head_flops(config, 2)
    expected += sum(forward_flops(config, 2, 1, past) for past in range(6, 14))
    for model in (plain, fused):
        found, tokens = measure(model, model.generate, ids, **options)
        assert found.flops == pytest.approx(expected, rel=0.002) and torch.equal(tokens, expected_tokens)
        assert found.modules["lm_head"].flops == 9 * head_flops(config, 2)
    assert_fused(fused)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_plain_training_has_the_closed_form(family, attention):
    model, ids = steady(family, attn_implementation=attention), prompt(2, 64)
    found, _ = measure(model, lambda: model(ids, labels=ids).loss.backward())
    once = forward_flops(model.config, 2, 64)
    assert found.phases["forward"].flops == pytest.approx(once, rel=0.02)
    assert found.phases["backward"].flops == pytest.approx(2 * once, rel=0.02)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_training_has_the_closed_form_in_each_module(family, dtype, target):
    plain, ids = steady(family), prompt(2, 64)
    engine, twin = (zoo.init_training(copy.deepcopy(plain), dtype=dtype, verify=False) for _ in range(2))
    batch = {"input_ids": ids, "labels": ids}
    found, result = measure(engine, engine.train_step, batch)
    assert found.flops == pytest.approx(3 * forward_flops(plain.config, 2, 64), rel=0.02)
    assert result == twin.train_step(batch)
    torch.testing.assert_close(engine.full_state_dict(), twin.full_state_dict(), rtol=0, atol=0)
    expected, _ = measure(plain, lambda: plain(**batch).loss.backward())
    assert flops_by_module(found) == pytest.approx(flops_by_module(expected), rel=0.02)
    assert list(found.phases) == ["forward", "backward", "optimizer", "other"]
    assert_trains_fused(engine)


def test_recomputation_counts_as_it_runs():
    engine, ids = zoo.init_training(steady(), activation_checkpointing="full", verify=False), prompt(2, 64)
    found, _ = measure(engine, engine.train_step, {"input_ids": ids, "labels": ids})
    config = engine.module.config
    last_product = 2 * ids.numel() * config.hidden_size * config.intermediate_size  # which nothing needs again
    assert found.modules["model.layers.1"].flops == 4 * block_flops(config, 2, 64) - last_product
    assert found.modules["model.layers.1.mlp.down_proj"].flops == 3 * last_product
    assert_trains_fused(engine)


def test_frozen_weights_get_no_gradient_and_adapters_count():
    plain, ids = lora(steady()), prompt(2, 64)
    engine, batch = zoo.init_training(copy.deepcopy(plain), verify=False), {"input_ids": ids, "labels": ids}
    found, _ = measure(engine, engine.train_step, batch)
    assert found.flops == pytest.approx(by_torch(lambda: plain(**batch).loss.backward()), rel=0.02)
    assert found.modules["base_model.model.model.layers.1.mlp.up_proj.lora_A"].flops == 6 * 128 * 48 * 4
    assert_trains_fused(engine)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"offload": "disk"}], ids=["quantized", "offloaded"])
def test_other_ways_to_hold_weights(options, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    plain, ids = tiny(hidden_size=96, intermediate_size=64), prompt(2, 9)
    model = fuse(plain, **options)
    found, output = measure(model, model, ids)
    assert found.flops == forward_flops(plain.config, 2, 9) and torch.equal(output.logits, model(ids).logits)
    assert found.parameters == plain.num_parameters() and found.memory["weights"] < 2 * found.parameters
    assert found.modules["model.embed_tokens"].flops == 0
    assert_fused(model)


@pytest.mark.parametrize("case", ["mixtral", "t5"])
def test_other_decoders_match_their_original(case):
    plain = build(case).requires_grad_(False)
    fused, ids = fuse(plain), prompt(2, 9)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if case == "t5" else {})
    (found, _), (expected, _) = (measure(model, model, **inputs) for model in (fused, plain))
    assert flops_by_module(found) == pytest.approx(flops_by_module(expected), rel=0.02, abs=200)
    assert_all_fused(fused)


def test_a_unet_matches_torchs_counter():
    (plain, fused), inputs = diffusion.pair("unet"), diffusion.inputs_for("unet")
    with torch.no_grad():
        (found, output), (expected, _) = (measure(model, model, **inputs) for model in (fused, plain))
        assert found.flops == expected.flops == by_torch(plain, **inputs)
        assert torch.equal(output.sample, fused(**inputs).sample)
    assert flops_by_module(found) == flops_by_module(expected)
    diffusion.assert_fused(fused)


def test_a_unet_trains_with_the_originals_flops():
    plain, inputs = diffusion.tiny("unet").requires_grad_(True), diffusion.inputs_for("unet")
    engine = zoo.init_training(copy.deepcopy(plain), verify=False)
    found, _ = measure(engine, lambda: engine.backward(engine(**inputs).sample.mean()))
    assert found.flops == pytest.approx(by_torch(lambda: plain(**inputs).sample.mean().backward()), rel=0.02)
    assert zoo.report(engine).fused and zoo.report(engine).fallbacks == {}


def test_an_encoder_is_counted_when_it_is_replayed_and_without_padding():
    plain, fused = encoders.pair("bert")
    inputs = {"input_ids": prompt(2, 8)}
    with torch.no_grad():
        expected, _ = measure(plain, plain, **inputs)
        assert expected.flops == by_torch(plain, **inputs)
        for _ in range(3):
            assert flops_by_module(measure(fused, fused, **inputs)[0]) == flops_by_module(expected)
        mask = (torch.arange(8) < torch.tensor([[8], [2]])).long()
        assert measure(fused, fused, **inputs, attention_mask=mask)[0].flops <= expected.flops
    encoders.assert_fused(fused)


def test_torchs_own_fast_paths():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    lstm = nn.LSTM(16, 8)
    with torch.no_grad():
        assert measure(layer, layer, x)[0].flops == 2 * 10 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 5 * 16)
        assert measure(lstm, lstm, x)[0].flops == 2 * 10 * 4 * 8 * (16 + 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_have_the_closed_form(name):
    model, ids = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt(1, 128)
    once, batch = forward_flops(model.config, 1, 128), {"input_ids": ids, "labels": ids}
    errors = {"plain training": measure(model, lambda: model(**batch).loss.backward())[0].flops / (3 * once) - 1}
    model.zero_grad()
    with torch.no_grad():
        errors["plain"] = measure(model, model, ids)[0].flops / once - 1
    errors["fused"] = measure(zoo.init_inference(model), model, ids)[0].flops / once - 1
    assert_fused(model)
    engine = zoo.init_training(zoo.revert(model))
    errors["fused training"] = measure(engine, engine.train_step, batch)[0].flops / (3 * once) - 1
    assert_trains_fused(engine)
    print({kind: f"{error:+.3%}" for kind, error in errors.items()})
    assert max(map(abs, errors.values())) < 0.02

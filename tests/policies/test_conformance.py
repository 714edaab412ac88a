"""Every registered policy, against transformers. tests/cuda has the same on the CUDA kernels."""

import inspect
import warnings

import pytest
import torch
import transformers as hf

import zoo
from tests import conformance
from tests.conformance import CASES
from tests.marks import some_slow
from tests.models import HALVES, assert_close, check_half_precision, fuse, prompt

each_case = pytest.mark.parametrize("case", CASES)


@each_case
def test_inference_saving_and_revert(case, tmp_path):
    plain, model = conformance.check_inference(case)
    conformance.check_saving(plain, model, tmp_path)
    zoo.revert(model)
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    conformance.assert_same_outputs(plain, model)


QUICK_QUANTIZED = {"gpt2": "int4", "phi3": "int8", "qwen3_moe-mixed": "int4", "t5-gated": "int8", "bert": "int4"}


@pytest.mark.parametrize(("case", "scheme"), QUICK_QUANTIZED.items())
def test_quantized(case, scheme):
    conformance.check_quantized(case, scheme)


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_quantized_on_every_back_end(case, scheme, target):
    _, model = conformance.check_quantized(case, scheme)
    assert zoo.report(model).backend == target


@each_case
def test_gradients(case):
    conformance.check_gradients(case)


QUICK_SPLIT = ["bert", "bloom", "falcon-grouped", "gpt2", "llama", "mixtral", "olmo2-one_kv_head", "t5-gated", "vit"]


@pytest.mark.parametrize("case", some_slow(CASES, quick=QUICK_SPLIT))
def test_two_ranks(case, ranks, tmp_path):
    conformance.check_split(case, ranks(2), tmp_path)


@pytest.mark.slow
@each_case
def test_three_ranks_and_zero(case, ranks, tmp_path):
    conformance.check_split(case, ranks(3), tmp_path)
    ranks(2).run(conformance.check_sharded_training, case)


@pytest.mark.slow
@each_case
def test_every_back_end_and_dtype(case, target):
    _, model = conformance.check_inference(case)
    assert zoo.report(model).backend == target
    conformance.check_gradients(case)
    for dtype in HALVES if conformance.is_causal(model) else ():
        check_half_precision(conformance.build(case), dtype, prompt(12, 15), prefix=10)


@pytest.mark.parametrize("case", ["mistral", "gemma2"])
def test_a_cache_with_a_window_passes_between_plain_and_fused(case):
    plain, ids = conformance.build(case).requires_grad_(False), prompt(2, 20)
    model, cache = fuse(plain), hf.DynamicCache(config=plain.config)
    pieces = zip([model, plain, model, model, plain, model], ids.split([3, 6, 1, 4, 1, 5], 1), strict=True)
    assert_close(torch.cat([each(piece, past_key_values=cache).logits for each, piece in pieces], 1), plain(ids).logits)
    assert (cache.layers[0].keys.shape[2], cache.get_seq_length()) == (4, 20)
    looked_up = {"prompt_lookup_num_tokens": 3, "max_new_tokens": 12}
    assert torch.equal(*(each.generate(ids[:1].repeat(1, 2), **looked_up) for each in (model, plain)))
    conformance.assert_all_fused(model)


@pytest.mark.parametrize("length", [5, 30, 40])
def test_phi3_around_its_original_length(length):
    plain, ids = conformance.build("phi3-longrope"), prompt(1, length)
    if length == 30 and "next_sequence_length" not in inspect.getsource(plain.prepare_inputs_for_generation):
        pytest.skip("this release drops the cache there, and then feeds only the last token")
    model = fuse(plain)
    assert torch.equal(*(each.generate(ids, max_new_tokens=6) for each in (model, plain)))
    conformance.assert_all_fused(model)


def test_gptj_refuses_positions_past_its_table():
    with pytest.raises(IndexError, match="64"):
        fuse(conformance.build("gptj"))(prompt(1, 65))


@pytest.mark.parametrize("case", ["gemma2", "granite"])
def test_scaled_logits_can_be_read_in_training(case):
    plain = conformance.build(case)
    engine, batch = zoo.init_training(conformance.build(case)), conformance.batch_for(plain)
    found, expected = engine(**batch).logits[1].square().mean(), plain(**batch).logits[1].square().mean()
    engine.backward(found), expected.backward()
    assert_close(engine.module.lm_head.weight.grad, plain.lm_head.weight.grad)


def test_a_bidirectional_gemma3_is_split_by_its_own_plan(ranks):
    def run():
        plain, model = (conformance.build("gemma3_text", use_bidirectional_attention=True) for _ in range(2))
        with warnings.catch_warnings(action="ignore"):
            conformance.assert_same_outputs(plain, zoo.init_inference(model, tp_size=2))
        assert model.num_parameters() < plain.num_parameters()

    ranks(2).run(run)

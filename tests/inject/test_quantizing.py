"""Quantizing a model that is in memory, and what a user may do with it afterwards."""

import copy
import functools
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.bert import modeling_bert
from transformers.models.gpt2 import modeling_gpt2

import zoo
from tests import conformance, diffusion, encoders, models, seq2seq
from tests.conformance import assert_all_fused, dequantized
from tests.inference import test_nested as nested
from tests.models import HALVES, assert_close, assert_fell_back, assert_same_tokens, fuse, prompt, tiny
from zoo.errors import ZooWarning
from zoo.inject.quantizing import Planned, plan, scheme_of
from zoo.observe.speed import bytes_per_step
from zoo.ops import fused
from zoo.ops.cpu.memory import HAS_HUGE_PAGES, is_in_arena
from zoo.ops.quantized import Quantized, exact_products

slow = pytest.mark.slow
QUANTIZED_TOLERANCE = 1e-3  # of the largest output: even exact products round their input to 14 bits


@pytest.fixture(autouse=True)
def exactly():
    with exact_products():
        yield


def pair(variant="llama", scheme="int8", **options):
    plain = tiny(variant, **options)
    model = fuse(plain, quantize=scheme)
    return dequantized(plain, model), model


def bits_of(model):
    return {name: x.bits for name, x in model.named_parameters(remove_duplicate=False) if isinstance(x, Quantized)}


def assert_same_logits(plain, model, tolerance=QUANTIZED_TOLERANCE):
    ids = prompt(2, 6)
    with torch.no_grad():
        assert_close(model(ids).logits.float(), plain(ids).logits.float(), tolerance)


def refusing_to_widen(monkeypatch):
    monkeypatch.setattr(Quantized, "widened", lambda *args: pytest.fail("a weight was widened"))


def assert_unchanged_by_failure(model, error, reason, **options):
    def state():
        weights = [(name, id(x), x.dtype, x.stride(), x.requires_grad) for name, x in model.named_parameters()]
        return weights, [(type(module), module.training) for module in model.modules()]

    before, values = state(), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=reason) as caught:
        zoo.init_inference(model, **{"quantize": "int8"} | options)
    assert isinstance(caught.value, zoo.ZooError) and state() == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0, equal_nan=True)


def test_the_plan_needs_no_weights_and_is_what_gets_quantized():
    plain = tiny("gpt2")
    with torch.device("meta"):
        planned = plan(type(plain)(plain.config), "int4")
    assert planned["lm_head.weight"] == planned["transformer.wte.weight"] == Planned(6, False)
    assert planned["transformer.h.2.mlp.c_fc.weight"] == Planned(4, True) and len(planned) == 2 + 3 * 4
    model = fuse(plain, quantize="int4")
    assert bits_of(model) == {name: how.bits for name, how in planned.items()}
    assert model.lm_head.weight is model.transformer.wte.weight
    assert (scheme_of(plain), scheme_of(model), zoo.report(fuse(plain)).quantize) == (None, "int4", None)
    assert "int4 weights" in str(zoo.report(model))


@settings(max_examples=6)
@given(
    heads=st.integers(1, 5),
    size=st.integers(1, 12),
    features=st.integers(1, 99),
    scheme=st.sampled_from(["int8", "int4"]),
)
def test_any_width(heads, size, features, scheme):
    sizes = {"hidden_size": 2 * size * heads, "intermediate_size": features}
    plain = conformance.build("phi3", num_attention_heads=heads, num_key_value_heads=1, **sizes)
    model = fuse(plain, quantize=scheme)
    assert_same_logits(dequantized(plain, model), model)
    assert_all_fused(model)


@pytest.mark.parametrize("variant", [x if x == "opt-350m" else pytest.param(x, marks=slow) for x in models.VARIANTS])
def test_variants_never_widen_a_weight(variant, monkeypatch):
    (plain, model), ids = pair(variant, "int4"), prompt(2, 5)
    refusing_to_widen(monkeypatch)
    assert_same_tokens(plain, model, ids, max_new_tokens=6)
    assert_same_logits(plain, model)
    assert_all_fused(model)


@pytest.mark.parametrize("auto", [hf.AutoModel, hf.AutoModelForSequenceClassification])
def test_base_models_and_task_heads(auto):
    (plain, model), ids = pair(auto=auto), prompt(2, 5)
    assert_close(model(ids)[0], plain(ids)[0], QUANTIZED_TOLERANCE)
    assert len(bits_of(model)) == 1 + 2 * 7  # and so not `score`
    assert_all_fused(model)


@pytest.mark.parametrize("dtype", HALVES)
def test_weights_are_quantized_before_a_cast(dtype):
    plain = tiny("gpt2")
    model, wide = fuse(plain, quantize="int8", dtype=dtype), fuse(plain, quantize="int8")
    assert {x.dtype for x in model.parameters()} == {dtype}
    assert torch.equal(model.lm_head.weight.float(), wide.lm_head.weight)
    assert_same_logits(wide, model, 16 * torch.finfo(dtype).eps)
    assert_all_fused(model)


def test_t5_keeps_wo_in_float32():
    plain, inputs = seq2seq.tiny(), seq2seq.labelled(7, 5)
    model = fuse(plain, quantize="int8", dtype=torch.float16)
    weights = [x for name, x in model.named_parameters() if ".wo." in name]
    assert weights and all(isinstance(x, Quantized) and x.dtype == torch.float32 for x in weights)
    assert_close(model(**inputs).logits.float(), dequantized(plain, model)(**inputs).logits, 0.02)
    assert_all_fused(model)


@pytest.mark.parametrize("family", ["llava", pytest.param("gemma3", marks=slow)])
def test_a_language_model_within_a_larger_one(family):
    plain, inputs = nested.tiny(family), nested.with_images(family)
    model = nested.fuse(plain, quantize="int4")
    bits, report = bits_of(model), zoo.report(model)
    assert bits["lm_head.weight"] == 6 and not any("projector" in name for name in bits)
    assert any("vision" in name for name in bits) == (family == "llava")  # CLIP has a policy, SigLIP none
    assert family == "llava" or any("not quantized" in reason for reason in report.skipped.values())
    assert_same_tokens(dequantized(plain, model), model, **inputs, max_new_tokens=4)
    nested.assert_language_model_is_fused(zoo.report(model), falls_back=family == "gemma3")  # for its 4-D mask


def test_what_no_policy_serves_is_not_quantized():
    unknown = conformance.build("llama").config.to_diff_dict() | {"model_type": "cohere"}
    other = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**unknown))
    assert_unchanged_by_failure(other, NotImplementedError, "Nothing in .* no policy knows the model type 'cohere'")
    assert_unchanged_by_failure(conformance.build("falcon", alibi=True), NotImplementedError, "Nothing in .*ALiBi")
    assert_unchanged_by_failure(torch.nn.Linear(3, 3), NotImplementedError, "Nothing in Linear")
    with pytest.warns(ZooWarning, match="It is not quantized"):
        both = zoo.init_inference(torch.nn.ModuleDict({"known": tiny(), "other": other}), quantize="int8")
    assert bits_of(both.known) and not bits_of(other) and "not quantized" in zoo.report(both).skipped["other"]


@pytest.mark.parametrize("scheme", ["int3", "INT8", 8, True, "", ["int8"]])
def test_an_unknown_scheme(scheme):
    assert_unchanged_by_failure(tiny(), ValueError, "Use 'int8' or 'int4'", quantize=scheme)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite(value):
    model = tiny("gpt2").train()
    model.transformer.h[2].mlp.c_proj.weight.data[5, 7] = value
    assert_unchanged_by_failure(model, ValueError, r"h\.2\.mlp\.c_proj\.weight holds NaN", dtype=torch.bfloat16)
    model = tiny("gpt2")
    model.transformer.ln_f.weight.data[5] = value
    assert_unchanged_by_failure(model, ValueError, "not finite", dtype=torch.bfloat16)


def test_float64_needs_a_dtype():
    assert_unchanged_by_failure(model := encoders.tiny("bert").double(), ValueError, "pass a dtype")
    assert_all_fused(zoo.init_inference(model, quantize="int8", dtype=torch.float32))


def test_a_wrong_block_fails_the_probe_and_changes_nothing(monkeypatch):
    own = type("Own", (zoo.policies.GPT2Policy,), {"__module__": __name__})  # so that the patch reaches the probe
    monkeypatch.setattr("zoo.policies.registry._registered", {"gpt2": own})
    injected, forward, ids = fuse(tiny("gpt2")), modeling_gpt2.GPT2MLP.forward, prompt(1, 4)
    expected = injected(ids).logits
    with monkeypatch.context() as patch:
        patch.setattr(modeling_gpt2.GPT2MLP, "forward", lambda self, x: forward(self, x) * 1.001)
        for model in (tiny("gpt2"), injected):
            assert_unchanged_by_failure(model, NotImplementedError, "the probe found that the fused block h.0")
    assert torch.equal(injected(ids).logits, expected)
    assert_all_fused(injected)


def test_a_wrong_kernel_fails_the_probe_of_an_encoder(monkeypatch):
    monkeypatch.setattr(fused, "linear", functools.partial(fused.linear, scale=1.001))
    assert_unchanged_by_failure(encoders.tiny("bert"), NotImplementedError, "a fused BertLayer differs")


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_the_probe_allows_for_outliers_among_the_activations(kind):
    """One large feature makes the steps of its whole group coarse."""
    model = tiny("gpt2") if kind == "decoder" else encoders.tiny("vit")
    for block in model.modules():
        for norm, *layers in (("ln_2", "mlp.c_fc"), ("layernorm_after", "mlp.fc1")):
            if hasattr(block, norm):
                block.get_submodule(norm).bias.data[3] = 100
                block.get_submodule(*layers).weight.data.select(int(kind == "encoder"), 3).zero_()
    assert_all_fused(zoo.init_inference(model, quantize="int8", strict=True))


@pytest.mark.skipif(not HAS_HUGE_PAGES, reason="needs Linux")
def test_the_original_weights_are_freed_and_the_codes_lie_on_huge_pages():
    model = fuse(tiny(vocab_size=32_000, tie_word_embeddings=True))
    old = [weakref.ref(model.lm_head.weight), *map(weakref.ref, zoo.ops.cpu.memory._arenas)]
    old = [ref for ref in old if isinstance(ref(), torch.Tensor) or model.lm_head.weight.data_ptr() in ref().addresses]
    gc.disable()
    try:
        zoo.init_inference(model, quantize="int8")
        assert [ref() is None for ref in old] == [True, True]
    finally:
        gc.enable()
    twin = copy.deepcopy(model)
    twin(prompt(1, 2))
    for words in (model.lm_head.weight.words, model.model.layers[0].mlp.up_proj.weight.words):
        assert is_in_arena(words) and words.data_ptr() % 64 == 0
    assert is_in_arena(twin.lm_head.weight.words)


def test_bytes_per_step_are_the_stored_ones():
    plain = conformance.build("mixtral", hidden_size=64, intermediate_size=64, head_dim=16, vocab_size=96)
    ratio = bytes_per_step(fuse(plain, quantize="int8")) / bytes_per_step(plain)
    assert 34 / 128 < ratio < 34 / 128 + 0.02  # norms and routers stay


def test_copies_casts_and_inference_mode():
    plain, model = pair("gpt2", "int4")
    with torch.inference_mode():
        twins = [copy.deepcopy(model), fuse(tiny("gpt2"), quantize="int4")]
        assert_same_logits(plain, model)
    for twin in (*twins, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).to("cpu").share_memory()):
        assert_same_tokens(plain, twin, prompt(1, 4), max_new_tokens=4)
        assert bits_of(twin) == bits_of(model) and twin.lm_head.weight is twin.transformer.wte.weight
        assert_all_fused(twin)
    model.generate(prompt(1, 4), max_new_tokens=2)
    assert model.half()(prompt(1, 3)).logits.dtype == torch.float16
    assert_same_logits(plain, model, 0.02)
    assert_all_fused(model.float())


def test_slow_paths_and_gradients():
    plain, model = pair("gpt2", attn_implementation="eager")
    ids = prompt(2, 5)
    assert_close(*(each(ids, output_attentions=True).attentions[-1] for each in (model, plain)))
    with model.transformer.h[0].mlp.register_forward_hook(lambda *args: None):
        assert_same_tokens(plain, model, ids, max_new_tokens=3)
    assert_fell_back(model, "a hook")
    for each in (model, plain):
        each.requires_grad_(True)(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    with pytest.raises(zoo.ZooError, match="cannot be changed"):
        torch.optim.SGD([model.lm_head.weight], lr=1).step()


def test_a_second_call():
    plain, model = pair(scheme="int4")
    words = model.lm_head.weight.words
    for scheme in (None, "int4"):
        assert zoo.init_inference(model, quantize=scheme).lm_head.weight.words is words
    assert_unchanged_by_failure(model, ValueError, "quantized to int4 already")
    assert_same_logits(plain, model)
    assert_all_fused(model)


CHANGES = {
    "revert": (zoo.revert, "cannot be reverted"),
    "train": (zoo.init_training, "cannot be trained"),
    "resize": (lambda model: model.resize_token_embeddings(120), "cannot be changed"),
    "load": (lambda model: model.load_state_dict({k: 2 * v for k, v in tiny().state_dict().items()}), "assign=True"),
    "scale": (lambda model: model.lm_head.weight.data.mul_(2), "cannot be changed"),
    "row": (lambda model: model.lm_head.weight.data[3].zero_(), "cannot be changed"),
    "view": (lambda model: torch.nn.init.normal_(model.lm_head.weight.view(-1)[:9]), "cannot be changed"),
    "data": (lambda model: setattr(model.lm_head.weight, "data", torch.zeros(101, 48)), "cannot be changed"),
}


def test_changes_are_refused_and_lose_nothing():
    plain, model = pair()
    for change, reason in CHANGES.values():
        with pytest.raises(zoo.ZooError, match=reason):
            change(model)
        assert_same_logits(plain, model)
    assert model.config.vocab_size == plain.config.vocab_size
    assert_all_fused(model)


def test_weights_may_be_replaced():
    plain, model = pair()
    model.generate(prompt(1, 3), max_new_tokens=2)
    other = fuse(tiny().apply(lambda m: [x.data.mul_(-1) for x in m.parameters(recurse=False)]), quantize="int4")
    model.load_state_dict(other.state_dict(), assign=True)
    plain = dequantized(plain, other)
    assert_same_tokens(plain, model, prompt(1, 3), max_new_tokens=4)
    assert zoo.report(model).quantize == "int4"
    assert_all_fused(model)
    model.model.layers[0].self_attn.k_proj.weight = plain.model.layers[0].self_attn.k_proj.weight
    with pytest.warns(ZooWarning, match="quantized alike"):
        assert_same_logits(plain, model)


def test_adapters_run_but_are_not_merged():
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()

    assert_unchanged_by_failure(adapted(tiny()), ValueError, "merge_and_unload")
    plain, model = map(adapted, pair())
    for safely in (False, True):
        with pytest.raises(zoo.ZooError, match="cannot be changed"):
            model.merge_and_unload(safe_merge=safely)
        assert_same_logits(plain, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_encoder_replays_its_layers_on_the_codes(dtype, monkeypatch):
    plain = encoders.tiny("bert", "BertForMaskedLM")
    model = fuse(plain, quantize="int4", dtype=dtype)
    plain = dequantized(plain, model)
    assert bits_of(model)["bert.embeddings.word_embeddings.weight"] == 6  # tied to the head
    refusing_to_widen(monkeypatch)
    for _ in range(4):
        assert_same_logits(plain, model.to("cpu"), max(QUANTIZED_TOLERANCE, 8 * torch.finfo(dtype).eps))
    assert_all_fused(model)


def test_an_encoder_with_an_adapter_and_with_gradients():
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    plain = peft.get_peft_model(encoders.tiny("bert"), config).eval()
    model = fuse(plain, quantize="int8")
    assert not any("lora" in name for name in bits_of(model)) and len(bits_of(model)) == 2 * 6
    plain, ids = dequantized(plain, model), prompt(2, 5)
    assert_close(model(ids)[0], plain(ids)[0], QUANTIZED_TOLERANCE)
    grads = []
    for each in (model, plain):
        layer = next(module for module in each.modules() if isinstance(module, modeling_bert.BertLayer))
        x = torch.linspace(-1, 1, 96).view(1, 2, 48).requires_grad_()
        grads.append(torch.autograd.grad(layer(x).sin().sum(), x)[0])
    assert_close(*grads)


@pytest.mark.parametrize("name", [x if x == "unet" else pytest.param(x, marks=slow) for x in diffusion.MODELS])
def test_diffusion_models(name, monkeypatch):
    plain = diffusion.tiny(name)
    model = fuse(plain, quantize="int8")
    plain = dequantized(plain, model)
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert name.startswith("clip") or len(bits_of(model)) == len(linears)
    refusing_to_widen(monkeypatch)
    for seed in (1, 1, 2):
        inputs = diffusion.inputs_for(name, seed=seed)
        diffusion.assert_same(model(**inputs), plain(**inputs), QUANTIZED_TOLERANCE)
    diffusion.assert_fused(model)


@slow
def test_a_pipeline():
    pipe, plain = zoo.init_inference(diffusion.pipeline(), quantize="int4"), diffusion.pipeline()
    for name in ("unet", "vae", "text_encoder"):
        assert scheme_of(getattr(pipe, name)) == "int4"
        getattr(plain, name).load_state_dict(getattr(pipe, name).state_dict())
    assert_close(diffusion.draw(pipe), diffusion.draw(plain), 0.01)
    diffusion.assert_fused(pipe)
    with pytest.raises(zoo.ZooError, match="cannot be reverted"):
        zoo.revert(pipe)


def test_a_pipeline_is_quantized_all_or_nothing():
    pipe = diffusion.pipeline()
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    [module for module in parts[-1].modules() if isinstance(module, torch.nn.Linear)][-1].weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="holds NaN"):
        zoo.init_inference(pipe, quantize="int8", verify=False)
    assert scheme_of(pipe) is None and all(x.requires_grad for part in parts for x in part.parameters())


@slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_pass_the_probe(name):
    plain, ids = models.load_real(name)
    model = fuse(plain, quantize="int8")
    assert_close(model(ids).logits, dequantized(plain, model)(ids).logits, QUANTIZED_TOLERANCE)
    assert_all_fused(model.to(torch.bfloat16))

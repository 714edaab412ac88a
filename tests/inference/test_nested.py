"""The language model inside a larger model."""

import copy
import warnings

import pytest
import torch
import transformers as hf

import zoo
from tests.inject.test_traced import plain_losses, train
from tests.models import TOKENS, VOCAB, assert_close, assert_fell_back, assert_same_tokens, left_padded, widen
from zoo.inference import forward, head
from zoo.inference.step import Step
from zoo.training.fusion import forward as training_forward

IMAGE = VOCAB - 1
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
VISION = SIZES | {"image_size": 16, "patch_size": 8, "num_hidden_layers": 1}
SIGLIP = {"model_type": "siglip_vision_model", "vision_use_head": False}
GEMMA = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}

# The language model, the vision tower, the options of the whole, and the tokens that an image takes.
FAMILIES = {
    "llava": ({"model_type": "llama"}, {"model_type": "clip_vision_model"}, {"vision_feature_layer": -1}, 4),
    "llava_next": (
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "clip_vision_model"},
        {"vision_feature_layer": -1, "image_grid_pinpoints": [[16, 16]]},
        10,
    ),
    "gemma3": ({"model_type": "gemma3_text"} | GEMMA, SIGLIP, {"mm_tokens_per_image": 4}, 4),
    "paligemma": ({"model_type": "gemma", "head_dim": 8}, SIGLIP, {"projection_dim": 32, "hidden_size": 32}, 4),
    "idefics3": ({"model_type": "llama"}, {}, {"scale_factor": 2}, 1),
    "smolvlm": ({"model_type": "llama"}, {}, {"scale_factor": 2}, 1),
    "internvl": ({"model_type": "qwen2"}, {}, {}, 1),
}
QUICK = ("llava", "gemma3")
CASES = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in FAMILIES]
CAUSAL = [case for case in CASES if case.values != ("paligemma",)]


def tiny(family="llava", **text):
    language, vision, options, _ = copy.deepcopy(FAMILIES[family])
    language |= TOKENS | SIZES | {"num_key_value_heads": 2} | text
    config = hf.AutoConfig.for_model(
        family, text_config=language, vision_config=VISION | vision, image_token_id=IMAGE, pad_token_id=0, **options
    )
    return widen(hf.AutoModelForImageTextToText.from_config(config)).requires_grad_(False)


def with_images(family="llava"):
    count = FAMILIES[family][-1]
    inputs = left_padded(count + 7, count + 5)
    inputs["input_ids"].clamp_(max=IMAGE - 1)[:, 3 : 3 + count] = IMAGE
    tiles = {"llava_next": (2,), "idefics3": (1,), "smolvlm": (1,)}.get(family, ())
    inputs["pixel_values"] = torch.randn(2, *tiles, 3, 16, 16)
    if family == "llava_next":
        inputs["image_sizes"] = torch.tensor([[16, 16]] * 2)
    if family == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
    if family == "paligemma":
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return inputs


def fuse(plain, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no policy knows the model type '.*vision")
        return zoo.init_inference(copy.deepcopy(plain), **options)


def assert_language_model_is_fused(report, falls_back=0):
    blocks = [path for path, name in report.fused.items() if "Traced" not in name and "vision" not in path]
    assert len(blocks) == SIZES["num_hidden_layers"], report
    assert sum(report.fallbacks.values()) == falls_back, report


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (calls.append(1), function(*args, **kwargs))[1])
    return calls


@pytest.mark.parametrize("family", CASES)
def test_forward_and_generate_with_images(family, monkeypatch):
    plain, inputs = tiny(family), with_images(family)
    model, real = fuse(plain), inputs["attention_mask"].bool()
    assert_close(model(**inputs).logits[real], plain(**inputs).logits[real])
    steps, heads = count_calls(monkeypatch, Step, "start"), count_calls(monkeypatch, head, "_is_plain_input")
    assert_same_tokens(plain, model, **inputs, max_new_tokens=5, suppress_tokens=[IMAGE])
    assert (len(steps), len(heads)) == (4, 5)
    # Their prompts attend in both directions.
    assert_language_model_is_fused(zoo.report(model), falls_back=2 * (family in ("gemma3", "paligemma")))


def test_a_language_model_that_its_policy_refuses_is_traced():
    plain, inputs = tiny("llava", is_causal=False), with_images()
    with pytest.warns(zoo.errors.ZooWarning, match="causal attention off, so only 2 gated MLPs and 5 norms"):
        model = fuse(plain)
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert not zoo.report(model).fallbacks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::zoo.errors.ZooWarning")
def test_paligemma_whose_prompt_attends_in_both_directions():
    plain, inputs = tiny("paligemma"), with_images("paligemma")
    model = fuse(plain)
    for given in (inputs, {name: x[:1] for name, x in inputs.items() if name != "token_type_ids"}):
        assert_close(model(**given).logits[0], plain(**given).logits[0])
        assert_same_tokens(plain, model, **given, max_new_tokens=5, suppress_tokens=[IMAGE])
    batch = inputs | {"labels": inputs["input_ids"].index_fill(1, torch.arange(8), -100)}
    losses, report = train(copy.deepcopy(plain).requires_grad_(True), batch)
    assert losses == pytest.approx(plain_losses(plain.requires_grad_(True), batch), rel=1e-4)
    assert all(any("language_model" in path for path in each.fused) for each in (report, zoo.report(model)))


@pytest.mark.slow
def test_a_language_model_with_m_rope_is_traced():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = TOKENS | SIZES | {"num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    plain = widen(hf.Qwen2VLForConditionalGeneration(hf.Qwen2VLConfig(text_config=text, vision_config=vision)))
    with pytest.warns(zoo.errors.ZooWarning, match="'qwen2_vl', so only 2 gated MLPs and 5 norms"):
        model = fuse(plain)
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "position_ids": torch.arange(9).view(3, 1, 3)}
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert not zoo.report(model).fallbacks


def test_a_step_on_other_embeddings_or_with_a_mask_of_its_own():
    plain, ids = tiny(), torch.tensor([[5]])
    model = fuse(plain)
    for each in (plain, model):

        def shift(module, args, kwargs):
            return args, kwargs | {"inputs_embeds": kwargs["inputs_embeds"] + 1}

        each.model.language_model.register_forward_pre_hook(shift, with_kwargs=True)
    assert_close(model(ids).logits, plain(ids).logits)
    assert_language_model_is_fused(zoo.report(model))
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": torch.ones(1, 1, 3, 3, dtype=torch.bool)}
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert_fell_back(model, "4-D")


def test_a_call_that_falls_back_has_its_arguments_as_they_were(monkeypatch):
    plain, ids, seen = tiny(), torch.tensor([[5]]), []
    model, cls = fuse(plain), type(plain.model.language_model)
    original = cls.forward
    monkeypatch.setattr(forward, "_serve", None)
    monkeypatch.setattr(cls, "forward", lambda self, **kwargs: (seen.append(kwargs), original(self, **kwargs))[1])
    with torch.autocast("cpu"), warnings.catch_warnings(action="ignore"):
        model(ids)
    assert seen[-1].get("input_ids") is None and seen[-1]["inputs_embeds"] is not None


def test_copy_and_revert():
    plain, inputs = tiny(), with_images()
    model = copy.deepcopy(fuse(plain))
    assert_same_tokens(plain, model, **inputs, max_new_tokens=3, suppress_tokens=[IMAGE])
    assert_language_model_is_fused(zoo.report(model))
    assert list(map(type, zoo.revert(model).modules())) == list(map(type, plain.modules()))


@pytest.mark.parametrize("family", CAUSAL)
def test_training(family, monkeypatch):
    plain, batch = tiny(family).requires_grad_(True), with_images(family)
    batch["labels"] = batch["input_ids"].clone().index_fill(1, torch.arange(FAMILIES[family][-1] + 4), -100)
    fused_losses = count_calls(monkeypatch, training_forward, "linear_cross_entropy")
    losses, report = train(copy.deepcopy(plain), batch)
    assert len(fused_losses) == 2 or family == "gemma3"  # which makes its own in some releases
    assert losses == pytest.approx(plain_losses(plain, batch), rel=1e-4)
    assert_language_model_is_fused(report, falls_back=2 * (family == "gemma3"))


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("llava", marks=pytest.mark.slow)])
def test_on_two_ranks(ranks, family):
    plain, inputs = tiny(family), with_images(family)
    options = {"max_new_tokens": 4, "do_sample": False, "suppress_tokens": [IMAGE]}
    batch = inputs | {"labels": inputs["input_ids"].index_fill(1, torch.arange(FAMILIES[family][-1] + 4), -100)}

    def on_rank():
        plain = tiny(family)  # transformers collects no hidden states of a model that was only unpickled
        model = fuse(plain, tp_size=2)
        trained = train(copy.deepcopy(plain).requires_grad_(True), batch, zero_stage=3)
        return model.generate(**inputs, **options), zoo.report(model), *trained

    tokens, report, losses, training_report = ranks(2).run(on_rank)[1]
    assert tokens.tolist() == plain.generate(**inputs, **options).tolist() and report.tp_size == 2
    assert losses == pytest.approx(plain_losses(plain.requires_grad_(True), batch), rel=1e-4)
    assert_language_model_is_fused(report)
    assert_language_model_is_fused(training_report)

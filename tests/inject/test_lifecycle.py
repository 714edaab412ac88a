"""The injected model stays the user's model."""

import copy
import gc
import inspect
import multiprocessing
import pickle
import weakref

import pytest
import torch
import transformers as hf
from torch import nn

import zoo
from tests.models import (
    FAMILIES,
    TOKENS,
    assert_close,
    assert_fused,
    assert_same_tokens,
    fuse,
    pair,
    prompt,
    tiny,
    widen,
)
from zoo.errors import ZooWarning
from zoo.ops.cpu.memory import _arenas, is_in_arena

families = pytest.mark.parametrize("family", FAMILIES)
LARGE_GPT2 = {"vocab_size": 20000}  # large enough for huge pages


def assert_same_weights(a, b):
    assert list(a.state_dict()) == list(b.state_dict())
    assert all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


@families
def test_the_same_object_with_the_same_face(family):
    plain = tiny(family)
    model = copy.deepcopy(plain).train()
    parameters, random_state = list(model.parameters()), torch.get_rng_state()
    assert zoo.init_inference(model) is model
    assert isinstance(model, type(plain))
    assert repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert not model.training
    assert not any(parameter.requires_grad for parameter in parameters)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_revert_restores_all_and_another_model_never_changes(family):
    other, model, ids = tiny(family), tiny(family), prompt(1, 5)
    model.train().get_input_embeddings().eval().requires_grad_(False)

    def state():
        modules = [(type(module), module.training, set(vars(module))) for module in model.modules()]
        return modules, [(p.requires_grad, p.stride()) for p in model.parameters()]

    before, expected, methods = state(), other(ids).logits, dict(vars(type(other.base_model)))
    zoo.init_inference(model.base_model)
    zoo.init_inference(zoo.init_inference(model))  # again changes nothing
    assert_fused(model)
    assert torch.equal(other(ids).logits, expected)
    assert vars(type(other.base_model)) == methods
    assert zoo.revert(model) is model
    assert state() == before
    assert torch.equal(model.eval()(ids).logits, expected)
    assert torch.equal(other(ids).logits, expected)


def test_a_cast_outlasts_revert_and_spares_rope():
    model = zoo.revert(zoo.init_inference(tiny(), dtype="bf16"))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize(("family", "options"), [*((family, {}) for family in FAMILIES), ("gpt2", LARGE_GPT2)])
def test_save_pretrained_writes_an_ordinary_folder(family, options, tmp_path):
    plain, model = pair(family, **options)
    model.save_pretrained(tmp_path / "fused")
    plain.save_pretrained(tmp_path / "plain")
    for path in (tmp_path / "plain").iterdir():
        assert (tmp_path / "fused" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused_and_independent(clone):
    (plain, model), ids = pair("gpt2", **LARGE_GPT2), prompt(1, 5)
    model.generate(ids, max_new_tokens=2)
    twin = clone(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert_same_tokens(plain, twin, ids)
    assert_fused(twin)
    assert type(zoo.revert(twin)) is hf.GPT2LMHeadModel
    assert_fused(model)


@families
def test_to(family):
    (plain, model), ids = pair(family), prompt(1, 5)
    model.generate(ids, max_new_tokens=2)
    assert model.to(torch.bfloat16)(ids).logits.dtype == torch.bfloat16
    assert_same_tokens(plain.bfloat16().float(), model.float(), ids)
    assert_fused(model)
    with pytest.warns(ZooWarning, match="float64"):
        assert_close(model.double()(ids).logits, plain.double()(ids).logits)
    assert not zoo.report(model).fused


def test_weights_move_to_huge_pages_and_are_freed_without_a_collection():
    gc.collect()
    gc.disable()
    try:
        before = len(_arenas)
        model = fuse(tiny("gpt2", **LARGE_GPT2))
        model.generate(prompt(1, 3), max_new_tokens=3)
        assert all(map(is_in_arena, model.parameters()))
        assert len(_arenas) == before + 1
        model.to(torch.bfloat16)
        assert len(_arenas) == before
        model.generate(prompt(1, 3), max_new_tokens=3)
        assert len(_arenas) == before + 1
        alive = weakref.ref(model)
        del model
        assert (alive(), len(_arenas)) == (None, before)
    finally:
        gc.enable()


def test_a_new_instance_of_the_injected_class_is_plain():
    plain, model = pair()
    assert_same_tokens(plain, widen(type(model)(model.config)), prompt(1, 4))


def test_a_class_that_is_put_on_top_survives_a_copy():
    _, model = pair()
    model.__class__ = type("OnTop", (type(model),), {})
    assert type(copy.deepcopy(model)).__name__ == "OnTop"


def test_a_cast_in_inference_mode_can_still_train():
    model, ids = tiny(), prompt(1, 4)
    with torch.inference_mode():
        zoo.init_inference(model, dtype="bf16")
    zoo.revert(model)(ids, labels=ids).loss.backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_generate():
    torch.set_num_threads(2)
    plain, model = pair()
    child = multiprocessing.get_context("fork").Process(target=assert_same_tokens, args=(plain, model, prompt(1, 4)))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def unknown_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return widen(hf.PersimmonForCausalLM(hf.PersimmonConfig(**TOKENS, **sizes)))


def test_a_model_that_no_policy_knows_runs_and_says_so():
    plain, model = unknown_model(), unknown_model()
    with pytest.warns(ZooWarning, match="persimmon"):
        zoo.init_inference(model)
    assert_same_tokens(plain, model, prompt(1, 4))
    report = zoo.report(model)
    assert (report.fused, report.graph) == ({}, False)
    assert list(report.skipped) == ["", "model.layers.0.mlp"]
    assert report.skipped[""] == "no policy knows the model type 'persimmon'"
    with pytest.warns(ZooWarning, match="no transformers model"):
        zoo.init_inference(nn.Linear(2, 2))


def test_strict_changes_nothing_when_any_part_fails():
    def build():
        return nn.ModuleDict({"known": tiny("gpt2"), "unknown": unknown_model()}).train()

    model = build()
    with pytest.raises(zoo.ZooError, match="unknown unfused"):
        zoo.init_inference(model, dtype=torch.bfloat16, strict=True)
    assert_same_weights(model, build())
    assert type(model["known"]) is hf.GPT2LMHeadModel
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad and p.is_contiguous() and p.dtype == torch.float32 for p in model.parameters())


def test_the_report():
    model = nn.ModuleDict({"a": tiny("gpt2"), "b": unknown_model()})
    with pytest.warns(ZooWarning):
        zoo.init_inference(model)
    model["a"](prompt(1, 3), is_causal=False)
    report = zoo.report(model)
    assert (report.backend, report.graph, report.tp_size) == ("cpu", True, 1)
    assert report.fused == {f"a.transformer.h.{i}": "GPT2Container" for i in range(3)}
    assert list(report.skipped) == ["b", "b.model.layers.0.mlp"]
    for text in (str(report), report._repr_html_()):
        assert all(part in text for part in ("cpu back end", "a.transformer.h.0-2", "persimmon", "1 call", "is_causal"))

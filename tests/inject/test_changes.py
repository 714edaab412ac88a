"""Whatever a user does to an injected model has the effect that it has on a plain one."""

import functools

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.models.llama import modeling_llama

import zoo
from tests.models import assert_close, assert_fell_back, assert_fused, assert_same_tokens, pair, prompt, tiny
from zoo.errors import ZooWarning

IDS = torch.tensor([[5, 9, 33, 70, 12, 8]])


def used_pair(variant="llama"):
    """With a recording that a change could leave stale."""
    plain, model = pair(variant)
    model.generate(IDS, max_new_tokens=3)
    return plain, model


def assert_change_shows(plain, model, change):
    before = plain(IDS).logits[..., :90]
    for m in (plain, model):
        torch.manual_seed(0)
        change(m)
    torch.manual_seed(0)
    expected = plain(IDS).logits
    assert not torch.allclose(expected[..., :90], before, atol=1e-2)
    torch.manual_seed(0)
    assert_close(model(IDS).logits, expected)
    if not plain.training:
        assert_same_tokens(plain, model, IDS)


def other_weights(model):
    return {
        name: torch.randn_like(value, memory_format=torch.contiguous_format) / 4
        for name, value in model.state_dict().items()
    }


def mlp(model):
    return model.model.layers[1].mlp


def drop_a_block(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


def grow_vocabulary(model):
    model.resize_token_embeddings(120, mean_resizing=False)
    model.get_input_embeddings().weight.data.mul_(2)


FUSABLE = {
    "in place": ("gpt2", lambda m: m.transformer.h[0].attn.c_attn.weight.mul_(0.5)),
    "through data": ("llama", lambda m: mlp(m).up_proj.weight.data.neg_()),
    "new data": ("gpt2", lambda m: setattr(m.transformer.h[1].mlp.c_fc.weight, "data", torch.randn(48, 192))),
    "transposed data": (
        "opt",
        lambda m: setattr(w := m.model.decoder.layers[0].self_attn.v_proj.weight, "data", w.t()),
    ),
    "new bias": ("llama", lambda m: setattr(mlp(m).down_proj, "bias", nn.Parameter(torch.randn(48), False))),
    "new module": ("llama", lambda m: setattr(mlp(m), "up_proj", nn.Linear(48, 70).eval().requires_grad_(False))),
    "new activation": ("llama", lambda m: setattr(mlp(m), "act_fn", nn.GELU().eval())),
    "new head": ("llama", lambda m: setattr(m, "lm_head", nn.Linear(48, 101).eval().requires_grad_(False))),
    "new head data": ("llama", lambda m: setattr(m.lm_head.weight, "data", torch.randn(101, 48))),
    "setting": ("llama", lambda m: setattr(m.model.layers[0].self_attn, "scaling", 0.01)),
    "rope buffer": ("llama", lambda m: m.model.rotary_emb.inv_freq.mul_(0.3)),
    "load_state_dict": ("gpt2", lambda m: m.load_state_dict(other_weights(m))),
    "assigned state": ("llama", lambda m: m.load_state_dict(other_weights(m), assign=True)),
    "fewer blocks": ("llama", drop_a_block),
    "larger vocabulary": ("gpt2", grow_vocabulary),
}


@pytest.mark.parametrize("name", FUSABLE)
def test_changes_that_stay_fused(name):
    variant, change = FUSABLE[name]
    plain, model = used_pair(variant)
    assert_change_shows(plain, model, change)
    assert_fused(model)


def doubled(module, args, output):
    return output * 2


OBSTACLES = {
    "a hook is set on layers.1.mlp": lambda m: mlp(m).register_forward_hook(doubled),
    "a hook is set on layers.1": lambda m: m.model.layers[1].register_forward_pre_hook(lambda _, args: (-args[0],)),
    "a hook is set on lm_head": lambda m: m.lm_head.register_forward_hook(lambda _, args, output: -output),
    "the forward of layers.1.mlp was replaced": lambda m: setattr(mlp(m), "forward", torch.tanh),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_hooks_and_patches_take_the_slow_path(reason):
    plain, model = used_pair()
    assert_change_shows(plain, model, OBSTACLES[reason])
    assert_fell_back(model, reason)


def test_the_fast_path_returns_when_a_hook_goes():
    plain, model = used_pair()
    with mlp(model).register_forward_hook(doubled):
        model(IDS)
    with nn.modules.module.register_module_forward_hook(lambda *call: None):
        model(IDS)
    assert_same_tokens(plain, model, IDS)
    assert zoo.report(model).fallbacks == {"a hook is set on layers.1.mlp": 1, "a global module hook is set": 1}


def test_a_hook_on_the_model_sees_every_step():
    (_, model), calls = used_pair(), []
    model.register_forward_hook(lambda *call: calls.append(1))
    model.generate(IDS, max_new_tokens=5)
    assert len(calls) == 5


def test_a_hook_from_before_injection_is_not_set_off_by_it():
    model, calls = tiny(), []
    hook = mlp(model).register_forward_hook(lambda *call: calls.append(1))
    with pytest.warns(ZooWarning, match="will be fused once"):
        zoo.init_inference(model)
    assert (calls, zoo.report(model).fused) == ([], {})
    hook.remove()
    assert_same_tokens(tiny(), model, IDS)
    assert_fused(model)


def test_dropout_in_training_mode():
    plain, model = used_pair("gpt2")
    assert_change_shows(plain, model, nn.Module.train)
    assert_fell_back(model, "training mode")


def test_a_foreign_module_takes_the_slow_path_with_one_warning():
    plain, model = used_pair()
    with pytest.warns(ZooWarning, match="act_fn is a Tanh") as caught:
        assert_change_shows(plain, model, lambda m: setattr(mlp(m), "act_fn", nn.Tanh().eval()))
    assert len([warning for warning in caught if warning.category is ZooWarning]) == 1
    assert_fell_back(model, "Tanh")


def test_a_subclass_keeps_its_own_forward():
    class Contrary(hf.LlamaForCausalLM):
        def forward(self, input_ids, mood=None, **kwargs):
            output = super().forward(input_ids, **kwargs)
            output.logits = output.logits * (-1) ** output.past_key_values.get_seq_length()
            return output

    plain, model = pair("llama", Contrary)
    assert_same_tokens(plain, model, IDS)
    assert zoo.report(model).fallbacks == {"the model has its own forward": 1}


@pytest.mark.filterwarnings("ignore::zoo.errors.ZooWarning")
@pytest.mark.parametrize("owner", ["LlamaMLP", "LlamaForCausalLM", "rotate_half", "sdpa"])
def test_patches_of_transformers_itself(owner, monkeypatch):
    plain, model = used_pair()
    before = plain(IDS).logits
    if owner == "rotate_half":
        monkeypatch.setattr(modeling_llama, owner, torch.neg)
    elif owner == "sdpa":
        monkeypatch.setitem(
            hf.AttentionInterface._global_mapping, owner, lambda _, q, *a, **k: (q.transpose(1, 2), None)
        )
    else:
        cls = getattr(modeling_llama, owner)
        forward = cls.forward

        @functools.wraps(forward)
        def patch(self, *args, **kwargs):
            output = forward(self, *args, **kwargs)
            getattr(output, "logits", output).neg_()
            return output

        monkeypatch.setattr(cls, "forward", patch)
    assert not torch.allclose(plain(IDS).logits, before, atol=0.1)
    assert_close(model(IDS).logits, plain(IDS).logits)
    assert_same_tokens(plain, model, IDS)
    assert zoo.report(model).fallbacks


def test_callbacks_may_change_the_model_and_the_tokens_and_see_the_cache():
    def run(model):
        cache, lengths = hf.DynamicCache(), []

        def meddle(input_ids, scores):
            lengths.append(cache.get_seq_length())
            if len(lengths) == 2:
                input_ids[:, -1] = 50
            if len(lengths) == 4:
                mlp(model).register_forward_hook(doubled)
            return torch.zeros(1, dtype=torch.bool)

        return model.generate(
            IDS, max_new_tokens=9, stopping_criteria=[meddle], past_key_values=cache
        ).tolist(), lengths

    plain, model = used_pair()
    assert run(model) == run(plain)
    assert zoo.report(model).fallbacks == {"a hook is set on layers.1.mlp": 5}


def test_a_state_dict_that_the_user_holds_stays_the_models():
    plain, model = pair(vocab_size=20000)
    held = [m.half().float().state_dict() for m in (plain, model)]
    model(IDS)
    for state in held:
        state["model.embed_tokens.weight"].neg_()
    assert_close(model(IDS).logits, plain(IDS).logits)
    assert_fused(model)


def test_a_subclass_keeps_its_own_generate():
    class Chat(hf.LlamaForCausalLM):
        def generate(self, text):
            return super().generate(torch.tensor([list(map(ord, text))]), max_new_tokens=5).tolist()

    plain, model = pair("llama", Chat)
    assert model.generate("HI") == plain.generate("HI")
    assert_fused(model)


def test_revert_leaves_an_adapters_frozen_weights_frozen():
    model = get_peft_model(zoo.init_inference(tiny()), LoraConfig()).train()
    zoo.revert(model)
    assert all(parameter.requires_grad == ("lora" in name) for name, parameter in model.named_parameters())
    assert all(module.training for module in model.modules())


def with_lora(model):
    torch.manual_seed(0)
    conv = model.config.model_type == "gpt2"
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=conv)
    return get_peft_model(model, config).eval().requires_grad_(False)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_lora_after_injection(family):
    plain, model = map(with_lora, used_pair(family))
    expected = assert_same_tokens(plain, model, IDS)
    assert not torch.equal(expected, tiny(family).generate(IDS, max_new_tokens=12))
    assert_fell_back(model, "adapter")
    slow_calls, merged = zoo.report(model).fallbacks, model.merge_and_unload()
    assert torch.equal(merged.generate(IDS, max_new_tokens=12), expected)
    assert (zoo.report(merged).fallbacks, zoo.report(merged).skipped) == (slow_calls, {})


def test_lora_before_injection():
    plain, model, ids = with_lora(tiny()), with_lora(tiny()), prompt(2, 5)
    with pytest.warns(ZooWarning, match="merge_and_unload"):
        zoo.init_inference(model)
    merged = model.merge_and_unload()
    assert_same_tokens(plain, merged, ids)
    assert_fused(merged)

"""Policies that users register."""

import warnings

import pytest
import torch
import transformers as hf

import zoo
from tests.models import TOKENS, assert_close, assert_fell_back, assert_fused, assert_same_tokens, fuse, prompt, widen
from zoo import policies
from zoo.errors import ZooWarning
from zoo.policies import registry

SIZES = TOKENS | {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def build(model_type, **options):
    return widen(
        hf.AutoModelForCausalLM.from_config(
            hf.AutoConfig.for_model(model_type, num_hidden_layers=2, **SIZES, **options)
        )
    )


def register_as_llama(model_type):
    zoo.register_policy(type("Borrowed", (policies.LlamaPolicy,), {"model_types": (model_type,)}))


def test_a_users_policy_fuses_a_new_architecture():
    @zoo.register_policy
    class Qwen2Policy(policies.DecoderPolicy):
        model_types = ("qwen2",)
        container = policies.LlamaContainer
        blocks = "layers"
        stack = policies.StackWeights(tokens="embed_tokens", rotary="rotary_emb", final_norm="norm")
        weights = policies.BlockWeights(
            attn_norm="input_layernorm",
            qkv=policies.Separate("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            attn_out="self_attn.o_proj",
            mlp_norm="post_attention_layernorm",
            mlp_in=policies.Gated(gate="mlp.gate_proj", up="mlp.up_proj"),
            activation="mlp.act_fn",
            mlp_out="mlp.down_proj",
        )

    plain = build("qwen2")
    model = fuse(plain)
    assert_same_tokens(plain, model, prompt(2, 6))
    assert_fused(model)


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("qwen3", {}, "does not know the parameter layers.0.self_attn.q_norm"),
        ("gemma", {}, "the probe found"),
        ("granite", {"residual_multiplier": 0.9}, "the probe found that the fused block"),
        ("granite", {"embedding_multiplier": 1.1}, "the probe found that the fused embedding"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "block layers.1"),
        ("mistral", {"sliding_window": 100}, "sliding window"),
    ],
)
def test_a_policy_that_is_wrong_for_a_model_is_found_out(model_type, options, reason):
    register_as_llama(model_type)
    model, ids = build(model_type, **options), prompt(1, 6)
    expected = model(ids).logits
    with pytest.warns(ZooWarning, match=reason):
        zoo.init_inference(model)
    assert not zoo.report(model).fused
    assert_close(model(ids).logits, expected)


def test_scaled_logits_keep_transformers_loop():
    register_as_llama("granite")
    plain, options = build("granite", logits_scaling=4.0), {"output_logits": True, "return_dict_in_generate": True}
    model, ids = fuse(plain), prompt(1, 6)
    found, expected = (m.generate(ids, max_new_tokens=3, **options).logits[-1] for m in (model, plain))
    assert_close(found, expected)
    assert_fell_back(model, "more than a projection")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (object, "subclass of"),
        (policies.LlamaPolicy(None), "subclass of"),
        (type("Empty", (policies.DecoderPolicy,), {"model_types": ("x",)}), "must set container, blocks"),
        (type("Untupled", (policies.LlamaPolicy,), {"model_types": "x"}), "must be a tuple"),
    ],
)
def test_a_malformed_policy_is_refused(policy, message):
    with pytest.raises(TypeError, match=message):
        zoo.register_policy(policy)


class RemoteConfig(hf.Qwen2Config):
    pass


class RemoteModel(hf.Qwen2Model):
    def forward(self, input_ids, **options):
        indices = torch.arange(input_ids.shape[1])[None]
        return super().forward(input_ids, position_ids=indices // 2 if indices.numel() > 16 else None, **options)


@pytest.mark.parametrize("initialize", [zoo.init_inference, zoo.init_training])
def test_remote_code_with_a_known_model_type_is_not_taken_for_that(initialize):
    model, ids = widen(RemoteModel(RemoteConfig(num_hidden_layers=1, **SIZES))), prompt(1, 30)
    expected = model(ids)[0]
    with warnings.catch_warnings(action="ignore"):
        model = initialize(model)
    assert "'qwen2' with code of its own" in zoo.report(model).skipped[""]
    assert_close(model(ids)[0], expected)

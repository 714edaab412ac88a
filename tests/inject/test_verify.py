"""What zoo cannot prove equal stays on the original code."""

import functools

import pytest
import torch
import transformers as hf
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama

import zoo
from tests.models import assert_fused, prompt, tiny
from zoo.errors import ZooWarning
from zoo.ops.cpu import CpuBackend
from zoo.policies import GPT2Policy


@pytest.fixture
def trusted(monkeypatch):
    """With policies from this package, its patches count as the architecture's own code, and reach the probe."""
    policies = {"gpt2": type("Own", (GPT2Policy,), {"__module__": __name__})}
    monkeypatch.setattr("zoo.policies.registry._registered", policies)


def assert_left_alone(model, reason):
    ids, classes = prompt(1, 5), [type(module) for module in model.modules()]
    with torch.no_grad():
        expected = model(ids).logits
    with pytest.warns(ZooWarning, match=reason):
        zoo.init_inference(model)
    assert [type(module) for module in model.modules()] == classes
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert torch.equal(model(ids).logits, expected)
    assert not zoo.report(model).fused
    assert reason in next(iter(zoo.report(model).skipped.values()))
    with pytest.raises(zoo.ZooError, match=reason):
        zoo.init_inference(model, strict=True)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.float16, 1.02), (torch.bfloat16, 1.15)])
def test_the_probe_notices_a_changed_block(trusted, monkeypatch, dtype, factor):
    forward = modeling_gpt2.GPT2MLP.forward
    monkeypatch.setattr(modeling_gpt2.GPT2MLP, "forward", lambda self, x: forward(self, x) * factor)
    assert_left_alone(tiny("gpt2").to(dtype), "the probe found that the fused block h.0")


def test_the_probe_notices_another_rope(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.roll(1, -1))
    assert_left_alone(tiny(), "the probe found")


def test_the_probe_notices_a_kernel_that_is_wrong_only_when_decoding(monkeypatch):
    attention = CpuBackend.attention

    def faulty(self, query, scoring, cache, layer):
        return attention(self, query, scoring, cache, layer) * (0.9 if cache.tokens == 1 else 1)

    monkeypatch.setattr(CpuBackend, "attention", faulty)
    assert_left_alone(tiny(), "the probe found")
    assert_fused(zoo.init_inference(tiny(), verify=False))


def test_the_probe_allows_for_a_block_that_amplifies_rounding():
    model = tiny("gpt2", scale_attn_weights=False)
    model.transformer.h[1].attn.c_attn.bias.data[:96] += 30  # scores in the thousands
    for dtype in (torch.float32, torch.bfloat16):
        assert_fused(zoo.init_inference(model, dtype=dtype))


def test_a_subclass_is_refused_even_where_a_probe_would_pass():
    class Clamped(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x).clamp(-1e4, 1e4)

    model = tiny()
    model.model.layers[1].mlp.__class__ = Clamped
    assert_left_alone(model, "layers.1.mlp is a Clamped")


@pytest.mark.parametrize(
    ("variant", "options", "reason"),
    [
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ("llama", {"hidden_act": "mish"}, "MishActivation"),
        ("llama", {"is_causal": False}, "causal"),
    ],
)
def test_configs_that_are_not_implemented(variant, options, reason):
    assert_left_alone(tiny(variant, **options), reason)


def test_a_patched_class_is_refused_even_where_a_probe_would_pass(monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    patch = functools.wraps(forward)(lambda self, x: forward(self, x).clamp(-1e4, 1e4))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", patch)
    assert_left_alone(tiny(), "the forward of LlamaMLP")


def test_bidirectional_attention_and_blocks_out_of_order():
    model = tiny()
    model.model.layers[1].self_attn.is_causal = False
    assert_left_alone(model, "layers.1.self_attn has causal attention turned off")
    model = tiny()
    model.model.layers = model.model.layers[::-1].eval()
    assert_left_alone(model, "layer_idx 1")


def test_a_users_attention_function():
    hf.AttentionInterface.register("zoo_test", modeling_llama.eager_attention_forward)
    assert_left_alone(tiny(attn_implementation="zoo_test"), "zoo_test")

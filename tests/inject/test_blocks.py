"""What users do to a model that is fused block by block, and what the probe catches."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import safetensors.torch
import torch
from accelerate import cpu_offload
from accelerate.utils.other import clean_state_dict_for_safetensors
from diffusers.models.resnet import ResnetBlock2D
from peft import LoraConfig
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import zoo
from tests.diffusion import assert_fused, assert_same, inputs_for, pair, tiny
from zoo.containers.blocks import FeedForward, ResnetContainer
from zoo.errors import UnsupportedError, ZooWarning
from zoo.ops.diffusion.cpu import CpuOps
from zoo.ops.diffusion.stacking import is_stacked

INPUTS = inputs_for("unet")
RESNET = "down_blocks.0.resnets.0"
BLOCK = "down_blocks.0.attentions.0.transformer_blocks.0"


def halve(module, args, output):
    return output / 2


def tile_seamlessly(unet):
    for module in unet.modules():
        if isinstance(module, nn.Conv2d):
            module.padding_mode = "circular"


def replace_layer(unet):
    torch.manual_seed(5)
    unet.get_submodule(BLOCK).attn1.to_k = nn.Linear(16, 16).requires_grad_(False)


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-0.1, 0.1)


def subclass_layer(unet):
    unet.get_submodule(f"{BLOCK}.attn1.to_v").__class__ = Clamped


# Each with the reason for the slow path, if it needs one.
CHANGES = {
    "a hook on a layer": (lambda unet: unet.get_submodule(f"{RESNET}.conv1").register_forward_hook(halve), None),
    "a hook on attention": (lambda unet: unet.get_submodule(f"{BLOCK}.attn2").register_forward_hook(halve), None),
    "a hook on GEGLU": (lambda unet: unet.get_submodule(f"{BLOCK}.ff.net.0").register_forward_hook(halve), None),
    "a hook on a norm": (
        lambda unet: unet.get_submodule(f"{RESNET}.norm2").register_forward_hook(halve),
        "the block holds a GroupNorm with a hook where zoo fuses a plain GroupNorm",
    ),
    "a replaced layer": (replace_layer, None),
    "a subclass": (subclass_layer, None),
    "a replaced forward": (lambda unet: setattr(unet.get_submodule(f"{BLOCK}.ff"), "forward", torch.tanh), None),
    "a replaced method": (
        lambda unet: setattr(unet.conv_out, "_conv_forward", lambda x, weight, bias: x[:, :4]),
        "the _conv_forward of a Conv2d was replaced",
    ),
    "a setting": (lambda unet: setattr(unet.get_submodule(RESNET), "output_scale_factor", 3), None),
    "an edit": (lambda unet: unet.get_submodule(f"{BLOCK}.attn2.to_v").weight.data.neg_(), None),
    "new memory": (lambda unet: setattr(unet.get_submodule(f"{BLOCK}.attn1.to_k").weight, "data", torch.eye(16)), None),
    "other weights": (lambda unet: unet.load_state_dict(tiny("unet", seed=4).state_dict()), None),
    "a number for a stride": (
        lambda unet: setattr(unet.conv_out, "stride", 1) or unet.conv_out.weight.data.neg_(),
        "there is no fused form of this stride or padding",
    ),
    "circular padding": (tile_seamlessly, "there is no fused form of circular padding"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_injection_takes_effect(name):
    (plain, fused), (change, reason) = pair("unet"), CHANGES[name]
    before = [fused(**INPUTS) for _ in range(2)][-1]
    change(plain), change(fused)
    found = fused(**INPUTS)
    assert_same(found, plain(**INPUTS))
    assert torch.dist(found.sample, before.sample) > 0.01
    assert set(zoo.report(fused).fallbacks) == ({reason} if reason else set())


def test_a_patched_class_is_not_passed_over(monkeypatch):
    plain, fused = pair("unet")
    original = ResnetBlock2D.forward
    monkeypatch.setattr(ResnetBlock2D, "forward", lambda self, x, temb: original(self, x, temb).clamp(-1, 1))
    assert_same(fused(**INPUTS), plain(**INPUTS))
    assert set(zoo.report(fused).fallbacks) == {"the block is a patched ResnetBlock2D"}


def test_blocks_without_a_fused_form_are_reported():
    with pytest.warns(ZooWarning, match="more unfused: the block holds a Mish where zoo fuses a plain SiLU"):
        plain, fused = pair("unet_2d", act_fn="mish")
    assert_same(fused(**inputs_for("unet_2d")), plain(**inputs_for("unet_2d")))
    report = zoo.report(fused)
    assert RESNET in report.skipped
    assert report.fused[f"{RESNET}.conv1"] == "ConvContainer"


def test_gradients_and_autocast_take_the_original_code():
    plain, fused = pair("vae")
    latents = torch.randn(1, 4, 4, 4, requires_grad=True)

    def second_derivative(vae):
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(vae.decode(latents).sample.sum(), latents, create_graph=True)
        return torch.autograd.grad(first.square().sum(), latents)

    assert_same(second_derivative(fused), second_derivative(plain))
    with torch.autocast("cpu"):
        assert fused.decode(latents.detach()).sample.dtype == torch.bfloat16
    assert zoo.report(fused).fallbacks == {"gradients are needed": 1, "autocast is on": 1}


def test_dropout_follows_train_and_eval():
    plain, fused = pair("unet", dropout=0.5)
    fused.train()
    assert torch.dist(fused(**INPUTS).sample, fused(**INPUTS).sample) > 0.1
    assert_same(fused.eval()(**INPUTS), plain(**INPUTS))
    assert_fused(fused)


def test_layers_that_accelerate_offloads_match():
    plain, fused = pair("unet")
    cpu_offload(fused, torch.device("cpu"))
    assert fused.conv_in.weight.is_meta
    assert_same(fused(**INPUTS), plain(**INPUTS))


def test_queries_keys_and_values_take_one_product_after_a_cast_too(monkeypatch):
    features, linear = [], CpuOps.linear
    monkeypatch.setattr(
        CpuOps, "linear", lambda ops, x, w, *rest: features.append(w.features) or linear(ops, x, w, *rest)
    )
    clip = zoo.init_inference(tiny("clip"))
    for dtype in (torch.float32, torch.bfloat16):
        clip.to(dtype)(**inputs_for("clip"))
        assert features[-3:] == [3 * 24, 24, 24]
    assert_fused(clip)


def test_there_is_one_copy_of_the_weights_and_savers_keep_them_all():
    plain, fused = pair("clip")
    assert sum(p.untyped_storage().nbytes() for p in fused.parameters()) == sum(p.nbytes for p in plain.parameters())
    state = safetensors.torch.load(safetensors.torch.save(clean_state_dict_for_safetensors(fused.state_dict())))
    torch.testing.assert_close(state, dict(plain.state_dict()), rtol=0, atol=0)


def test_revert_gives_each_weight_its_own_memory():
    clip = zoo.init_inference(tiny("clip"))
    assert any(map(is_stacked, clip.parameters()))
    assert not any(map(is_stacked, zoo.revert(clip).parameters()))


def test_an_adapter_on_convolutions_stays_contiguous(tmp_path):
    plain = tiny("unet")
    plain.add_adapter(LoraConfig(r=2, target_modules=["conv1"], use_dora=True, init_lora_weights=False))
    fused = zoo.init_inference(copy.deepcopy(plain))
    assert_same(fused(**INPUTS), plain.eval().requires_grad_(False)(**INPUTS))
    fused.save_lora_adapter(tmp_path)
    assert safetensors.torch.load_file(tmp_path / "pytorch_lora_weights.safetensors")


def test_a_replaced_attention_survives_a_cast():
    clip = zoo.init_inference(tiny("clip"))
    path = next(path for path, _ in clip.named_modules() if path.endswith("self_attn"))
    clip.set_submodule(path, nn.Identity())
    assert list(zoo.report(clip.half()).skipped) == [path.removesuffix(".self_attn")]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(duplicate):
    plain, fused = pair("unet")
    fused(**INPUTS)
    other = duplicate(fused)
    fused.conv_in.weight.zero_()
    assert_same(other(**INPUTS), plain(**INPUTS))
    assert_fused(other)


def test_a_model_is_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        fused = zoo.init_inference(tiny("unet"))
        fused(**INPUTS), fused(**INPUTS)
        weights = [weakref.ref(parameter) for parameter in fused.parameters()]
        del fused
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_threads_share_a_model():
    plain, fused = pair("unet")
    calls, results = [inputs_for("unet", seed=seed) for seed in range(3)], {}

    def work(index):
        with torch.inference_mode(index == 1):
            results[index] = [fused(**calls[index]) for _ in range(3)][-1]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for index, inputs in enumerate(calls):
        assert_same(results[index], plain(**inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample": torch.zeros(2, 5, 8, 8)}, "5"),
        ({"sample": torch.zeros(2, 4, 8, 8, dtype=torch.bfloat16)}, "type"),
        ({"encoder_hidden_states": torch.zeros(2, 9, 25)}, "25"),
        ({"encoder_hidden_states": torch.zeros(3, 9, 24)}, "shape"),
    ],
)
def test_inputs_that_diffusers_refuses_are_refused(change, message):
    plain, fused = pair("unet")
    with pytest.raises(RuntimeError):
        plain(**INPUTS | change)
    with pytest.raises((RuntimeError, ValueError), match=message):
        fused(**INPUTS | change)
    assert_same(fused(**INPUTS), plain(**INPUTS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("container", [ResnetContainer, FeedForward])
def test_the_probe_catches_a_small_error(monkeypatch, container, dtype):
    original = container.__call__
    monkeypatch.setattr(container, "__call__", lambda *args: original(*args) * 1.001)
    with pytest.raises(UnsupportedError, match="differs from the original"):
        zoo.init_inference(tiny("unet"), dtype=dtype, strict=True)


def test_a_block_that_fails_the_probe_runs_its_original_code(monkeypatch):
    monkeypatch.setattr(ResnetContainer, "__call__", lambda self, ops, x, time: x)
    with pytest.warns(ZooWarning, match="a fused ResnetBlock2D"):
        plain, fused = pair("unet")
    assert_same(fused(**INPUTS), plain(**INPUTS))
    assert RESNET in zoo.report(fused).skipped


def test_a_cast_is_probed_when_it_is_first_used(monkeypatch):
    fused, attention = zoo.init_inference(tiny("vae")), CpuOps.attention

    def wrong_in_half(ops, query, *others):
        return attention(ops, query, *others) * (1 if query.dtype == torch.float32 else 1.2)

    monkeypatch.setattr(CpuOps, "attention", wrong_in_half)
    fused.half().decode(torch.randn(1, 4, 4, 4).half())
    (reason,) = zoo.report(fused).fallbacks
    assert reason.startswith("a fused Attention is off by")

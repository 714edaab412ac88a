"""Whole diffusers pipelines give the plain pipeline's image from the same seed."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict
from torch import nn

import zoo
from tests.diffusion import PROMPT_WIDTH, assert_fused, draw, pipeline, tiny
from zoo.errors import InputError, UnsupportedError, ZooWarning

IMAGE = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
MASK = (IMAGE[:, :1] > 0.5).float()
KINDS = {
    "StableDiffusionPipeline": {"num_images_per_prompt": 2, "height": 24, "width": 16},
    "StableDiffusionImg2ImgPipeline": {"image": IMAGE},
    "StableDiffusionInpaintPipeline": {"image": IMAGE, "mask_image": MASK},
    "StableDiffusionXLPipeline": {"negative_prompt": "a dog", "clip_skip": 0, "crops_coords_top_left": (2, 3)},
    "StableDiffusionControlNetPipeline": {"image": IMAGE, "controlnet_conditioning_scale": 0.7},
}


def pipelines(*args, **others):
    plain = pipeline(*args, **others)
    return plain, zoo.init_inference(copy.deepcopy(plain))


def assert_draw_alike(plain, fused, **options):
    expected, found = draw(plain, **options), draw(fused, **options)
    assert expected.std() > 0.1
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_images_match(kind):
    others = {"controlnet": tiny("controlnet")} if "ControlNet" in kind else {}
    plain, fused = pipelines(getattr(diffusers, kind), **others)
    assert type(fused) is type(plain)
    assert_draw_alike(plain, fused, **KINDS[kind])
    assert_fused(fused)
    models = {name for name, part in fused.components.items() if isinstance(part, nn.Module)}
    assert {path.partition(".")[0] for path in zoo.report(fused).fused} == models


def test_several_controlnets_are_each_fused():
    nets = [tiny("controlnet", seed) for seed in (1, 2)]
    plain, fused = pipelines(diffusers.StableDiffusionControlNetPipeline, controlnet=nets)
    assert_draw_alike(plain, fused, image=[IMAGE, 1 - IMAGE], guess_mode=True)
    assert_fused(fused)
    assert {"controlnet.nets.0.conv_in", "controlnet.nets.1.conv_in"} <= zoo.report(fused).fused.keys()


def lora(seed):
    """For the UNet's attention, feed-forward layers and convolutions, and for the text encoder."""
    torch.manual_seed(seed)
    targets = {"unet": ["to_q", "to_v", "to_out.0", "proj", "conv1", "conv"], "text_encoder": ["q_proj", "fc2"]}
    weights = {}
    for name, model in {"unet": tiny("unet"), "text_encoder": tiny("clip")}.items():
        model.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=targets[name], init_lora_weights=False))
        state = get_peft_model_state_dict(model)
        state = state if name == "unet" else convert_state_dict_to_diffusers(state)
        weights |= {f"{name}.{key}": value for key, value in state.items()}
    return weights


def test_loras_load_swap_merge_and_unload():
    plain, fused = pipelines()
    first, second = lora(1), lora(2)
    changes = [
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="a"),
        lambda pipe: (pipe.load_lora_weights(dict(second), adapter_name="b"), pipe.set_adapters("b")),
        lambda pipe: pipe.set_adapters(["a", "b"], [0.3, 0.6]),
        lambda pipe: pipe.unload_lora_weights(),
        lambda pipe: (pipe.load_lora_weights(dict(first)), pipe.fuse_lora(lora_scale=0.5), pipe.unload_lora_weights()),
    ]
    images = [draw(fused)]
    for change in changes:
        change(plain), change(fused)
        images.append(assert_draw_alike(plain, fused))
        assert (images[-1] - images[-2]).abs().max() > 0.01
        assert_fused(fused)
        if len(images) == 2:
            assert_draw_alike(plain, fused, cross_attention_kwargs={"scale": 0.5}, num_inference_steps=1)


def test_freeu_and_callbacks_take_effect():
    def halve_prompt(pipe, index, timestep, tensors):
        tensors["prompt_embeds"].mul_(0.5)
        return tensors

    plain, fused = pipelines()
    for pipe in (plain, fused):
        pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4)
    callback = {"callback_on_step_end": halve_prompt, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    assert_draw_alike(plain, fused, **callback)
    assert_fused(fused)


class Counting(AttnProcessor2_0):
    calls = 0

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, gain=1):
        self.calls += 1
        return gain * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_users_processor_is_kept_and_reported(when):
    plain, fused = pipeline(), pipeline()
    if when == "after":
        zoo.init_inference(fused)
    processors = [Counting(), Counting()]
    for pipe, processor in zip((plain, fused), processors, strict=True):
        pipe.unet.set_attn_processor(processor)
    if when == "before":
        with pytest.warns(ZooWarning, match=r"attn1 and 7 more unfused: the attention processor .*Counting is kept"):
            zoo.init_inference(fused)
    assert_draw_alike(plain, fused, cross_attention_kwargs={"gain": 0.5})
    report = zoo.report(fused)
    assert processors[0].calls == processors[1].calls == sum(report.fallbacks.values()) == 24
    assert set(report.skipped) == {f"unet.{name}".removesuffix(".processor") for name in plain.unet.attn_processors}
    assert "TransformerContainer" in {name for path, name in report.fused.items() if path.startswith("unet")}


def ip_adapter(unet):
    torch.manual_seed(3)
    projection = {"proj.weight": torch.randn(4 * PROMPT_WIDTH, 10), "proj.bias": torch.randn(4 * PROMPT_WIDTH)}
    projection |= {"norm.weight": torch.ones(PROMPT_WIDTH), "norm.bias": torch.zeros(PROMPT_WIDTH)}
    crossing = [name.removesuffix(".processor") for name in unet.attn_processors if "attn2" in name]
    weights = {
        f"{2 * index + 1}.to_{part}_ip.weight": torch.randn_like(unet.get_submodule(name).to_k.weight) / 5
        for index, name in enumerate(crossing)
        for part in "kv"
    }
    return {"image_proj": projection, "ip_adapter": weights}


def test_an_ip_adapter_is_kept_and_reported():
    plain, fused = pipelines()
    before, adapter = draw(fused), ip_adapter(plain.unet)
    for pipe in (plain, fused):
        pipe.load_ip_adapter(adapter, subfolder=None, weight_name=None, image_encoder_folder=None)
        pipe.set_ip_adapter_scale(0.6)
    found = assert_draw_alike(plain, fused, ip_adapter_image_embeds=[torch.randn(2, 1, 10)])
    assert (found - before).abs().max() > 0.01
    skipped = zoo.report(fused).skipped
    assert set(skipped.values()) == {"the attention processor IPAdapterAttnProcessor2_0 is kept"}
    assert all(path.endswith("attn2") for path in skipped)
    fused.unload_ip_adapter()
    assert zoo.report(fused).skipped == {}
    torch.testing.assert_close(draw(fused), before, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("switch", "processor"),
    [
        (lambda pipe: pipe.enable_attention_slicing(), "SlicedAttnProcessor"),
        (lambda pipe: pipe.unet.fuse_qkv_projections(), "FusedAttnProcessor2_0"),
    ],
    ids=["slicing", "fused"],
)
def test_diffusers_other_processors_are_kept(switch, processor):
    plain, fused = pipelines()
    switch(plain), switch(fused)
    assert_draw_alike(plain, fused, num_inference_steps=1)
    assert set(zoo.report(fused).fallbacks) == {f"the attention processor {processor} is kept"}


def test_offloading_comes_after_injection():
    plain, fused = pipelines()
    for pipe in (plain, fused):
        pipe.enable_model_cpu_offload(device="cpu")
    assert_draw_alike(plain, fused, num_inference_steps=1)
    with pytest.raises(InputError, match="offload"):
        zoo.init_inference(plain)


def test_a_component_that_no_policy_knows_is_left_and_reported():
    small = {"encoder_block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8)}
    vae = diffusers.AutoencoderTiny(**small, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1))
    vae.register_to_config(block_out_channels=(8, 8))
    plain = pipeline(vae=vae)
    fused = copy.deepcopy(plain)
    with pytest.raises(UnsupportedError, match="vae unfused: no policy knows the class AutoencoderTiny"):
        zoo.init_inference(fused, dtype="bfloat16", strict=True)
    assert type(fused.unet) is diffusers.UNet2DConditionModel
    assert torch.equal(draw(fused), draw(plain))
    with pytest.warns(ZooWarning, match="vae unfused"):
        zoo.init_inference(fused)
    assert zoo.report(fused).skipped == {"vae": "no policy knows the class AutoencoderTiny"}
    assert type(fused.vae) is diffusers.AutoencoderTiny
    torch.testing.assert_close(draw(fused), draw(plain), rtol=0, atol=1e-3)


def test_a_pipeline_saves_shares_its_parts_and_reverts(tmp_path):
    plain, fused = pipelines()
    fused.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert torch.equal(draw(loaded), draw(plain))

    other = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(fused)
    assert_draw_alike(diffusers.StableDiffusionImg2ImgPipeline.from_pipe(plain), other, image=IMAGE)
    assert_fused(other)

    assert zoo.revert(fused) is fused
    assert torch.equal(draw(fused), draw(plain))
    for name in ("unet", "vae", "text_encoder"):
        assert list(map(type, getattr(fused, name).modules())) == list(map(type, getattr(plain, name).modules()))
        assert all(p.is_contiguous() and p.requires_grad for p in getattr(fused, name).parameters())


def test_the_report_of_a_pipeline_fits_a_screen():
    text = repr(zoo.report(zoo.init_inference(pipeline())))
    assert "ResnetContainer" in text
    assert len(text.splitlines()) < 20

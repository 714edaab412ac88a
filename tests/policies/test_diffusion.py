"""Each model that is fused block by block gives what the plain one does."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.diffusion import MODELS, PROMPT_TOKENS, assert_fused, assert_same, inputs_for, pair, tiny
from zoo import compat
from zoo.policies.registry import block_policies

CONTAINERS = {
    "unet": {"ResnetContainer", "UpsampleContainer", "DownsampleContainer", "ImageTransformerContainer"},
    "unet_xl": {"TransformerContainer", "ImageTransformerContainer"},
    "unet_2d": {"ResnetContainer", "ImageAttentionContainer", "GroupNormContainer"},
    "controlnet": {"ResnetContainer", "TransformerContainer", "ConvContainer"},
    "vae": {"ResnetContainer", "ImageAttentionContainer", "UpsampleContainer", "DownsampleContainer"},
    "clip": {"EncoderContainer"},
    "clip_projection": {"EncoderContainer", "LinearContainer"},
    "dit": {"ImageAttentionContainer"},
    "pixart": {"ImageAttentionContainer"},
    "flux": {"JointAttentionContainer"},
}
VARIANTS = [
    ("unet", {"only_cross_attention": (True, False), "upcast_attention": True, "mid_block_scale_factor": 2}),
    ("unet", {"resnet_time_scale_shift": "scale_shift", "downsample_padding": 0, "conv_in_kernel": 5}),
    ("unet", {"dropout": 0.5, "attention_head_dim": (1, 2)}),
    ("unet_2d", {"downsample_type": "resnet", "upsample_type": "resnet", "attention_head_dim": None}),
    ("vae", {"mid_block_add_attention": False, "use_quant_conv": False, "use_post_quant_conv": False}),
    ("clip", {"attn_implementation": "eager", "hidden_act": "gelu_new"}),
    ("dit", {"activation_fn": "geglu", "attention_bias": False}),
]


def test_every_policy_has_a_test_model():
    of_diffusers = {name for name, policy in block_policies().items() if not policy.model_types}
    assert {cls.__name__ for name, (cls, _) in MODELS.items() if not name.startswith("clip")} == of_diffusers


@pytest.mark.parametrize("name", MODELS)
def test_outputs_match(name):
    plain, fused = pair(name)
    assert_same(fused(**inputs_for(name)), plain(**inputs_for(name)))
    assert_fused(fused)
    assert CONTAINERS[name] <= set(zoo.report(fused).fused.values())


@pytest.mark.parametrize("name", ["unet", "vae"])
def test_outputs_match_on_each_back_end(name, target):
    plain, fused = pair(name)
    assert_same(fused(**inputs_for(name)), plain(**inputs_for(name)))
    assert_fused(fused)
    assert zoo.report(fused).backend == target


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_other_configs_match(name, changes):
    plain, fused = pair(name, **changes)
    assert_same(fused(**inputs_for(name)), plain(**inputs_for(name)))
    assert_fused(fused)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", ["unet_xl", "vae", "clip", "flux"])
def test_half_types_are_as_exact_as_diffusers(name, dtype):
    plain = tiny(name).requires_grad_(False).to(dtype)
    fused, inputs = zoo.init_inference(copy.deepcopy(plain)), inputs_for(name, dtype=dtype)
    ours, theirs = fused(**inputs)[0], plain(**inputs)[0]
    exact = plain.float()(**compat.map_tensors(lambda x: x.float() if x.dtype == dtype else x, inputs))[0]
    assert ours.dtype == dtype
    assert torch.dist(ours.float(), exact) <= 1.5 * torch.dist(theirs.float(), exact)
    assert_fused(fused)


@pytest.fixture(scope="module")
def unets():
    return pair("unet")


@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(2, 13), st.integers(2, 13))
def test_any_size_of_latents_matches(unets, batch, height, width):
    plain, fused = unets
    inputs = inputs_for("unet", batch, (height, width))
    found = fused(**inputs)
    assert_same(found, plain(**inputs))
    assert found.sample.is_contiguous()
    assert_fused(fused)


def test_batches_and_sizes_by_turns_leave_earlier_results_alone(unets):
    plain, fused = unets
    calls = [
        inputs_for("unet", batch, size, seed) for size in [(8, 8), (6, 10)] for seed, batch in enumerate([1, 4, 1])
    ]
    results = [fused(**inputs) for inputs in calls]
    for found, inputs in zip(results, calls, strict=True):
        assert_same(found, plain(**inputs))


@pytest.mark.parametrize("timestep", [7, 7.5, torch.tensor(7), torch.tensor([7.5])], ids=repr)
def test_each_form_of_timestep_matches(unets, timestep):
    plain, fused = unets
    inputs = inputs_for("unet") | {"timestep": timestep}
    assert_same(fused(*inputs.values()), plain(**inputs))


def test_sdxl_conditions_take_effect():
    plain, fused = pair("unet_xl")
    first, other = inputs_for("unet_xl"), inputs_for("unet_xl", seed=2)
    time_ids = first["added_cond_kwargs"] | {"time_ids": other["added_cond_kwargs"]["time_ids"]}
    results = []
    for change in [{}, {"added_cond_kwargs": time_ids}, {"timestep_cond": other["timestep_cond"]}]:
        results.append(fused(**first | change, return_dict=False))
        assert_same(results[-1], plain(**first | change, return_dict=False))
    assert all(torch.dist(results[0][0], result[0]) > 0.1 for result in results[1:])
    assert_fused(fused)


def test_controlnet_and_adapter_residuals_take_effect(unets):
    plain, fused = unets
    down, middle = pair("controlnet")[1](**inputs_for("controlnet"), return_dict=False)
    inputs = inputs_for("unet")
    for residuals in [
        lambda: {"down_block_additional_residuals": down, "mid_block_additional_residual": middle},
        lambda: {"down_intrablock_additional_residuals": [down[1], down[3]]},
    ]:
        found = fused(**inputs, **residuals())
        assert_same(found, plain(**inputs, **residuals()))
        assert torch.dist(found.sample, fused(**inputs).sample) > 0.1
    assert_fused(fused)


def test_a_prompt_mask_takes_effect(unets):
    plain, fused = unets
    inputs = inputs_for("unet") | {"encoder_attention_mask": torch.arange(PROMPT_TOKENS) < torch.tensor([[3], [7]])}
    assert_same(fused(**inputs), plain(**inputs))
    assert_fused(fused)


def test_a_prompt_changed_in_place_takes_effect(unets):
    plain, fused = unets
    inputs = inputs_for("unet")
    for _ in range(3):
        assert_same(fused(**inputs), plain(**inputs))
        inputs["encoder_hidden_states"].numpy()[1, 2] *= -3  # torch does not see this


def test_the_vae_encodes_decodes_and_tiles():
    plain, fused = pair("vae")
    image, latents = inputs_for("vae", size=(13, 10))["sample"], torch.randn(2, 4, 13, 10)
    results = []
    for switch in ["disable_tiling", "enable_tiling", "enable_slicing"]:
        for vae in (plain, fused):
            getattr(vae, switch)()
        assert_same(fused.encode(image).latent_dist.parameters, plain.encode(image).latent_dist.parameters)
        results.append(fused.decode(latents))
        assert_same(results[-1], plain.decode(latents))
    assert not torch.allclose(results[0].sample, results[1].sample, atol=1e-2)
    assert_fused(fused)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_clip_gives_hidden_states_and_follows_padding(implementation):
    plain, fused = pair("clip_projection", attn_implementation=implementation)
    mask = torch.ones(2, PROMPT_TOKENS, dtype=torch.long)
    mask[0, 5:] = mask[1, :2] = 0
    inputs = inputs_for("clip") | {"attention_mask": mask, "output_hidden_states": True}
    assert_same(fused(**inputs), plain(**inputs))
    assert_fused(fused)


def test_clip_gives_attention_weights_by_the_slow_path():
    plain, fused = pair("clip", attn_implementation="eager")
    found = fused(**inputs_for("clip"), output_attentions=True)
    assert len(found.attentions) == 2
    assert_same(found, plain(**inputs_for("clip"), output_attentions=True))
    assert zoo.report(fused).fallbacks == {"attention weights were asked for": 2}

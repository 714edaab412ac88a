"""Exporting diffusers models, and loading them and pipelines by name."""

import json

import diffusers
import peft
import pytest
import torch

from tests.diffusion import assert_same, draw, inputs_for, pipeline, tiny
from zoo import checkpoint
from zoo.errors import UnsupportedError, ZooWarning
from zoo.parallel import join_world

WEIGHTS = "diffusion_pytorch_model.safetensors"


def export(model, folder, **options):
    checkpoint.save_pretrained(model, folder, join_world(torch.device("cpu")), {}, **options)


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def lora(**options):
    targets = ["to_q", "to_out.0", "conv1"]
    return peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False, **options)


def test_an_export_replaces_the_last_one_and_loads_in_diffusers(tmp_path):
    first, second = tiny("unet").to(memory_format=torch.channels_last), tiny("unet", seed=1)
    export(first, tmp_path, max_shard_size="200KB")
    assert len(set(json.loads((tmp_path / f"{WEIGHTS}.index.json").read_text())["weight_map"].values())) > 1
    assert_same_weights(diffusers.UNet2DConditionModel.from_pretrained(tmp_path), first)
    export(second, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", WEIGHTS}
    assert_same_weights(diffusers.UNet2DConditionModel.from_pretrained(tmp_path), second)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "alpha_pattern": {"conv1": 1}}], ids=["lora", "dora"])
def test_a_pipeline_loads_an_exported_lora_with_its_alpha(tmp_path, options):
    trained, fresh = pipeline(), pipeline()
    trained.unet.add_adapter(lora(**options), "style")
    export(trained.unet, tmp_path)
    fresh.load_lora_weights(tmp_path)
    assert_same(draw(fresh, num_inference_steps=1), draw(trained, num_inference_steps=1))


def test_a_transformer_loads_an_exported_lora(tmp_path):
    trained, fresh = tiny("flux"), tiny("flux")
    trained.add_adapter(lora())
    export(trained, tmp_path)
    fresh.load_lora_adapter(tmp_path, use_safetensors=True)
    with torch.no_grad():
        assert_same(fresh(**inputs_for("flux")), trained(**inputs_for("flux")))


def test_a_model_whose_lora_was_unloaded_is_exported_whole(tmp_path):
    model = tiny("unet")
    model.add_adapter(lora())
    model.fuse_lora()
    model.unload_lora()
    export(model, tmp_path)
    assert_same_weights(diffusers.UNet2DConditionModel.from_pretrained(tmp_path), model)


def test_an_export_says_what_an_adapter_file_cannot_hold(tmp_path):
    model = tiny("unet")
    model.add_adapter(lora())
    model.conv_in.requires_grad_(True)
    with pytest.warns(ZooWarning, match="not conv_in.weight"):
        export(model, tmp_path)
    model.add_adapter(peft.LoHaConfig(target_modules=["to_k"]), "other")
    with pytest.raises(UnsupportedError, match="LoHaConfig"):
        export(model, tmp_path)
    model.set_adapter(["default", "other"])
    with pytest.raises(UnsupportedError, match="one adapter"):
        export(model, tmp_path)

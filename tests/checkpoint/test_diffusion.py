"""Exporting diffusers models, and loading them and pipelines by name."""

import fractions
import json
import os
import shutil
import sys

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import zoo
from tests.diffusion import assert_fused, assert_same, draw, inputs_for, pipeline, tiny
from zoo import checkpoint
from zoo.cli import app
from zoo.errors import InputError, LoadError, UnsupportedError, ZooWarning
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


def drop_weight(file):
    weights = load_file(file)
    del weights[next(name for name in sorted(weights) if name.endswith("weight"))]
    save_file(weights, file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pipeline().to(torch.bfloat16).save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "pipeline")


def test_a_pipeline_loads_in_its_stored_type_or_the_one_asked_for(saved):
    plain = pipeline().to(torch.bfloat16)
    loaded = checkpoint.load_model(saved, None, None, False)
    for name in ("unet", "vae", "text_encoder"):
        assert_same_weights(getattr(loaded, name), getattr(plain, name))
    fused = zoo.init_inference(str(saved), dtype="float32", device="cpu", verify=False)
    assert_same(draw(fused, num_inference_steps=1), draw(plain.to(torch.float32), num_inference_steps=1))
    assert_fused(fused)


@pytest.mark.parametrize("options", [{}, {"safe_serialization": False}, {"max_shard_size": "20KB"}], ids=str)
def test_a_model_loads_in_its_stored_type(tmp_path, options):
    model = tiny("vae").half()
    model.save_pretrained(tmp_path, **options)
    assert_same_weights(checkpoint.load_model(tmp_path, None, None, False), model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: drop_weight(folder / "unet" / WEIGHTS), "lack 1 weights"),
        (lambda folder: drop_weight(folder / "text_encoder/model.safetensors"), "lack 1 weights"),
        (lambda folder: (folder / "vae" / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
        (lambda folder: os.truncate(folder / "vae" / WEIGHTS, 20000), "Could not load"),
        (lambda folder: os.truncate(folder / "model_index.json", 20), "model_index.json"),
        (lambda folder: edit_json(folder / "unet/config.json", block_out_channels=[16]), "block_out_channels"),
    ],
)
def test_a_damaged_pipeline_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(LoadError, match=message):
        zoo.init_inference(folder)
    assert torch.get_default_dtype() == torch.float32


def test_a_shard_that_lacks_what_its_index_lists_is_refused(tmp_path):
    tiny("vae").save_pretrained(tmp_path, max_shard_size="20KB")
    drop_weight(min(tmp_path.glob("*.safetensors")))
    with pytest.raises(LoadError, match="lack 1 weights"):
        zoo.init_training(tmp_path)


def test_pickled_objects_are_refused(folder):
    (folder / "vae" / WEIGHTS).unlink()
    torch.save({"weight": fractions.Fraction(1, 2)}, folder / "vae/diffusion_pytorch_model.bin")
    with pytest.raises(LoadError, match="will not unpickle"):
        zoo.init_inference(folder / "vae")


@pytest.mark.parametrize("part", ["", "vae"], ids=["pipeline", "model"])
def test_code_in_the_folder_runs_only_if_trusted(folder, part, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    name, mark = f"own_{part}", tmp_path / "ran"
    code = f"import diffusers\nopen({str(mark)!r}, 'w').close()\nclass Own(diffusers.AutoencoderKL): pass\n"
    (folder / "vae" / f"{name}.py").write_text(code)
    edit_json(folder / "model_index.json", vae=[name, "Own"])
    edit_json(folder / "vae/config.json", auto_map={"AutoModel": f"{name}.Own"})
    with pytest.raises(LoadError, match="trust_remote_code"):
        checkpoint.load_model(folder / part, None, None, False)
    assert not mark.exists()
    loaded = checkpoint.load_model(folder / part, None, None, True)
    assert type(loaded if part else loaded.vae).__name__ == "Own"


def test_without_diffusers_the_error_names_the_extra(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(LoadError, match=r"zoo-engine\[diffusers\]"):
        zoo.init_inference(saved)


def test_training_refuses_the_folder_of_a_pipeline(saved):
    with pytest.raises(InputError, match=r"pipe\.unet"):
        zoo.init_training(saved)


@pytest.mark.parametrize("part", ["", "unet"], ids=["pipeline", "model"])
@pytest.mark.parametrize("command", ["generate", "bench", "train"])
def test_the_commands_refuse_a_diffusers_folder(saved, part, command, tmp_path):
    (data := tmp_path / "data.txt").write_text("a cat")
    rest = {"generate": ["a cat"], "bench": [], "train": ["--data", str(data), "--output", str(tmp_path / "out")]}[
        command
    ]
    result = CliRunner().invoke(app, [command, str(saved / part), *rest])
    assert f"is a diffusers {'model' if part else 'pipeline'}" in str(result.exception)


def test_a_text_encoder_is_probed_on_the_weights_in_its_files(saved):
    engine = zoo.init_training(saved / "text_encoder", strict=True)
    assert_fused(engine)
    expected = tiny("clip").bfloat16().float().state_dict()
    torch.testing.assert_close(engine.full_state_dict(), dict(expected), rtol=0, atol=0)


def test_peft_loads_the_export_of_its_wrapper(tmp_path):
    model = peft.get_peft_model(tiny("vae"), lora())
    zoo.init_training(model, device="cpu", verify=False).save_pretrained(tmp_path)
    assert_same_weights(peft.PeftModel.from_pretrained(tiny("vae"), tmp_path), model)

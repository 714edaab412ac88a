"""Loading a whole model from a folder."""

import json
import os

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import zoo
from tests.models import assert_close, assert_fused, assert_same_tokens, prompt, tiny
from zoo.errors import LoadError
from zoo.ops.cpu.memory import is_in_arena


@pytest.mark.parametrize("auto", [hf.AutoModelForCausalLM, hf.AutoModel, hf.AutoModelForTokenClassification])
def test_a_folder_loads_as_the_class_that_saved_it(auto, tmp_path):
    plain, ids = tiny("gpt2", auto), prompt(1, 5)
    plain.save_pretrained(tmp_path)
    model = zoo.init_inference(tmp_path)
    assert isinstance(model, type(plain))
    assert_close(model(ids)[0], plain(ids)[0])
    assert_fused(model)


def test_dtype_is_the_checkpoints_unless_given(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert zoo.init_inference(str(tmp_path)).dtype == torch.bfloat16
    model = zoo.init_inference(str(tmp_path), dtype="float32")
    assert_same_tokens(hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), model, prompt(1, 5))


def test_weights_outlive_their_file(tmp_path):
    plain = tiny(vocab_size=20000)
    plain.save_pretrained(tmp_path)
    model = zoo.init_inference(tmp_path)
    assert all(map(is_in_arena, model.parameters()))
    os.truncate(tmp_path / "model.safetensors", 0)
    assert_same_tokens(plain, model, prompt(1, 5))


def drop_a_tensor(shard):
    save_file({name: value.clone() for name, value in list(load_file(shard).items())[1:]}, shard, {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: os.truncate(shard, shard.stat().st_size - 9), "model-00002-of-.* is truncated"),
        (lambda shard: os.truncate(shard, 0), "model-00002-of-.* is truncated"),
        (os.remove, "model-00002-of-"),
        (lambda shard: [os.remove(path) for path in shard.parent.glob("model*")], "model.safetensors"),
        (drop_a_tensor, "lack 1 weights, such as model.layers"),
        (lambda shard: os.remove(shard.parent / "config.json"), "There is no .*config.json"),
    ],
)
def test_damaged_folders(damage, message, tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="50KB")
    damage(next(tmp_path.glob("model-00002-*")))
    with pytest.raises(OSError, match=message) as caught:
        zoo.init_inference(tmp_path)
    assert isinstance(caught.value, zoo.ZooError)


def test_remote_code_does_not_run_unasked(tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(zoo.ZooError, match="trust_remote_code"):
        zoo.init_inference(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [("lora/adapter_config.json", "is a file"), ("lora", "only a PEFT adapter"), ("a/b/c", "no folder 'a/b/c' here")],
)
def test_what_is_no_models_folder_is_named_for_what_it_is(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    with pytest.raises(LoadError, match=message):
        zoo.init_inference(source)

"""Exports of fused and sharded models, against what the libraries save."""

import copy
import json
import os
import resource

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.checkpoint.test_sliced import (
    assert_same_tensors,
    bert,
    mixtral,
    peak_growth,
    save_with_remote_code,
    shard,
    wide,
)
from tests.models import FAMILIES, assert_close, fuse, prompt, tiny, widen
from zoo.checkpoint import export, full_state_dict, load_model, save_pretrained
from zoo.errors import CheckpointError, InputError, UnsupportedError
from zoo.ops.cpu.memory import return_freed_memory
from zoo.parallel import join_world


def stored_tensors(folder):
    return dict(sorted(item for path in folder.glob("*.safetensors") for item in load_file(path).items()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def all_as(model, dtype):
    return dict.fromkeys(model.state_dict(), dtype)


def export_sharded(model, folder, dtypes, shard_size=None, offload=False):
    world = join_world()
    sharded_class = type(shard(model, world, shard_size, offload))
    save_pretrained(model, folder, world, dtypes, "10KB")
    assert type(model) is sharded_class
    return full_state_dict(model, world)


def assert_as_transformers_saves(model, folder):
    model.save_pretrained(folder / "expected")
    assert_same_tensors(stored_tensors(folder), stored_tensors(folder / "expected"))
    for path in (folder / "expected").glob("*.json"):
        assert json.loads((folder / path.name).read_text()) == json.loads(path.read_text())
    loaded = load_model(folder, None, None, False)
    assert type(loaded) is type(model)
    assert_same_tensors(dict(loaded.named_parameters()), dict(model.named_parameters()))  # ties appear once


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_model_exports_as_the_plain_one(family, tmp_path):
    plain = tiny(family)
    plain.generation_config.max_new_tokens = 7
    model = fuse(plain)
    save_pretrained(model, tmp_path, join_world(), all_as(model, torch.bfloat16))
    assert model.config.dtype == plain.config.dtype != torch.bfloat16
    assert_as_transformers_saves(plain.bfloat16(), tmp_path)


def joined_in_the_file():
    """Its checkpoints hold q, k and v as one matrix."""
    config = hf.NomicBertConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    return hf.NomicBertModel(config)


@pytest.mark.parametrize(
    ("make", "size", "options"),
    [
        (lambda: tiny("gpt2"), 3, ()),
        (lambda: tiny("llama"), 2, (2, True)),
        (lambda: tiny("opt"), 2, (1,)),
        (bert, 3, ()),
        (mixtral, 2, ()),
        (joined_in_the_file, 2, ()),
        pytest.param(lambda: tiny("bloom"), 4, (2,), marks=pytest.mark.slow),
    ],
)
def test_a_sharded_model_exports_as_the_plain_one(make, size, options, ranks, tmp_path):
    model = make()
    for state in ranks(size).run(export_sharded, model, tmp_path, all_as(model, torch.float16), *options):
        assert_same_tensors(state, model.state_dict())
        assert len(set(map(id, state.values()))) == len(list(model.parameters()))
    assert (tmp_path / "model.safetensors.index.json").exists() or make is joined_in_the_file
    assert_as_transformers_saves(model.half(), tmp_path)


def test_any_module_gets_one_file_and_a_state_dict_of_copies(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    save_pretrained(model, tmp_path / "new" / "folder", join_world(), {}, max_shard_size=1)
    assert os.listdir(tmp_path / "new" / "folder") == ["model.safetensors"]
    state, expected = full_state_dict(model, join_world()), copy.deepcopy(model.state_dict())
    widen(model)
    assert_same_tensors(state, expected)
    assert_same_tensors(stored_tensors(tmp_path / "new" / "folder"), dict(sorted(expected.items())))


def export_adapter(model, folder):
    gathered, gather = [], export.gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "gather", lambda tensor, dtype: gathered.append(tensor) or gather(tensor, dtype))
        save_pretrained(shard(model, join_world()), folder, join_world(), {}, 1)
    return len(gathered)


@pytest.mark.parametrize("is_peft_model", [True, False])
def test_an_adapter_loads_in_plain_peft(is_peft_model, ranks, tmp_path):
    config = peft.LoraConfig(r=1, target_modules=["q_proj"], modules_to_save=["lm_head"], use_dora=is_peft_model)
    model, ids = tiny(), prompt(1, 5)
    if is_peft_model:
        model = peft.get_peft_model(model, config, adapter_name="mine")
    else:
        model.add_adapter(config)
    for parameter in model.eval().parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter)
    counts = ranks(2).run(export_adapter, model, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert counts == [sum(p.requires_grad for p in model.parameters())] * 2
    assert_close(peft.PeftModel.from_pretrained(tiny(), tmp_path)(ids).logits, model(ids).logits)
    assert "FSDP" not in (tmp_path / "adapter_config.json").read_text()


def test_trusted_remote_code_is_exported_with_its_model(tmp_path):
    save_with_remote_code(tmp_path / "source")
    model = load_model(tmp_path / "source", None, None, True)
    save_pretrained(model, tmp_path, join_world(), {})
    assert type(load_model(tmp_path, None, None, True)).__name__ == "Homemade"


def test_a_learned_prompt(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, ids = peft.get_peft_model(tiny(), config), prompt(1, 5)
    save_pretrained(model, tmp_path, join_world(), {})
    assert_close(peft.PeftModel.from_pretrained(tiny(), tmp_path)(ids).logits, model(ids).logits)


def test_an_export_replaces_the_last_and_keeps_other_files(tmp_path):
    others = {"tokenizer.json", "model-notes.safetensors.txt"}
    for name in (*others, "adapter_config.json"):
        (tmp_path / name).write_text("{}")
    (tmp_path / ".zoo-export").mkdir()
    (tmp_path / ".zoo-export" / "7").write_text("left by a killed export")
    for family, size in (("llama", "10KB"), ("opt", "200KB"), ("gpt2", "1GB"), ("bloom", "50KB")):
        model = tiny(family)
        save_pretrained(model, tmp_path, join_world(), {}, size)
        assert_same_tensors(load_model(tmp_path, None, None, False).state_dict(), model.state_dict())
        weights = {"model.safetensors"}
        if size != "1GB":
            index = tmp_path / "model.safetensors.index.json"
            weights = {index.name, *json.loads(index.read_text())["weight_map"].values()}
        assert set(os.listdir(tmp_path)) == others | weights | {"config.json", "generation_config.json"}


def export_and_fail(model, folder, dtypes, file_limit):
    world, limits = join_world(), resource.getrlimit(resource.RLIMIT_FSIZE)
    shard(model, world)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit or limits[0], limits[1]))  # writes fail as on a full disk
    try:
        with pytest.raises(Exception) as caught:
            save_pretrained(model, folder, world, dtypes, "10KB")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize(
    ("dtype", "file_limit", "error", "message"),
    [
        (torch.float32, 100, CheckpointError, "Could not export"),  # in config.json
        (torch.float32, 30_000, CheckpointError, "Could not export"),  # in a later shard
        (torch.float16, None, InputError, "model.norm.weight holds 100000, which overflows torch.float16"),
    ],
)
def test_a_failure_reaches_all_ranks_and_leaves_the_last_export(dtype, file_limit, error, message, ranks, tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="10KB")
    before, model = contents(tmp_path), tiny(intermediate_size=200)
    model.model.norm.weight.data[-1] = 1e5  # in the last rank's rows
    for found, text in ranks(2).run(export_and_fail, model, tmp_path, all_as(model, dtype), file_limit):
        assert found is error and message in text
    assert contents(tmp_path) == before


def test_bad_arguments(tmp_path):
    class WithExtraState(torch.nn.Module):
        def get_extra_state(self):
            return "text"

    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"Could not export to .*file"):
        save_pretrained(tiny(), tmp_path / "file", join_world(), {})
    for size in ("large", 0, None):
        with pytest.raises(InputError, match="max_shard_size"):
            save_pretrained(tiny(), tmp_path, join_world(), {}, size)
    with pytest.raises(UnsupportedError, match="_extra_state is not a tensor"):
        save_pretrained(WithExtraState(), tmp_path, join_world(), {})


def measure_export(folder):
    world = join_world()
    save_pretrained(shard(tiny(), world), folder, world, {})  # so that imports do not count
    model = shard(wide(), world)
    return_freed_memory()
    return peak_growth(lambda: save_pretrained(model, folder, world, {}, "20MB"))


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's memory counters")
def test_extra_memory_is_near_one_shard(ranks, tmp_path):
    growth = ranks(2).run(measure_export, tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) > 190e6
    assert growth[0] < 40e6 and growth[1] < 20e6  # the writer holds a shard and the next tensor

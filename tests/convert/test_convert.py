"""`zoo convert` on Hugging Face files and zoo's own checkpoints."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import zoo
from tests.checkpoint.test_sliced import bert, edit_config, mixtral, peak_growth, rewrite, save_bin, untie, wide
from tests.convert.samples.deepspeed.make import CONFIG
from tests.models import FAMILIES, assert_close, prompt, tiny
from tests.training.runs import batches, share, steady
from zoo.cli import app
from zoo.convert.conversion import convert
from zoo.convert.destination import staged
from zoo.errors import CheckpointError, InputError, LoadError, UnsupportedError

SAMPLE = Path(__file__).parents[1] / "checkpoint" / "samples" / "rank_shards_version1"


def stored(folder):
    return {key: tensor for path in folder.glob("model*.safetensors") for key, tensor in load_file(path).items()}


def assert_same(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_holds(folder, model, state=None):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert loaded.config.architectures == [type(model).__name__]
    assert_same(loaded.state_dict(), state or model.state_dict())
    return loaded


@pytest.fixture
def source(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("make", [lambda: tiny("gpt2"), lambda: tiny("bloom-odd-untied").half(), bert, mixtral])
@pytest.mark.parametrize("form", ["safetensors", "bin", "sharded bin", "legacy bin"])
def test_files_convert_to_what_transformers_saves(make, form, tmp_path):
    model = make()
    model.save_pretrained(tmp_path / "expected")
    if form == "safetensors":
        model.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    else:
        save_bin(model, tmp_path / "in", shards=3 if form == "sharded bin" else 1, is_zip=form != "legacy bin")
    convert(tmp_path / "in", tmp_path / "out", max_shard_size="10KB")
    assert len(list(tmp_path.glob("out/model-*"))) > 1
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "expected"))
    assert_holds(tmp_path / "out", model)


def test_the_command_casts_and_carries_the_other_files(source, tmp_path):
    hf.GenerationConfig(max_new_tokens=7).save_pretrained(source)
    (source / "merges.txt").write_text("a b")
    result = CliRunner().invoke(app, ["convert", str(source), str(tmp_path / "out"), "--dtype", "bf16"])
    assert "Converted safetensors" in result.output
    assert assert_holds(tmp_path / "out", tiny("gpt2").bfloat16()).generation_config.max_new_tokens == 7
    assert (tmp_path / "out" / "merges.txt").read_text() == "a b"


@pytest.mark.slow
def test_a_hub_name(tmp_path):
    convert("distilbert/distilgpt2", tmp_path)
    assert_holds(tmp_path, hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    assert hf.AutoTokenizer.from_pretrained(tmp_path)("Hello").input_ids == [15496]


def test_a_bare_file_needs_a_config(source, tmp_path):
    path = tmp_path / "weights.pt"
    torch.save(tiny("gpt2").state_dict(), path)
    with pytest.raises(InputError, match="Pass --config"):
        convert(path, tmp_path / "out")
    convert(path, tmp_path / "out", config=str(source))
    assert_holds(tmp_path / "out", tiny("gpt2"))


def test_a_models_spare_weights_are_kept(source, tmp_path):
    rewrite(source, lambda tensors: tensors | {"value_head": torch.ones(3, dtype=torch.int8)})
    convert(source, tmp_path / "out")
    assert_same(stored(tmp_path / "out"), stored(source))


def train_and_save(source, folder):
    engine = zoo.init_training(source, zero_stage=3, lr=0.01)
    for batch in batches(2):
        engine.train_step(share(batch, engine))
        engine.save_checkpoint(folder)
    return engine.full_state_dict()


def test_the_newest_training_checkpoint_needs_no_config(ranks, tmp_path):
    model = steady("llama-biases-tied")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "merges.txt").write_text("a b")
    state = ranks(2).run(train_and_save, tmp_path / "base", tmp_path / "run")[0]
    assert "global_step2" in convert(tmp_path / "run", tmp_path / "run" / "out")
    assert assert_holds(tmp_path / "run" / "out", model, state).generation_config.max_new_tokens == 7
    assert (tmp_path / "run" / "out" / "merges.txt").exists()
    shutil.rmtree(tmp_path / "base")
    assert "found no tokenizer" in convert(tmp_path / "run" / "global_step2", tmp_path / "run" / "out", overwrite=True)
    with open(next(tmp_path.glob("run/global_step2/*rank1*")), "r+b") as file:
        file.write(b"x")
    with pytest.raises(CheckpointError, match=r"rank1\.safetensors was altered"):
        convert(tmp_path / "run", tmp_path / "other")


def test_a_deepspeed_checkpoint(tmp_path, monkeypatch):
    folder = Path(__file__).parent / "samples" / "deepspeed" / "zero3-bf16"
    hf.GPT2Config(**CONFIG).save_pretrained(config := str(tmp_path / "config"))
    with pytest.raises(InputError, match="no place for 2 weights"):  # the sample's model has buffers of its own
        convert(folder, tmp_path / "out", config=config)
    monkeypatch.setattr("zoo.convert.match.COMPUTED", re.compile("^(scale|counts)$"))
    assert "DeepSpeed" in convert(folder, tmp_path / "out", config=config)
    expected = load_file(folder / "expected.tensors")
    assert_holds(tmp_path / "out", tiny("gpt2"), {key: t for key, t in expected.items() if "." in key})


@pytest.mark.parametrize("name", ["gpt2", "llama-dist"])
def test_a_megatron_checkpoint(name, tmp_path):
    folder = Path(__file__).parent / "samples" / "megatron" / name
    assert "Megatron" in convert(folder, tmp_path)
    model, expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path), load_file(folder / "expected.tensors")
    assert_close(model(expected["ids"]).logits, expected["logits"][..., : model.config.vocab_size])


def test_a_lora_checkpoint_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    zoo.init_training(peft.get_peft_model(steady(), peft.LoraConfig(r=2))).save_checkpoint(tmp_path / "run")
    with pytest.raises(UnsupportedError, match="LoRA"):
        convert(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("variant", [*FAMILIES, "llama-biases-tied"])
@pytest.mark.parametrize("size", [2, 3])
def test_rank_shards_round_trip(variant, size, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.checkpoint.stored.PIECE", 1000)
    model = tiny(variant).bfloat16()
    model.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "split", tp=size)
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("split/rank-*"))]
    assert len(sizes) == size and sizes[-1] < 0.6 * (tmp_path / "in" / "model.safetensors").stat().st_size
    convert(tmp_path / "split", tmp_path / "out")
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "in"))
    assert_same(zoo.init_inference(tmp_path / "split").state_dict(), model.state_dict())


def split_logits(folder, ids):
    return zoo.init_inference(folder, tp_size=2)(ids).logits


@pytest.mark.parametrize("size", [2, 3])
def test_rank_shards_load_on_any_number_of_ranks(size, source, ranks, tmp_path):
    convert(source, tmp_path / "split", tp=size)
    ids = prompt(2, 5)
    for logits in ranks(2).run(split_logits, tmp_path / "split", ids):
        assert_close(logits, tiny("gpt2")(ids).logits)


def sample_model():
    """The sample holds this model on 2 ranks. It must never be written again."""
    model = tiny("gpt2", n_embd=4, n_head=2, n_layer=1, n_positions=3, vocab_size=5)
    for parameter in model.parameters():
        parameter.data = torch.arange(float(parameter.numel())).view(parameter.shape)
    return model


def test_the_version_1_sample_loads(tmp_path):
    convert(SAMPLE, tmp_path)
    assert_holds(tmp_path, sample_model())


def edit_manifest(folder, **changes):
    path = folder / "zoo_shards.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_manifest(f, version=2), "version 2.*Upgrade zoo"),
        (lambda f: edit_manifest(f, splits={}), "zoo_shards.json is damaged"),
        (lambda f: os.truncate(f / "zoo_shards.json", 9), "zoo_shards.json is damaged"),
        (lambda f: os.remove(f / "rank-1-of-2.safetensors"), "rank-1-of-2.safetensors is missing"),
        (lambda f: os.truncate(f / "rank-0-of-2.safetensors", 99), "rank-0-of-2.safetensors is missing, truncated"),
        (lambda f: shutil.copy(f / "rank-0-of-2.safetensors", f / "rank-1-of-2.safetensors"), "do not make a whole"),
    ],
)
def test_damaged_rank_shards(damage, message, tmp_path):
    damage(folder := shutil.copytree(SAMPLE, tmp_path / "split"))
    for use in (zoo.init_inference, lambda folder: convert(folder, tmp_path / "out")):
        with pytest.raises(LoadError, match=message):
            use(folder)


def make_huge(folder):
    rewrite(folder, lambda tensors: tensors | {"transformer.ln_f.bias": torch.full([48], 1e6)})


def point_outside(folder):
    os.rename(folder / "model.safetensors", folder / "moved.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../source/moved.safetensors"}}')


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (make_huge, {"dtype": torch.float16}, InputError, "ln_f.bias holds 1e.06, which overflows"),
        (lambda f: edit_config(f, vocab_size=99), {}, InputError, r"wte.weight has shape \(101, 48\)"),
        (lambda f: edit_config(f, n_layer=4), {}, LoadError, "lack 12 weights"),
        (lambda f: edit_config(f, n_layer=2), {"config": "source"}, InputError, "no place for 12 weights"),
        (untie, {}, InputError, "their values differ"),
        (point_outside, {}, LoadError, "moved.safetensors, outside its folder"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}), {}, UnsupportedError, "quantized"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), {}, UnsupportedError, "adapter"),
        (lambda f: os.remove(f / "model.safetensors"), {}, LoadError, "holds no weights"),
        (lambda f: save_file({}, f / "model.safetensors"), {}, LoadError, "holds no weights"),
        (str, {"tp": 5}, InputError, "4 attention heads"),
        (str, {"max_shard_size": "big"}, InputError, "max_shard_size"),
    ],
)
def test_a_refusal_leaves_nothing(change, options, error, message, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    change(source)
    with pytest.raises(error, match=message):
        convert(source, "out", **options)
    assert os.listdir() == ["source"]


def test_what_may_be_overwritten(source, tmp_path):
    tiny().save_pretrained(out := tmp_path / "out", max_shard_size="50KB")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").touch()
    for folder, message in {
        "source": "is the source",
        "link": "is the source",
        ".": "holds it",
        "notes": "not",
    }.items():
        with pytest.raises(InputError, match=message):
            convert(source, tmp_path / folder, overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        convert(source, out)
    convert(source, out, overwrite=True)
    assert sorted(os.listdir(out)) == sorted(os.listdir(source))
    assert_holds(out, tiny("gpt2"))


def test_a_failed_write_keeps_the_old_folder(source, tmp_path):
    tiny().save_pretrained(tmp_path / "out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="Free some space"):
            convert(source, tmp_path / "out", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]
    assert_holds(tmp_path / "out", tiny())


def test_two_conversions_do_not_share_a_destination(source, tmp_path):
    with staged(tmp_path / "out", False) as new:
        (new / "mine").touch()
        with pytest.raises(CheckpointError, match="Another conversion"):
            convert(source, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["mine"]


@pytest.mark.slow
def test_a_killed_conversion_leaves_no_destination(source, tmp_path):
    script = (
        "import os, sys; from zoo.convert import conversion, writer;"
        "writer.Writer.finish = lambda _: os.kill(os.getpid(), 9); conversion.convert(*sys.argv[1:])"
    )
    result = subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"], timeout=120)
    assert result.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    convert(source, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's memory counters")
def test_memory_stays_under_two_shards(source, tmp_path):
    save_bin(wide(), tmp_path / "in")
    convert(source, tmp_path / "first")  # so that imports do not count
    assert peak_growth(lambda: convert(tmp_path / "in", tmp_path / "out", max_shard_size="50MB")) < 100e6

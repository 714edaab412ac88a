import json

import pytest
import transformers as hf
from typer.testing import CliRunner

import zoo
from tests.training.runs import assert_trains_fused, batches, steady
from zoo.cli import app
from zoo.errors import InputError, LoadError, OutOfMemoryError, UnsupportedError
from zoo.training.config import read_settings

LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256}
CONFIGS = {
    "8B": hf.LlamaConfig(**LLAMA, intermediate_size=14336),
    "405B": hf.LlamaConfig(
        **LLAMA, hidden_size=16384, intermediate_size=53248, num_attention_heads=128, num_hidden_layers=126
    ),
    "8x22B": hf.MixtralConfig(hidden_size=6144, intermediate_size=16384, num_attention_heads=48, num_hidden_layers=56),
    "gpt2": hf.GPT2Config(n_layer=2),
    "bert": hf.BertConfig(num_hidden_layers=1, architectures=["BertForMaskedLM"]),
    "quantized": hf.GPT2Config(quantization_config={"quant_method": "gptq"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Configs, and no weights."""
    folder = tmp_path_factory.mktemp("configs")
    for name, config in (CONFIGS | {"tiny": steady().config}).items():
        config.save_pretrained(folder / name)
    return folder


def invoke(model, options):
    return CliRunner().invoke(app, ["plan", str(model), *options.split()])


def planned(model, options):
    result = invoke(model, f"{options} --json")
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def test_the_table_is_short_and_ends_with_the_config(folder):
    output = invoke(folder / "8B", "--devices 8 --memory 80").stdout
    assert output.startswith("An estimate for LlamaForCausalLM (8.0B)") and len(output.splitlines()) < 55
    assert "too big" in output and "Assumptions" in output
    record = planned(folder / "8B" / "config.json", "--devices 8 --memory 80")
    assert json.loads(output[output.index("{") :]) == record["config"] and record["estimate"]
    assert "tp_size" not in record["config"].get("zoo", {})  # ZeRO alone is about as fast
    for layout in record["layouts"]:
        assert not read_settings(layout["config"], {}, 8).hints
        assert layout["fits"] == (layout["memory_bytes"]["total"] <= 72e9)


def test_what_fits_only_by_offload_says_how_many_devices_would_do(folder):
    record = planned(folder / "8B", "--devices 1 --memory 24")
    assert read_settings(record["config"], {}, 1).offload_to_disk and "On 8 devices" in " ".join(record["advice"])
    assert "verify=False" not in " ".join(record["advice"])
    assert "--host-memory" in str(invoke(folder / "8B", "--devices 1 --memory 24 --offload cpu").exception)
    roomy = planned(folder / "8B", "--devices 1 --memory 24 --host-memory 256")["config"]
    assert roomy["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}


def test_it_warns_if_the_probe_needs_more_than_a_step(folder):
    record = planned(folder / "8B", "--devices 64 --memory 8 --tokens 128 --tp-size 8 --pp-size 1 --sp-size 1")
    assert "verify=False" in " ".join(record["advice"])


def test_if_nothing_fits_it_fails_with_the_memory_that_would(folder):
    result = invoke(folder / "gpt2", "--devices 2 --memory 1 --json")
    assert isinstance(result.exception, OutOfMemoryError) and json.loads(result.stdout)["config"] is None
    enough = str(result.exception).partition("--memory ")[2].split()[0].rstrip(".")
    assert planned(folder / "gpt2", f"--devices 2 --memory {enough}")["config"]


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        ("gpt2", "--memory 0", InputError, "--memory is 0"),
        ("gpt2", "--memory nan", InputError, "--memory is nan"),
        ("gpt2", "--dtype int8", InputError, "int8"),
        ("gpt2", "--tokens 2000", InputError, "1024 positions"),
        ("gpt2", "--tp-size 3", InputError, "does not fit 4 devices"),
        ("gpt2", "--pp-size 4", InputError, "2 blocks"),
        ("gpt2", "--ep-size 2", InputError, "has none"),
        ("gpt2", "--shard-size 3", InputError, "must divide the 4 ranks"),
        ("gpt2", "--zero-stage 0 --offload cpu", InputError, "1 or more"),
        ("gpt2", "--batch 7 --micro-batch-size 2", InputError, "multiple of 8"),
        ("bert", "", UnsupportedError, "BertForMaskedLM is none. With Adam"),
        ("quantized", "", UnsupportedError, "quantized"),
        ("absent", "", LoadError, "There is no"),
    ],
)
def test_bad_input(folder, model, options, error, words):
    found = invoke(folder / model, f"--devices 4 --memory 80 {options}").exception
    assert isinstance(found, zoo.ZooError) and isinstance(found, error) and words in str(found)


def test_code_beside_a_config_is_not_run_unasked(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    found = invoke(tmp_path, "--devices 1 --memory 80").exception
    assert isinstance(found, LoadError) and "trust_remote_code" in str(found) and not (tmp_path / "ran").exists()


def test_each_config_trains_as_it_is(folder, ranks):
    def run():
        for config in configs:
            engine = zoo.init_training(steady(), config)
            rows = config["train_batch_size"] // engine.dp_size
            assert not engine.train_step(next(batches(1, rows))).skipped and not engine.settings.hints
            assert_trains_fused(engine)

    layouts = planned(folder / "tiny", "--devices 2 --memory 8 --device cpu --tokens 12")["layouts"]
    configs = [layout["config"] for layout in layouts]
    assert {"tp_size", "sp_size", "pp_size"} <= {key for config in configs for key in config.get("zoo", {})}
    ranks(2).run(run)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "devices"), [("405B", 16384), ("405B", 3072), ("8x22B", 4096), ("8x22B", 5040)])
def test_large_jobs_fit_without_offload(folder, model, devices):
    record = planned(folder / model, f"--devices {devices} --memory 80 --tokens 8192")
    assert not read_settings(record["config"], {}, devices).offload_optimizer

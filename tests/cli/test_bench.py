import json
import os
import re
import sys

import pytest
from typer.testing import CliRunner

import zoo
from tests.models import tiny
from zoo.cli import app, bench_disk
from zoo.errors import InputError
from zoo.observe.speed import bytes_per_step
from zoo.ops.cpu import bandwidth
from zoo.training.config import read_settings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny(hidden_size=64, intermediate_size=128, num_attention_heads=4, num_key_value_heads=2).save_pretrained(
        folder := tmp_path_factory.mktemp("model")
    )
    return folder


@pytest.fixture(autouse=True)
def small_meter(monkeypatch):
    monkeypatch.setattr(bandwidth, "SIZE", 4 << 20)


def bench(*arguments):
    arguments = ["bench", *map(str, arguments), "--prompt-tokens", "4", "--new-tokens", "4", "--rounds", "1"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_file_holds_what_is_printed(folder, tmp_path):
    (path := tmp_path / "out.json").write_text("old")
    output, record = bench(folder, "--batch", 2, "--json", path), json.loads(path.read_text())
    assert (record["version"], record["batch"], record["quantize"], record["report"]["fallbacks"]) == (1, 2, None, {})
    assert list(record["results"]) == ["zoo", "transformers"]
    for name, row in record["results"].items():
        assert row["gb_per_second"] == pytest.approx(row["tokens_per_second"] / 2 * row["bytes_per_step"] / 1e9)
        assert row["share"] == pytest.approx(row["gb_per_second"] / record["ceiling_gb_per_second"])
        cells = f"{row['tokens_per_second']:.1f}", f"{row['first_token_seconds'] * 1e3:.0f} ms"
        assert re.search(rf"{name} +{cells[0]} +{cells[1]} +{row['gb_per_second']:.1f} GB/s", output), output
    assert f"{record['results']['zoo']['share']:.0%} of the {record['ceiling_gb_per_second']:.1f} GB/s" in output
    assert "LlamaContainer" in output
    assert list(tmp_path.iterdir()) == [path]


def test_the_baseline_of_a_quantized_model_counts_its_own_bytes(folder, tmp_path):
    output = bench(folder, "--quantize", "int8", "--json", tmp_path / "out.json")
    record = json.loads((tmp_path / "out.json").read_text())
    ours, theirs = record["results"].values()
    assert theirs["bytes_per_step"] == bytes_per_step(zoo.init_inference(folder))
    assert 0.25 < ours["bytes_per_step"] / theirs["bytes_per_step"] < 0.3
    assert f"{ours['tokens_per_second'] / theirs['tokens_per_second']:.1f} times as fast" in output
    assert (record["quantize"], record["report"]["fallbacks"]) == ("int8", {})


def test_a_quantized_folder_has_no_baseline(folder, tmp_path):
    zoo.init_inference(folder, quantize="int4").save_pretrained(tmp_path)
    output = bench(tmp_path)
    assert "There is no baseline" in output
    assert "times as fast" not in output


def test_torch_measures_the_ceiling_of_other_back_ends(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_BACKEND", "reference")
    bench(folder, "--no-baseline", "--json", tmp_path / "out.json")
    record = json.loads((tmp_path / "out.json").read_text())
    assert (record["report"]["backend"], list(record["results"])) == ("reference", ["zoo"])
    assert record["ceiling_gb_per_second"] > 0


@pytest.mark.parametrize("name", [".", "missing/out.json", "pipe", "pipe/out.json"])
def test_a_bad_path_is_refused_before_the_model_is_looked_for(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(zoo.ZooError, match="--json"):
        bench(tmp_path / "no-model", "--json", tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["pipe"]


def test_a_failed_run_keeps_the_old_file(folder, tmp_path):
    (path := tmp_path / "out.json").write_text("old")
    with pytest.raises(zoo.ZooError, match="int3"):
        bench(folder, "--quantize", "int3", "--json", path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.skipif(sys.platform != "linux", reason="offload to disk needs Linux")
def test_the_sweep_of_a_disk_prints_its_best_config(tmp_path, monkeypatch):
    for name, value in {"FILE_BYTES": 1 << 20, "SECONDS": 0, "BLOCK_SIZES": (4096, 1 << 18)}.items():
        monkeypatch.setattr(bench_disk, name, value)
    output = bench("--disk", tmp_path, "--json", tmp_path / "out.json")
    record, config = json.loads((tmp_path / "out.json").read_text()), json.loads(output[output.index("{") :])
    best = min(record["results"], key=lambda row: 24 / row["read_gb_per_second"] + 16 / row["write_gb_per_second"])
    settings = read_settings(config, {}, 1)
    assert (len(record["results"]), settings.offload_to_disk, settings.hints) == (8, True, ())
    assert vars(settings.disk) == {"folder": str(tmp_path)} | {key: best[key] for key in ("block_size", "queue_depth")}
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_it_takes_either_a_model_or_a_folder_on_a_disk(tmp_path):
    for arguments in ((), ("model", "--disk", tmp_path)):
        with pytest.raises(InputError, match="one of the two"):
            bench(*arguments)
    with pytest.raises(InputError, match="Create it first"):
        bench("--disk", tmp_path / "missing")

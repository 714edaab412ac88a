"""`zoo convert --quantize`."""

import os
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from typer.testing import CliRunner

import zoo
from tests.checkpoint.test_quantized_files import MODELS, assert_same_codes, assert_transformers_fails, quantized, quick
from tests.checkpoint.test_sliced import fused_qkv
from tests.convert.samples.deepspeed.make import CONFIG
from tests.convert.test_convert import SAMPLE as RANK_SHARDS
from tests.models import tiny
from zoo.cli import app
from zoo.convert.conversion import convert
from zoo.errors import InputError, UnsupportedError

SAMPLES = Path(__file__).parent / "samples"


def load(source, **options):
    return zoo.init_inference(source, verify=False, **options)


@pytest.mark.parametrize("name", quick("gpt2", "flan"))
def test_converting_gives_the_codes_of_the_loaded_model(name, tmp_path):
    (plain := MODELS[name]()).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", max_shard_size="10KB", quantize="int4")
    assert_same_codes(load(tmp_path / "out"), quantized(plain, verify=False))
    assert_transformers_fails(tmp_path / "out", type(plain))


def test_the_command_quantizes_before_it_casts(tmp_path):
    (plain := tiny()).save_pretrained(tmp_path / "in")
    arguments = "convert", tmp_path / "in", tmp_path / "out", "--quantize", "int8", "--dtype", "bfloat16"
    assert "safetensors to int8" in CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    assert_same_codes(load(tmp_path / "out"), quantized(plain, "int8", dtype="bfloat16", verify=False))


def training_checkpoint(folder):
    zoo.init_training(tiny("gpt2"), verify=False).save_checkpoint(folder)
    return folder, None


def deepspeed(folder):
    hf.GPT2Config(**CONFIG).save_pretrained(folder)
    return SAMPLES / "deepspeed" / "zero3-bf16", str(folder)


@pytest.mark.parametrize(
    "make",
    [lambda _: (RANK_SHARDS, None), lambda _: (SAMPLES / "megatron" / "mixtral", None), deepspeed, training_checkpoint],
    ids=["rank shards", "megatron", "deepspeed", "zoo"],
)
def test_other_sources(make, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.convert.match.COMPUTED", re.compile("^(scale|counts)$"))  # the DeepSpeed sample's buffers
    source, config = make(tmp_path / "in")
    convert(source, tmp_path / "plain", config=config)
    convert(source, tmp_path / "out", config=config, quantize="int4")
    assert_same_codes(load(tmp_path / "out"), load(tmp_path / "plain", quantize="int4"))


def test_refusals_write_nothing(tmp_path):
    quantized(plain := tiny(), verify=False).save_pretrained(tmp_path / "quantized")
    fused_qkv().save_pretrained(tmp_path / "unknown")
    plain.model.norm.weight.data[0] = 1e6
    plain.save_pretrained(tmp_path / "large")
    plain.lm_head.weight.data[5, 5] = torch.nan
    plain.save_pretrained(tmp_path / "nan")
    before = sorted(os.listdir(tmp_path))
    for source, options, error, message in [
        *(
            ("quantized", how, UnsupportedError, "Convert the original")
            for how in ({}, {"tp": 2}, {"quantize": "int4"})
        ),
        ("nan", {"quantize": "int3"}, InputError, "quantize cannot be"),
        ("nan", {"quantize": "int8", "tp": 2}, InputError, "Leave --tp out"),
        ("nan", {"quantize": "int8"}, InputError, "lm_head.weight holds NaN"),
        ("large", {"quantize": "int8", "dtype": torch.float16}, InputError, "overflows"),
        ("unknown", {"quantize": "int8"}, UnsupportedError, "Nothing in"),
    ]:
        with pytest.raises(error, match=message):
            convert(tmp_path / source, tmp_path / "out", **options)
    assert sorted(os.listdir(tmp_path)) == before

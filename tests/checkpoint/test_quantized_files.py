"""Quantizing while loading, and the files of a quantized model."""

import copy
import json
import os
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import zoo
from tests import conformance, diffusion, encoders, seq2seq
from tests.checkpoint.test_sliced import edit_config, peak_growth, save_bin, wide
from tests.models import assert_fused, tiny
from zoo.checkpoint import load_model, quantized_files
from zoo.checkpoint.coded import coded_from, give_codes
from zoo.checkpoint.sliced import load_quantized_part
from zoo.errors import CheckpointError, InputError, LoadError, UnsupportedError, ZooWarning
from zoo.inject.quantizing import Planned
from zoo.ops.cpu.memory import HAS_HUGE_PAGES, is_in_arena
from zoo.ops.quantized import WIDTHS, Quantized, exact_products
from zoo.ops.quantized.making import quantize
from zoo.parallel.split import Split, even_spans

SAMPLE = Path(__file__).parent / "samples" / "quantized_version1"
WEIGHTS, MANIFEST = "zoo_quantized.safetensors", "zoo_quantized.json"
MODELS = {
    "gpt2": lambda: tiny("gpt2"),
    "llama": lambda: tiny("llama", dtype=torch.bfloat16),
    "base": lambda: tiny("opt-projected", hf.AutoModel),
    "experts": lambda: conformance.build("mixtral"),
    "flan": seq2seq.tiny,
    "bert": lambda: encoders.tiny("bert", "BertForMaskedLM"),
}


def quick(*names):
    """All of MODELS, the others as slow tests."""
    return [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


def quantized(plain, scheme="int4", **options):
    return zoo.init_inference(copy.deepcopy(plain), quantize=scheme, strict=True, **options)


def assert_same_codes(found, expected):
    ours, theirs = dict(found.named_parameters()), dict(expected.named_parameters())  # ties appear once
    assert list(ours) == list(theirs) and any(isinstance(weight, Quantized) for weight in theirs.values())
    for name, weight in theirs.items():
        assert (type(ours[name]), ours[name].shape, ours[name].dtype) == (type(weight), weight.shape, weight.dtype)
        if isinstance(weight, Quantized):
            assert torch.equal(ours[name].words, weight.words) and torch.equal(ours[name].scales, weight.scales), name
        else:
            assert torch.equal(ours[name], weight), name


def assert_transformers_fails(folder, cls):
    for loader in (cls, hf.AutoModel):
        with pytest.raises(OSError, match="no file named"):
            loader.from_pretrained(folder)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("zoo.checkpoint.coded.PIECE", 1000)
    monkeypatch.setattr("zoo.checkpoint.quantized_files.BLOCK_BYTES", 300)


@pytest.fixture(scope="module")
def model():
    return quantized(tiny("llama"))


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "quantized")
    return tmp_path / "quantized"


def check_round_trip(plain, scheme, tmp_path):
    plain.save_pretrained(tmp_path / "plain")
    expected, model = quantized(plain, scheme), zoo.init_inference(tmp_path / "plain", quantize=scheme, strict=True)
    assert_same_codes(model, expected)
    model.save_pretrained(tmp_path / "quantized", max_shard_size="10KB")
    assert len(list((tmp_path / "quantized").glob("zoo_quantized-*"))) > 1
    loaded = zoo.init_inference(tmp_path / "quantized", strict=True)
    assert_same_codes(loaded, expected)
    assert isinstance(loaded, type(plain)) and not hasattr(loaded.config, "quantization_config")
    batch = conformance.batch_for(plain)
    assert torch.equal(*(conformance.results_of(each(**batch), batch)[0] for each in (loaded, expected)))
    conformance.assert_all_fused(loaded)
    assert_transformers_fails(tmp_path / "quantized", type(plain))


@pytest.mark.parametrize("name", quick("gpt2", "llama", "experts", "bert"))
def test_a_model_has_the_same_codes_however_it_is_loaded(name, tmp_path, small_pieces):
    check_round_trip(MODELS[name](), "int8" if name == "llama" else "int4", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", conformance.CASES)
def test_every_policy_saves_and_loads(case, tmp_path):
    check_round_trip(conformance.build(case), "int4", tmp_path)


@settings(max_examples=30)
@given(st.data(), st.sampled_from(WIDTHS), st.sampled_from(["plain", "transposed", "stack"]), st.booleans())
def test_any_part_has_the_values_of_the_whole(data, bits, kind, is_quantized):
    weight = torch.randn(*[3] * (kind == "stack"), data.draw(st.integers(3, 40)), data.draw(st.integers(3, 100)))
    whole = quantize(weight, bits)
    weight, whole = (weight.t(), whole.t()) if kind == "transposed" else (weight, whole)
    dim, rank = data.draw(st.integers(weight.ndim - 2, weight.ndim - 1)), data.draw(st.integers(0, 2))
    split, layer = Split(dim, tuple((span,) for span in even_spans(weight.shape[dim], 3))), torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight)
    source = coded_from("weight", whole if is_quantized else weight, Planned(bits, kind == "transposed"))
    with mock.patch("zoo.checkpoint.coded.PIECE", 200):
        give_codes(layer, {layer.weight: source}, weight.device, {"weight": split}, rank)
        assert torch.equal(source.read(), whole.widened())
    assert torch.equal(layer.weight.widened(), split.take(whole.widened(), rank))


def test_codes_come_from_the_stored_type_and_take_any_dtype(model, folder, tmp_path):
    save_bin(plain := tiny("llama"), tmp_path / "bin", shards=2)
    expected = quantized(plain, dtype="bfloat16")
    assert_same_codes(zoo.init_inference(tmp_path / "bin", quantize="int4", dtype="bfloat16"), expected)
    assert_same_codes(zoo.init_inference(folder, quantize="int4", dtype="bfloat16"), expected)
    expected.save_pretrained(folder)
    assert_same_codes(zoo.init_inference(folder), expected)
    with pytest.raises(InputError, match="quantized to int4 already"):
        zoo.init_inference(folder, quantize="int8")


def test_what_cannot_be_read_in_pieces_is_loaded_whole(model, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, transformers_weights="model.safetensors")
    with pytest.warns(ZooWarning, match="loaded whole"):
        loaded = zoo.init_inference(tmp_path, quantize="int4")
    assert_same_codes(loaded, model)
    loaded.save_pretrained(tmp_path / "again")
    assert_transformers_fails(tmp_path / "again", hf.LlamaForCausalLM)


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    plain = tiny("gpt2")
    plain.transformer.h[1].mlp.c_fc.weight.data[3, 5] = torch.inf
    plain.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"h\.1\.mlp\.c_fc\.weight holds NaN, infinity"):
        zoo.init_inference(tmp_path, quantize="int8")


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's memory counters")
def test_loading_never_holds_the_plain_model(model, tmp_path):
    wide().save_pretrained(tmp_path)
    loaded, size = [], (tmp_path / "model.safetensors").stat().st_size
    assert peak_growth(lambda: loaded.append(zoo.init_inference(tmp_path, quantize="int4", verify=False))) < 0.5 * size
    assert is_in_arena(loaded[0].lm_head.weight.words) == HAS_HUGE_PAGES


def test_a_tied_weight_is_stored_once_and_an_untied_one_stays_so(tmp_path):
    plain = tiny("gpt2")
    quantized(plain).save_pretrained(tmp_path)
    assert [key for key in load_file(tmp_path / WEIGHTS) if "wte" in key or "lm_head" in key] == [
        "transformer.wte.weight.scales",
        "transformer.wte.weight.words",
    ]
    plain.lm_head.weight = torch.nn.Parameter(torch.randn(plain.lm_head.weight.shape))  # the config still ties it
    (model := quantized(plain)).save_pretrained(tmp_path)
    assert_same_codes(zoo.init_inference(tmp_path), model)


def test_a_backbone_and_a_copy_save_too(model, tmp_path):
    copy.deepcopy(model).model.save_pretrained(save_directory=tmp_path, safe_serialization=True)
    assert_same_codes(zoo.init_inference(tmp_path), model.model)


def test_saving_refuses_what_it_would_ignore(model, tmp_path):
    with pytest.raises(UnsupportedError, match="variant"):
        model.save_pretrained(tmp_path, variant="fp16")
    with pytest.raises(TypeError, match="max_shard_size"):
        model.save_pretrained(tmp_path, max_shard="1GB")
    model.save_pretrained(tmp_path, is_main_process=False)
    assert not os.listdir(tmp_path)


def test_the_last_save_into_a_folder_counts(model, tmp_path):
    other = tiny("gpt2")
    quantized(other).save_pretrained(tmp_path, max_shard_size="10KB")
    save_file({}, tmp_path / "model-1000.safetensors")
    model.save_pretrained(tmp_path)
    assert set(os.listdir(tmp_path)) == {
        "config.json",
        "generation_config.json",
        "model-1000.safetensors",
        WEIGHTS,
        MANIFEST,
    }
    model.config.save_pretrained(tmp_path)  # without the mark
    assert_same_codes(zoo.init_inference(tmp_path), model)
    assert_transformers_fails(tmp_path, hf.LlamaForCausalLM)
    other.save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path, None, None, False).state_dict(), other.state_dict())


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin.index.json", "adapter_config.json"])
def test_plain_weights_and_adapters_are_never_saved_over(model, tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match="holds plain weights or an adapter"):
        model.save_pretrained(tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_an_adapter_in_the_folder_is_not_ignored(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(LoadError, match="holds an adapter"):
        zoo.init_inference(folder)


def test_of_ranks_with_a_copy_each_only_the_first_saves(ranks, tmp_path):
    def save():
        own = tmp_path / str(torch.distributed.get_rank())
        zoo.init_inference(tiny("llama"), quantize="int8").save_pretrained(own)
        return (own / WEIGHTS).exists()

    assert ranks(2).run(save) == [True, False]


def test_a_backbone_refuses_a_state_before_it_changes(model):
    other = {name: value + 1 for name, value in tiny("llama").model.state_dict().items()}
    with pytest.raises(UnsupportedError, match="cannot be overwritten"):
        model.model.load_state_dict(other)
    assert_same_codes(model, quantized(tiny("llama")))


def test_a_failed_save_leaves_the_folder_as_it_was(model, tmp_path):
    quantized(tiny("gpt2")).save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with mock.patch("os.fsync", side_effect=OSError("No space left")), pytest.raises(CheckpointError, match="No space"):
        model.save_pretrained(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def edit_manifest(folder, change):
    change(fields := json.loads((folder / MANIFEST).read_text()))
    (folder / MANIFEST).write_text(json.dumps(fields))


def edit_tensors(folder, change, keeps_checksums=True):
    change(tensors := {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()})
    save_file(tensors, folder / WEIGHTS)
    if not keeps_checksums:
        checksums = {key: quantized_files._checksums(tensor) for key, tensor in tensors.items()}
        edit_manifest(folder, lambda fields: fields.update(checksums=checksums))


def flip(key):
    return lambda f: edit_tensors(f, lambda t: t[key].view(torch.uint8).view(-1)[-2].bitwise_xor_(4))


UP = "model.layers.1.mlp.up_proj.weight"
DAMAGES = {
    "newer": (lambda f: edit_manifest(f, lambda m: m.update(version=2)), "version 2.*Upgrade"),
    "other format": (lambda f: edit_manifest(f, lambda m: m.update(format="x")), "another format"),
    "cut manifest": (lambda f: os.truncate(f / MANIFEST, 100), "json is damaged"),
    "no manifest": (lambda f: os.remove(f / MANIFEST), "json is missing"),
    "no weights": (lambda f: os.remove(f / WEIGHTS), "has neither"),
    "cut weights": (lambda f: os.truncate(f / WEIGHTS, os.path.getsize(f / WEIGHTS) - 1), "truncated"),
    "no scales": (lambda f: edit_tensors(f, lambda t: t.pop(f"{UP}.scales")), "lack 1 tensors.*up_proj"),
    "no norm": (lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight"), False), "lack 1 weights"),
    "no entry": (lambda f: edit_manifest(f, lambda m: m["matrices"].pop(UP)), "lack 1 weights"),
    "fewer rows": (
        lambda f: edit_tensors(f, lambda t: t.update({f"{UP}.words": t[f"{UP}.words"][1:].clone()}), False),
        "do not hold a weight",
    ),
    "flipped code": (flip(f"{UP}.words"), "up_proj.weight.words does not match its checksum"),
    "flipped scale": (flip(f"{UP}.scales"), "checksum"),
    "flipped norm": (flip("model.norm.weight"), "checksum"),
    "nan scale": (lambda f: edit_tensors(f, lambda t: t[f"{UP}.scales"][3].fill_(torch.nan), False), "NaN"),
    "wider config": (lambda f: edit_config(f, intermediate_size=71), "config.json implies"),
    "shorter config": (lambda f: edit_config(f, num_hidden_layers=1), "has no place for"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_damage_is_named(name, folder):
    damage, message = DAMAGES[name]
    damage(folder)
    with pytest.raises(LoadError, match=message):
        zoo.init_inference(folder)


def test_a_missing_shard_is_named(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    os.remove(shard := next(tmp_path.glob("zoo_quantized-00002-*")))
    with pytest.raises(LoadError, match=f"{shard.name}, which is missing"):
        zoo.init_inference(tmp_path)


def test_a_quantized_folder_does_not_train(folder):
    with pytest.raises(UnsupportedError, match="quantized to int4, and cannot be trained"):
        zoo.init_training(folder)


def test_version_1_still_loads():
    """The sample has all widths, transposed weights and a tie. Plain torch gave the logits, on the widened weights."""
    for scheme in ("int4", "int8"):
        model, expected = zoo.init_inference(SAMPLE / scheme, strict=True), load_file(SAMPLE / "expected.safetensors")
        with exact_products():
            found = model(expected["input_ids"]).logits
        assert (found - expected[scheme]).abs().max() < 1e-3 * expected[scheme].abs().max()
        assert_fused(model)


def test_the_manual_suffices_to_read_a_weight():
    def code(group, bits, i):
        if bits == 6 and i >= 24:
            return sum(group[12 * ((i - 24) // 4) + i % 4 + 4 * n] >> 6 << 2 * n for n in range(3))
        return group[i - 16] >> 4 if bits == 4 and i >= 16 else group[i] % 2**bits

    for scheme, name in [("int4", "wte"), ("int4", "h.0.mlp.c_fc"), ("int8", "h.0.mlp.c_fc")]:
        name, tensors = f"transformer.{name}.weight", load_file(SAMPLE / scheme / WEIGHTS)
        words, scales = tensors[f"{name}.words"], tensors[f"{name}.scales"]
        codes = [[code(g, words.shape[2], i) for g in row for i in range(32)] for row in words.flatten(2).tolist()]
        matrix = scales.float().repeat_interleave(32, 1) * (torch.tensor(codes) - 2 ** (words.shape[2] - 1))
        weight = load_model(SAMPLE / scheme, None, None, False).get_parameter(name).widened()
        assert torch.equal(matrix[:, :36], weight.t() if "mlp" in name else weight)
        checksums = json.loads((SAMPLE / scheme / MANIFEST).read_text())["checksums"]
        assert checksums[f"{name}.words"] == [zlib.crc32(words.numpy().tobytes())]


def test_a_diffusers_model_saves(tmp_path):
    (model := quantized(diffusion.tiny("dit"), verify=False)).save_pretrained(tmp_path)
    assert_same_codes(zoo.init_inference(tmp_path, verify=False), model)
    with pytest.raises(zoo.ZooError, match="cannot be trained"):
        zoo.init_training(tmp_path)


@pytest.mark.slow
def test_a_safety_checker_loads_as_its_own_class(tmp_path):
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.CLIPConfig(
        text_config=sizes, vision_config=sizes | {"image_size": 8, "patch_size": 4}, projection_dim=8
    )
    checker = zoo.init_inference(StableDiffusionSafetyChecker(config), quantize="int8")
    checker.save_pretrained(tmp_path)
    loaded = load_quantized_part(StableDiffusionSafetyChecker, str(tmp_path), {}, None, None)
    assert_same_codes(loaded, checker)


@pytest.mark.slow
def test_a_pipeline_is_quantized_as_it_loads_and_saves(tmp_path):
    diffusion.pipeline().save_pretrained(tmp_path / "plain")
    expected = zoo.init_inference(diffusion.pipeline(), quantize="int8", verify=False)
    pipe = zoo.init_inference(tmp_path / "plain", quantize="int8", verify=False)
    pipe.save_pretrained(tmp_path / "quantized")
    loaded = zoo.init_inference(tmp_path / "quantized", verify=False)
    for name in ("unet", "text_encoder"):
        assert_same_codes(getattr(pipe, name), getattr(expected, name))
        assert_same_codes(getattr(loaded, name), getattr(expected, name))
    assert torch.equal(*(diffusion.draw(each, num_inference_steps=1) for each in (loaded, expected)))
    half = zoo.init_inference(tmp_path / "quantized" / "unet", dtype="bfloat16", verify=False)
    assert_same_codes(half, quantized(diffusion.tiny("unet"), "int8", dtype="bfloat16", verify=False))
    for cls, folder in [(type(diffusion.pipeline()), ""), (type(diffusion.tiny("unet")), "unet")]:
        with pytest.raises((OSError, ValueError)):
            cls.from_pretrained(tmp_path / "quantized" / folder)

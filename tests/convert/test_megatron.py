"""Converting Megatron-LM's checkpoints."""

import copy
import itertools
import os
import re
import shutil
from argparse import Namespace
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.convert.samples.megatron import make
from tests.models import assert_close
from zoo.convert.conversion import convert
from zoo.convert.megatron import open_megatron
from zoo.errors import CheckpointError, InputError, UnsupportedError

SAMPLES = Path(make.__file__).parent
ENGINE_NAMES = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
ENGINE_NAMES |= {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
LEGACY_NAMES = {"linear_qkv": "query_key_value", "linear_proj": "dense", "pre_mlp_": "post_attention_"}
LEGACY_NAMES |= {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h"}


@torch.no_grad()
def assert_same_logits(source, folder):
    tensors = {name: read() for name, read in source.tensors.items()}
    assert source.shapes == {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    model = hf.AutoModelForCausalLM.from_config(source.config).eval()
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert (missing, unexpected) == (["lm_head.weight"] * source.config.tie_word_embeddings, [])
    expected = load_file(folder / "expected.tensors")
    assert_close(model(expected["ids"]).logits, expected["logits"][..., : source.config.vocab_size])


def edited(name, tmp_path, edit=lambda state: None, **args):
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    for file in folder.glob("*/*/model_optim_rng.pt"):
        with torch.serialization.safe_globals([Namespace]):
            state = torch.load(file)
        vars(state["args"]).update(args)
        edit(state)
        torch.save(state, file)
    return folder


def renamed(state, names):
    for model in [key for key in state if key.startswith("model")]:
        pattern = "|".join(map(re.escape, names))
        state[model] = {re.sub(pattern, lambda old: names[old[0]], key): value for key, value in state[model].items()}


def to_legacy(state, version=3.0, names=None):
    renamed(state, LEGACY_NAMES)
    renamed(state, names or {"decoder": "encoder"})
    state["checkpoint_version"] = version
    for model in [key for key in state if key.startswith("model")]:
        flat, inner = state[model], {"embedding": {}}
        state[model] = {"language_model": inner}
        for key, value in flat.items():
            part, _, rest = key.partition(".")
            if not isinstance(value, torch.Tensor):
                continue
            if "query_key_value" in key and version < 2:
                heads = value.unflatten(0, (-1, 3, 4))
                value = (heads.transpose(0, 1) if version == 0 else heads.transpose(1, 2)).reshape(value.shape)
            if part == "embedding":
                inner[part][rest.removesuffix(".weight")] = {"weight": value}
            elif part == "output_layer" and not getattr(state["args"], "untie_embeddings_and_output_weights", False):
                state[model]["word_embeddings_for_head"] = {rest: value}
            else:
                inner.setdefault(part, {})[rest] = value


@pytest.mark.parametrize("step", ["", "iter_0000007"])
@pytest.mark.parametrize("name", make.SAMPLES)
def test_samples_give_megatrons_logits(name, step):
    source = open_megatron(SAMPLES / name / step, None)
    assert source.config.vocab_size == 13
    assert_same_logits(source, SAMPLES / name)


ONE_STAGE = {"pipeline_model_parallel_size": 1}
FRESH = {
    "exact-gelu-no-biases": make.GPT2 | ONE_STAGE | {"bias_gelu_fusion": False, "add_bias_linear": False},
    "gpt2-dist": make.GPT2 | ONE_STAGE | {"ckpt_format": "torch_dist", "untie_embeddings_and_output_weights": True},
    "biases-tied": make.LLAMA | ONE_STAGE | {"add_bias_linear": True, "untie_embeddings_and_output_weights": False},
    "llama3": make.LLAMA | ONE_STAGE | {"use_rope_scaling": True, "rotary_base": 10**4, "kv_channels": 16},
    "one-group": make.LLAMA | ONE_STAGE | {"num_query_groups": 1},
    "uneven-stages": make.LLAMA
    | {"tensor_model_parallel_size": 1, "num_layers": 3, "num_layers_in_first_pipeline_stage": 1},
}


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")
def test_fresh_checkpoints_give_megatrons_logits(ranks, tmp_path):
    with closing(ranks(2)) as pool:  # no other test should get ranks whose torch was patched
        pool.run(make.save_all, tmp_path, FRESH)
    for name in FRESH:
        assert_same_logits(open_megatron(tmp_path / name, None), tmp_path / name)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gpt2", lambda state: renamed(state, ENGINE_NAMES)),
        ("llama-virtual", lambda state: renamed(state, ENGINE_NAMES)),
        ("gpt2", to_legacy),
        ("gpt2", lambda state: to_legacy(state, 1.0)),
        ("gpt2", lambda state: to_legacy(state, 0, {"decoder": "transformer", "self_attention": "attention"})),
        ("llama-virtual", lambda state: to_legacy(state, 3.0, {"decoder": "encoder", "layernorm": "norm"})),
    ],
)
def test_other_names_and_layouts(tmp_path, name, edit):
    folder = edited(name, tmp_path, edit)
    assert_same_logits(open_megatron(folder, None), folder)


def test_release_with_no_known_vocabulary(tmp_path):
    folder = edited("gpt2", tmp_path, vocab_size=None)
    (folder / "iter_0000007").rename(folder / "release")
    (folder / "latest_checkpointed_iteration.txt").write_text("release\n")
    source = open_megatron(folder, None)
    assert source.config.vocab_size == 16
    assert_same_logits(source, folder)


@pytest.mark.parametrize("name", ["gpt2", "llama-virtual"])
def test_the_users_config(tmp_path, name):
    config = open_megatron(SAMPLES / name, None).config
    config.vocab_size = 14
    bare = edited(name, tmp_path, lambda state: state.pop("args"))
    for folder in (SAMPLES / name, bare):
        source = open_megatron(folder, config)
        assert source.config is config
        assert_same_logits(source, folder)
    with pytest.raises(InputError, match="with --config"):
        open_megatron(bare, None)
    for field, value in {"num_attention_heads": 2, "vocab_size": 17}.items():
        wrong = copy.deepcopy(config)
        setattr(wrong, field, value)
        with pytest.raises(InputError, match=f"--config has .*={value}"):
            open_megatron(SAMPLES / name, wrong)
    if name != "gpt2":
        config.tie_word_embeddings = True
        with pytest.raises(InputError, match="head of its own"):
            open_megatron(bare, config)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("qk_layernorm", True),
        ("rotary_percent", 0.5),
        ("apply_layernorm_1p", True),
        ("window_size", (4, 0)),
        ("position_embedding_type", "alibi"),
        ("swiglu", False),
    ],
)
def test_other_maths_is_refused(tmp_path, name, value):
    with pytest.raises(UnsupportedError, match=f"model_optim_rng.pt .*{name}="):
        open_megatron(edited("llama-virtual", tmp_path, **{name: value}), None)


def grouped_by_engine(state):
    pattern = r"local_experts\.(\d)\.(linear_fc\d\.weight)"
    state["model"] = {re.sub(pattern, r"\2\1", key): value for key, value in state["model"].items()}


def grouped_in_one(state):
    """GroupedMLP views each of its two weights as [experts, inputs, outputs]."""
    for layer, (fc, shape) in itertools.product(range(2), {1: (16, -1), 2: (-1, 16)}.items()):
        prefix = f"decoder.layers.{layer}.mlp.experts"
        matrices = [state["model"].pop(f"{prefix}.local_experts.{i}.linear_fc{fc}.weight").T for i in range(2)]
        state["model"][f"{prefix}.weight{fc}"] = torch.stack(matrices).reshape(shape)


@pytest.mark.parametrize("edit", [grouped_by_engine, grouped_in_one])
def test_grouped_experts_convert(tmp_path, edit):
    convert(edited("mixtral", tmp_path, edit), tmp_path / "out")
    model, expected = (
        hf.MixtralForCausalLM.from_pretrained(tmp_path / "out"),
        load_file(SAMPLES / "mixtral/expected.tensors"),
    )
    assert_close(model(expected["ids"]).logits, expected["logits"][..., :13])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"num_experts": [4], "swiglu": False, "add_bias_linear": True}, r"num_experts=\[4\] and biases or no SwiGLU"),
        ({"moe_router_pre_softmax": True}, "moe_router_pre_softmax=True, but no qk_layernorm"),
        ({"moe_router_score_function": "sigmoid"}, "moe_router_score_function="),
        ({"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ({"expert_tensor_parallel_size": 1}, "--ckpt-format torch_dist"),
    ],
)
def test_other_mixtures_are_refused(tmp_path, args, message):
    with pytest.raises(UnsupportedError, match=message):
        open_megatron(edited("mixtral", tmp_path, **args), None)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda state: state["model"].update(adapter=torch.ones(1)), UnsupportedError, "holds adapter"),
        (lambda state: state["model"].pop("decoder.final_layernorm.bias", 0), CheckpointError, "lacks final_norm.bias"),
        (lambda state: setattr(state["args"], "ffn_hidden_size", 14), CheckpointError, "mlp_in.weight in 2 pieces"),
        (lambda state: state.update(iteration=torch.rand(1).item()), CheckpointError, "another iteration"),
        (lambda state: state.update(checkpoint_version=4.0), UnsupportedError, "checkpoint_version=4"),
    ],
)
def test_files_that_do_not_fit(tmp_path, edit, error, message):
    with pytest.raises(error, match=message):
        open_megatron(edited("gpt2", tmp_path, edit), None)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("gpt2", "mp_rank_00_000/model_optim_rng.pt"),
        ("gpt2", "mp_rank_01_001/model_optim_rng.pt"),
        ("llama-dist", "__3_0.distcp"),
        ("llama-dist", ".metadata"),
    ],
)
def test_a_missing_or_truncated_file_is_named(tmp_path, name, file):
    folder = edited(name, tmp_path)
    os.truncate(folder / "iter_0000007" / file, 500)
    with pytest.raises(CheckpointError, match=f"{file} is truncated"):
        open_megatron(folder, None)
    (folder / "iter_0000007" / file).unlink()
    with pytest.raises(CheckpointError, match=f"{file} is missing"):
        open_megatron(folder, None)


def test_other_folders(tmp_path):
    assert open_megatron(tmp_path, None) is None
    assert open_megatron(SAMPLES / "make.py", None) is None
    assert open_megatron(SAMPLES.parent / "deepspeed/zero1-fp32/global_step1", None) is None
    (tmp_path / "weight").mkdir()
    (tmp_path / "weight/.zarray").touch()
    with pytest.raises(UnsupportedError, match="--ckpt-format torch"):
        open_megatron(tmp_path, None)

"""The benchmarks must work the first time that they meet a GPU. The figures mean nothing here."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama import modeling_llama

SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 50}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


@pytest.mark.parametrize("schemes", [(), pytest.param(("int8", "int4"), marks=pytest.mark.slow)])
def test_the_gpu_benchmark_runs_on_the_executor(executor, schemes):
    import gpu

    shape, share = gpu.SHAPES["Llama-3.2-1B"]
    results = gpu.measure(shape | SMALL, share, torch.device("cpu"), 1, 4, 1 << 10, schemes)
    assert [result.target for result in results] == [None, None, None, 0.6, 1] + [None] * 3 * len(schemes)
    assert executor.replays > 2 * 4 * (1 + len(schemes))


@pytest.mark.slow
def test_the_diffusion_benchmark_runs_on_the_executor(executor):
    import gpu_diffusion

    from tests.diffusion import tiny

    pipe = gpu_diffusion.pipeline(tiny("unet"), tiny("vae"), tiny("clip"))
    results = gpu_diffusion.measure(pipe, torch.device("cpu"), 1, 8, 2)
    assert [result.target for result in results] == [None, None, 2]
    assert (len(executor.graphs), executor.replays) == (3, 5 + 5 + 2)  # every call but each model's first


def measure_training():
    import gpu_training

    return gpu_training.measure(gpu_training.SHAPES["Llama-3.2-1B"][0] | SMALL, torch.device("cpu"), 1, 1, 2, 5)


def test_the_training_benchmark_says_when_liger_is_missing(executor, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert measure_training()[-1].name == "zoo / transformers"
    assert "Liger-Kernel is not installed" in capsys.readouterr().out


def test_ligers_patches_reach_only_its_own_turns(executor, monkeypatch):
    calls, rope = [], modeling_llama.apply_rotary_pos_emb

    def apply(model):
        modeling_llama.apply_rotary_pos_emb = lambda *args: (calls.append(1), rope(*args))[1]

    liger = SimpleNamespace(__spec__=ModuleSpec("liger_kernel", None), apply_liger_kernel_to_llama=apply)
    for name in ("liger_kernel", "liger_kernel.transformers"):
        monkeypatch.setitem(sys.modules, name, liger)
    last = measure_training()[-1]
    assert (last.name, last.target) == ("zoo / Liger", 1.1)
    assert len(calls) == 2 * 3  # turns, and the steps of each
    assert modeling_llama.apply_rotary_pos_emb is rope

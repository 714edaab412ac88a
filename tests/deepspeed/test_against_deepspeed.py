"""The same code under real DeepSpeed, on CPU ranks, and under zoo.deepspeed."""

import importlib
import inspect
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from tests.conftest import RanksForTests
from tests.deepspeed import scripts
from tests.training.runs import assert_trains_fused, batches, steady

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")]
MODULES = {"deepspeed": "deepspeed", "zoo": "zoo.deepspeed"}
ZOOS_OWN = ("generate", "save_pretrained", "to", "load_state_dict", "train_step")  # DeepSpeed's engine defines none


@pytest.fixture(scope="module")
def pool():
    """No other test should get ranks that DeepSpeed has set up."""
    own = RanksForTests(2)
    yield own
    own.close()


def imported(library):
    os.environ["DS_ACCELERATOR"] = "cpu"
    deepspeed = importlib.import_module(MODULES[library])
    if library == "deepspeed":
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks oneDNN, but torch has a plain path too
    return deepspeed


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_script_gives_the_same_losses(pool, tmp_path, stage):
    theirs = scripts.run(pool, "deepspeed", tmp_path / "theirs", stage)
    ours = scripts.run(pool, "zoo", tmp_path / "ours", stage)
    assert [len(log["losses"]) for log in ours] == [24, 24]
    print(f"stage {stage}: the losses differ by {scripts.assert_same_logs(ours, theirs):.1e}")
    for whose in ("ours", "theirs"):  # at another stage, too
        resumed = scripts.run(pool, "zoo", tmp_path / f"after-{whose}", stage % 3 + 1, resume=tmp_path / whose)
        assert [len(log["losses"]) for log in resumed] == [12, 12]
        print(f"  resumed from {whose}: {scripts.assert_same_logs(resumed, theirs):.1e}")


def start(library, stage, **keys):
    deepspeed, model = imported(library), steady()
    config = {"train_micro_batch_size_per_gpu": 6, "zero_optimization": {"stage": stage}} | keys
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    engine, optimizer, *_ = deepspeed.initialize(None, model, optimizer, lr_scheduler=scheduler, config=config)
    return deepspeed, model, engine, optimizer


def under_a_loss_scale(library, stage):
    deepspeed, model, engine, _ = start(library, stage, fp16={"enabled": True, "loss_scale": 128}, gradient_clipping=0)
    weight, utils = model.model.layers[0].mlp.up_proj.weight, deepspeed.utils
    engine.backward(engine(**next(batches(1, seed=engine.global_rank)), use_cache=False).loss)
    grad = utils.safe_get_full_grad(weight).float()
    utils.safe_set_full_grad(weight, torch.full_like(grad, 64))
    engine.step()
    return grad, utils.safe_get_full_optimizer_state(weight, "exp_avg"), utils.safe_get_full_fp32_param(weight)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gradients_are_read_and_set_with_the_loss_scale(pool, stage):
    (theirs, _), (ours, _) = (pool.run(under_a_loss_scale, library, stage, timeout=500) for library in MODULES)
    assert torch.dist(ours[0], theirs[0]) < 0.01 * theirs[0].norm()  # float16's rounding
    torch.testing.assert_close(theirs[1], torch.full_like(theirs[1], 0.1 * 64 / 128))
    torch.testing.assert_close(ours[1], theirs[1])
    torch.testing.assert_close(ours[2], theirs[2], rtol=1e-3, atol=1e-4)  # DeepSpeed's masters start as float16


def with_a_habit(library, stage, habit):
    _, model, engine, optimizer = start(library, stage, gradient_accumulation_steps=2)
    seen = []
    for index, batch in enumerate(batches(6, seed=engine.global_rank)):
        if habit == "boundary":
            engine.set_gradient_accumulation_boundary(index % 3 == 2)
        elif habit != "unscaled":
            {"engine": engine, "model": model, "optimizer": optimizer}[habit].zero_grad()
        loss = engine(**batch, use_cache=False).loss
        seen.append(engine.backward(loss, scale_wrt_gas=habit != "unscaled").item())
        engine.step()
        seen += [float(engine.get_global_grad_norm() or 0), engine.global_steps, *engine.get_lr()]
    if library == "zoo":
        assert_trains_fused(engine)
    return seen, [name for name, _ in engine.named_parameters()]


HABITS = list(product(range(4), ["engine", "model", "optimizer", "boundary", "unscaled"]))
HABITS.remove((0, "unscaled"))  # there DeepSpeed divides the gradients although it is told not to


@pytest.mark.parametrize(("stage", "habit"), HABITS)
def test_habits_during_accumulation(pool, stage, habit):
    """The first three call that object's zero_grad before each micro-batch."""
    (theirs, _), (ours, _) = (pool.run(with_a_habit, library, stage, habit, timeout=500) for library in MODULES)
    torch.testing.assert_close(torch.tensor(ours[0]), torch.tensor(theirs[0]), rtol=1e-4, atol=0)
    assert ours[1] == theirs[1]


def keywords_of(function):
    names = list(inspect.signature(function).parameters)
    is_wrapper = names == ["args", "kwargs"]  # DeepSpeed's, for NVTX
    return keywords_of(inspect.getclosurevars(function).nonlocals["func"]) if is_wrapper else names


def compare_signatures():
    from zoo.deepspeed import serving

    theirs, ours = map(imported, MODULES)
    added = vars(ours.DeepSpeedEngine) | vars(ours.DeepSpeedEngine.__base__)
    methods = [name for name, value in added.items() if inspect.isfunction(value)]
    methods = [name for name in methods if name[0] != "_" and name not in ZOOS_OWN]
    paths = ["initialize", "init_inference", "init_distributed", "add_config_arguments", "zero.GatheredParameters"]
    paths += [f"ops.adam.{name}" for name in ours.ops.adam.__all__]
    paths += [f"utils.{name}" for name in ours.utils.__all__ if name != "logger"]
    for path in (*paths, *(f"DeepSpeedEngine.{name}" for name in methods)):
        wanted, found = (keywords_of(attrgetter(path)(module)) for module in (theirs, ours))
        assert found[: len(wanted)] == wanted, path
    known = {"module", "enabled", *ours.zero.INIT_HINTS, *ours.zero.INIT_REFUSED}
    assert known == set(inspect.signature(theirs.zero.Init).parameters)
    known = {*serving.HONOURED, *serving.ALWAYS_ON, *serving.HINTS, *serving.REFUSED, *serving.ALIASES}
    fields = theirs.DeepSpeedInferenceConfig.model_fields
    assert {key.partition(".")[0] for key in known} == {*fields, *(field.alias for field in fields.values())} - {None}
    assert all(hasattr(theirs.comm, name) for name in ours.comm.__all__)


def test_signatures_and_keys_are_deepspeeds(pool):
    pool.run(compare_signatures)


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_launchers(pool, tmp_path, launcher):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (script := tmp_path / "train.py").write_text(scripts.source_for("zoo"))
    size = "--nproc-per-node=2" if launcher == "torchrun" else "--num_gpus=2"
    command = [Path(sys.executable).with_name(launcher), size, "--master_addr=127.0.0.1", f"--master_port={port}"]
    command += ["--hostfile", os.devnull] * (launcher == "deepspeed")
    variables = os.environ | {"DS_ACCELERATOR": "cpu", "ZOO_TIMEOUT": "120"}
    words = scripts.options(tmp_path / "launched", 3)
    result = subprocess.run([*command, script, *words], env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    scripts.assert_same_logs(scripts.logs(tmp_path / "launched"), scripts.run(pool, "zoo", tmp_path / "pooled", 3))

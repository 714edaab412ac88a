import argparse
import copy
import logging
import warnings
from datetime import timedelta

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import zoo
import zoo.deepspeed as deepspeed
from tests.deepspeed import scripts
from tests.training.runs import assert_trains_fused, batches, plain_run, steady
from zoo.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from zoo.errors import ArgumentError, InputError, UnsupportedError

pytestmark = pytest.mark.usefixtures("alone")
SGD = {"train_batch_size": 6, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
ADAMW = {"train_batch_size": 6, "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.5}}}


def train(engine, data):
    losses = []
    for batch in data:
        engine.backward(loss := engine(**batch).loss)
        engine.step()
        losses.append(loss.item())
    assert_trains_fused(engine)
    return losses


def in_one_process():
    """What the script's two ranks should see, from plain PyTorch."""
    script = scripts.load("zoo")
    model, data = script["build_model"](seed=0), script["build_data"]()
    optimizer = torch.optim.AdamW(script["group"](model), betas=(0.9, 0.95), weight_decay=0.1)
    samplers = [DistributedSampler(data, 2, rank) for rank in range(2)]
    loaders = [DataLoader(data, 2, sampler=sampler, collate_fn=script["collate"]) for sampler in samplers]
    logs = [{"losses": [], "norms": [], "rates": []} for _ in loaders]
    rates = [1e-4 + 9e-4 * share for share in (0, 0, 0.5, 0.79248125, *[1] * 9)]  # log(n) / log(4), a step late
    for epoch in range(2):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        for index, pair in enumerate(zip(*loaders, strict=True), 12 * epoch):
            for log, batch in zip(logs, pair, strict=True):
                ((loss := model(**batch).loss) / 4).backward()
                log["losses"].append(loss.item())
                log["rates"].append([rates[(index + 1) // 2]] * 2)
            if index % 2:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
                for log, group in zip(logs, optimizer.param_groups, strict=True):
                    group["lr"] = rates[index // 2]
                    log["norms"].append(norm)
                optimizer.step()
                optimizer.zero_grad()
    return [log | {"head": model.lm_head.weight.tolist()} for log in logs]


def test_the_script_matches_one_plain_process_and_resumes(ranks, tmp_path):
    expected = in_one_process()
    for stage in (1, 2, 3):
        logs = scripts.run(ranks(2), "zoo", tmp_path / str(stage), stage)
        assert [len(log["losses"]) for log in logs] == [24, 24]
        scripts.assert_same_logs(logs, expected)
        assert [log["facts"] for log in logs] == [[12, 96, 8, 12, rank, rank, 2, True] for rank in range(2)]
        assert logs[0]["boundaries"] == [False, True] * 12
    resumed = scripts.run(ranks(2), "zoo", tmp_path / "resumed", 1, resume=tmp_path / "3")
    assert [len(log["losses"]) for log in resumed] == [12, 12]
    scripts.assert_same_logs(resumed, logs)


def some_groups(model):
    first, second = (list(layer.parameters()) for layer in model.model.layers)
    return [{"params": iter(first), "lr": 0.003, "weight_decay": 0.0}, {"params": []}, {"params": second}]


@pytest.mark.parametrize("way", ["config", "disk", "callable", "FusedAdam", "DeepSpeedCPUAdam"])
def test_groups_and_subsets(way, tmp_path):
    """What is in no group stays as it is, and out of the norm."""
    plain, model = steady(), steady()
    for module in (plain.model.embed_tokens, plain.model.norm, plain.lm_head):
        module.requires_grad_(False)
    history, weights = plain_run(plain, batches(3), lambda _: torch.optim.AdamW(some_groups(plain), 0.01, eps=1e-4))
    options = {"lr": 0.01, "weight_decay": 0.01, "eps": 1e-4}
    config, optimizer = {"train_batch_size": 6}, None
    if way in ("config", "disk"):
        config["optimizer"] = {"type": "AdamW", "params": options}
        offload = {"device": "nvme", "nvme_path": str(tmp_path)}
        config |= {"zero_optimization": {"stage": 2, "offload_optimizer": offload}} if way == "disk" else {}
    elif way == "callable":
        optimizer = lambda groups: torch.optim.AdamW(groups, **options)  # noqa: E731
    else:
        optimizer = {"FusedAdam": FusedAdam, "DeepSpeedCPUAdam": DeepSpeedCPUAdam}[way](some_groups(model), **options)
    engine, returned, loader, scheduler = deepspeed.initialize(
        None, model, optimizer, some_groups(model), config=config
    )
    assert (returned, loader, scheduler) == (engine.optimizer, None, None)
    assert train(engine, batches(3)) == pytest.approx([loss for loss, _ in history], abs=1e-4)
    assert engine.get_global_grad_norm().item() == pytest.approx(history[-1][1], rel=1e-4)
    torch.testing.assert_close(engine.full_state_dict(), dict(weights), rtol=0, atol=1e-4)


def test_a_scripts_own_optimizer_and_scheduler_win():
    model, config = steady(), ADAMW | {"scheduler": {"type": "WarmupLR"}}
    before, optimizer = copy.deepcopy(config), torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with pytest.warns(UserWarning, match="your own optimizer and scheduler") as caught:
        engine, *rest = deepspeed.initialize(None, model, optimizer, lr_scheduler=scheduler, config_params=config)
    assert (caught[0].filename, rest, config) == (__file__, [optimizer, None, scheduler], before)
    train(engine, batches(2))
    assert engine.get_lr() == [0.025]


def test_with_no_optimizer_it_only_runs():
    plain, (batch,) = steady(), batches(1)
    engine, *rest = deepspeed.initialize(model=steady(), config={"train_batch_size": 6})
    assert rest == [None] * 3 and engine.get_lr() == []
    torch.testing.assert_close(loss := engine(**batch).loss, plain(**batch).loss)
    with pytest.raises(InputError, match="no optimizer"):
        engine.backward(loss)


@pytest.mark.parametrize(("stage", "kept"), [(0, (1, 1, 1)), (2, (2, 2, 2)), (3, (2, 1, 2))])
def test_zero_grad_reaches_what_it_reaches_in_deepspeed(stage, kept):
    config = SGD | {"gradient_accumulation_steps": 2, "zero_optimization": {"stage": stage}}
    engine, optimizer, *_ = deepspeed.initialize(model=(model := nn.Linear(1, 1, bias=False)), config=config)
    for owner, micro_batches in zip((engine, optimizer, model), kept, strict=True):
        for _ in range(2):
            owner.zero_grad()
            assert engine.backward(loss := engine(torch.ones(1)).sum()) == loss / 2
            engine.step()
        assert engine.get_global_grad_norm() == micro_batches / 2


def test_zero_grad_drops_what_another_engine_left(ranks):
    """As a GAN's generator leaves gradients in its critic."""

    def work():
        for stage in range(4):
            config = SGD | {"zero_optimization": {"stage": stage}}
            maker, critic = (deepspeed.initialize(model=nn.Linear(1, 1, bias=False), config=config)[0] for _ in "ab")
            maker.backward(critic(maker(torch.ones(1))).sum())
            maker.step()
            critic.zero_grad()
            critic.backward(critic(torch.ones(1)).sum())
            critic.step()
            assert critic.get_global_grad_norm() == 1

    ranks(2).run(work)


def test_the_engines_counters_and_settings():
    config = SGD | {"gradient_accumulation_steps": 3, "fp16": {"enabled": True, "loss_scale": 4}, "steps_per_print": 9}
    args = argparse.Namespace(deepspeed_config=config, local_rank=-1)
    engine, *_ = deepspeed.initialize(args, model := nn.Linear(1, 1, bias=False))
    assert (args.local_rank, engine.global_rank, engine.world_size, engine.dp_world_size) == (0, 0, 1, 1)
    assert (engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()) == (2, 3)
    assert (engine.fp16_enabled(), engine.bfloat16_enabled(), engine.zero_optimization()) == (True, False, False)
    assert (engine.gradient_clipping(), engine.steps_per_print(), engine.get_global_grad_norm()) == (1, 9, None)
    assert list(engine.state_dict()) == ["module.weight"] and engine.in_features == 1 and engine.to("cpu") is engine
    engine.set_gradient_accumulation_boundary(False)
    engine.backward(engine(torch.ones(1)).sum(), scale_wrt_gas=False)
    assert deepspeed.utils.safe_get_full_grad(model.weight) == 4
    engine.set_gradient_accumulation_boundary(True)
    with pytest.raises(InputError, match="moved after backward"):
        engine.step()
    engine.backward(engine(torch.ones(1)).sum())
    deepspeed.utils.safe_set_full_grad(model.weight, torch.full((1, 1), 2.0))
    engine.step()
    assert (engine.get_global_grad_norm(), engine.global_steps, engine.was_step_applied()) == (0.5, 1, True)
    engine.backward(engine(torch.ones(1)).sum() * torch.inf)
    engine.step()
    assert (engine.global_steps, engine.skipped_steps, engine.was_step_applied()) == (2, 1, False)
    engine.global_steps = 7
    assert (engine.global_step, engine.micro_steps) == (7, 21)
    for call in (lambda: engine.to(torch.half), lambda: engine.step({"epoch": 1}), lambda: engine.backward(0, True)):
        with pytest.raises(UnsupportedError):
            call()


@settings(max_examples=10)
@given(st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_the_loader(count, size, drops):
    config = {"train_micro_batch_size_per_gpu": size, "dataloader_drop_last": drops}
    with warnings.catch_warnings(action="error"):  # that key is no hint here
        engine, *_ = deepspeed.initialize(model=nn.Linear(1, 1), config=config, collate_fn=tuple)
    loader = engine.deepspeed_io(range(count), route="eval", num_local_io_workers=0)
    expected = [tuple(range(count)[start : start + size]) for start in range(0, count, size)]
    expected = [batch for batch in expected if len(batch) == size or not drops]
    assert list(loader) == expected
    repeating = deepspeed.utils.RepeatingLoader(loader)
    assert [next(repeating, None) for _ in expected * 2] == expected * 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


REFUSALS = [
    (lambda _: {"model": None}, ArgumentError, "needs a model"),
    (lambda _: {"config": None}, InputError, "needs a config"),
    (lambda _: {"config": 3}, ArgumentError, "cannot be a int"),
    (lambda _: {"args": argparse.Namespace(deepspeed_config="other.json")}, InputError, "different configs"),
    (lambda _: {"config": SGD | {"amp": {"enabled": True}}}, UnsupportedError, "Apex"),
    (lambda _: {"mpu": object()}, UnsupportedError, "zoo.tp_size"),
    (lambda _: {"mesh_param": (1, 1)}, UnsupportedError, "zoo.sp_size"),
    (lambda _: {"train_data": []}, ArgumentError, "Did you mean 'training_data'"),
    (lambda _: {"training_data": Stream()}, InputError, "cannot be dealt out"),
    (lambda _: {"training_data": [1], "config": {}}, InputError, "no batch size"),
    (lambda model: {"model_parameters": model.parameters(), "config": {}}, InputError, "no optimizer"),
    (lambda _: {"model_parameters": []}, InputError, "nothing to train"),
    (lambda _: {"model_parameters": [{"lr": 1}]}, InputError, 'no "params"'),
    (lambda _: {"model_parameters": [nn.Parameter(torch.ones(1))]}, InputError, "no parameter of the model"),
    (lambda model: {"model_parameters": [{"params": model.bias}] * 2}, InputError, "bias twice"),
    (lambda model: vars(model.bias).update(ds_id=0) or {}, UnsupportedError, "DeepSpeed itself"),
    (lambda model: {"optimizer": FusedAdam(model.parameters(), amsgrad=True)}, UnsupportedError, "amsgrad"),
    (lambda model: {"optimizer": DeepSpeedCPUAdam(model.parameters(), 1, False)}, UnsupportedError, "bias_correction"),
]


@pytest.mark.parametrize(("arguments", "error", "words"), REFUSALS, ids=[words for *_, words in REFUSALS])
def test_refusals_leave_the_model_alone(arguments, error, words):
    model = nn.Linear(2, 2).bfloat16()
    with pytest.raises(error, match=words):
        deepspeed.initialize(**{"model": model, "config": SGD} | arguments(model))
    assert model.weight.dtype == torch.bfloat16


def test_a_model_by_its_folder(tmp_path):
    steady().save_pretrained(tmp_path)
    engine, *_ = deepspeed.initialize(model=tmp_path, config=SGD)
    history, _ = plain_run(steady(), batches(2), lambda parameters: torch.optim.SGD(parameters, 0.1))
    assert train(engine, batches(2)) == pytest.approx([loss for loss, _ in history], abs=1e-4)


def test_init_distributed(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_TIMEOUT", "600")
    for options in ({"dist_backend": "mpi"}, {"timeout": 5}, {"dist_init_required": False}):
        with pytest.raises(zoo.ZooError, match=next(iter(options))):
            deepspeed.init_distributed(**options)
    store = f"file://{tmp_path}/store"
    deepspeed.init_distributed("nccl", timeout=timedelta(seconds=50), init_method=store, rank=0, world_size=1)
    assert (deepspeed.comm.get_world_size(), zoo.parallel.timeout().seconds) == (1, 50)


def test_log_dist(caplog):
    deepspeed.init_distributed()
    for ranks in ([0], [1], [-1], None):
        deepspeed.utils.log_dist(str(ranks), ranks, logging.WARNING)
    assert caplog.messages == ["[0]", "[-1]"]


def test_the_accelerator():
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(accelerator.current_device())
    accelerator.manual_seed_all(5)
    accelerator.synchronize()
    accelerator.empty_cache()
    assert (accelerator.current_device_name(), accelerator.communication_backend_name()) == ("cpu", "gloo")
    assert torch.initial_seed() == 5 and accelerator.memory_allocated() > 0
    with pytest.raises(UnsupportedError, match=r"Stream. Use torch\.cpu"):
        accelerator.Stream()

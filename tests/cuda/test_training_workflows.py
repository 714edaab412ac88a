"""Training as a user runs it, on one rank: with --gpu on the card, and otherwise on the CPU back end."""

import copy
import json
import re

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import zoo
from tests.cuda.workflows import WORDS, assert_native, command, device, moved, save  # noqa: F401
from tests.models import assert_close, prompt, tiny
from tests.training.runs import (
    LR,
    assert_same_history,
    assert_same_run,
    batches,
    engine_run,
    lora,
    plain_run,
    sgd,
    steady,
)
from zoo.training import api
from zoo.training.zero import Shards, collectives, shard

# ruff: noqa: F811
pytestmark = pytest.mark.slow
OFFLOAD = {"zero_stage": 2, "offload_optimizer": "cpu"}
LAYOUTS = {
    **{f"stage{stage}": {"zero_stage": stage} for stage in range(4)},
    **{f"sharded{stage}": {"zero_stage": stage} for stage in (1, 2, 3)},
    "offload1": OFFLOAD | {"zero_stage": 1},
    "offload2": OFFLOAD,
    "offload3": OFFLOAD | {"zero_stage": 3, "offload_params": "cpu"},
}


def layouts(*names):
    return pytest.mark.parametrize("layout", names or LAYOUTS, indirect=True)


@pytest.fixture
def layout(request, monkeypatch):
    """Keywords for `init_training`. One rank shards nothing by itself, so the "sharded" ones force FSDP2 on it."""

    def distribute(model, units, settings, dtype, ranks, stored):
        shard(model, units, settings, dtype, ranks)
        if stored is not None:
            stored.fill(model, ranks.world.device)
        return lambda count: Shards(model, ranks, settings, count)

    if request.param.startswith("sharded"):
        monkeypatch.setattr(api, "distribute", distribute)
    return LAYOUTS[request.param]


def expected_run(model, device, count=3, optimizer=sgd):
    history, weights = plain_run(model.to(device), (moved(batch, device) for batch in batches(count)), optimizer)
    return history, moved(weights, "cpu")


def check_parity(device, model, plain, **options):
    """The model and the batches come from the CPU."""
    engine = zoo.init_training(model, optimizer=sgd, strict=True, **options)
    assert_same_run(engine_run(engine, batches(3)), expected_run(plain, device))
    assert engine.device == device
    assert_native(engine, device)
    return engine


@layouts()
def test_float32_with_accumulation(device, layout):
    check_parity(device, steady(), steady(), gradient_accumulation_steps=2, **layout)


@layouts("sharded1", "sharded3", "offload2")
def test_large_tables_are_reduced_in_pieces(device, layout, monkeypatch):
    monkeypatch.setitem(collectives.PIECE_ELEMENTS, device.type, 1000)
    check_parity(device, steady(), steady(), gradient_accumulation_steps=2, **layout)


def test_offload_under_a_forced_back_end(device, monkeypatch):
    monkeypatch.setenv("ZOO_BACKEND", device.type)
    check_parity(device, steady(), steady(), **OFFLOAD)


@layouts("stage0", "stage3", "sharded2", "offload3")
def test_inside_the_users_process_group(device, layout, tmp_path):
    if dist.is_initialized():  # left by an earlier test's offload
        dist.destroy_process_group()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    engine = check_parity(device, steady("gpt2"), steady("gpt2"), **layout)
    engine.save_checkpoint(tmp_path, state={"seen": 3})
    assert engine.load_checkpoint(tmp_path) == {"seen": 3}


@layouts("stage0", "sharded3", "offload2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_zoos_adamw_in_each_precision(device, layout, dtype):
    config = {"fp16": {"enabled": True, "initial_scale_power": 8}} if dtype == torch.float16 else None
    engine = zoo.init_training(steady(), config, dtype=dtype, lr=LR / 10, strict=True, **layout)
    found, _ = engine_run(engine, batches(3))
    expected, _ = expected_run(steady(), device, optimizer=lambda p: torch.optim.AdamW(p, LR / 10, weight_decay=0))
    tolerance = max(1e-4, 3 * torch.finfo(dtype).eps)
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=tolerance, atol=0)
    assert_native(engine, device)


@layouts("stage0", "offload2")
def test_float16_skips_steps_until_the_scale_fits(device, layout):
    config = {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}}
    engine, (batch,) = zoo.init_training(steady(), config, strict=True, **layout), batches(1)
    while (result := engine.train_step(batch)).skipped:
        torch.testing.assert_close(engine.full_state_dict(), dict(steady().state_dict()), rtol=0, atol=0)
    assert engine.loss_scale == 2 ** (22 - engine.skipped_steps) < 2**22
    (expected,), _ = expected_run(steady(), device, 1)
    assert (result.loss, result.grad_norm) == pytest.approx(expected, rel=3 * torch.finfo(torch.float16).eps)
    assert_native(engine, device)


@layouts("stage0", "sharded3")
@pytest.mark.parametrize("kind", ["selective", "full"])
def test_activation_checkpointing_repeats_the_dropout(device, layout, kind):
    def run(**options):
        engine = zoo.init_training(tiny("gpt2"), optimizer=sgd, strict=True, **layout, **options)
        torch.manual_seed(1)
        found = engine_run(engine, batches(2))
        assert_native(engine, device)
        return found

    assert_same_run(run(activation_checkpointing=kind), run())


@layouts("stage0", "offload3")
def test_a_loop_of_backward_and_step_then_evaluation_and_generation(device, layout):
    engine, plain = zoo.init_training(steady(), optimizer=sgd, strict=True, **layout), steady()
    found = []
    for batch in batches(3):
        engine.backward(engine(**batch).loss)
        found.append(((result := engine.step()).loss, result.grad_norm))
    assert_same_history(found, expected_run(plain, device)[0])
    assert engine.evaluate([batch]) == pytest.approx(plain(**moved(batch, device)).loss.item(), rel=1e-4)
    assert_native(engine, device)
    ids = prompt(1, 4)
    assert torch.equal(engine.eval().generate(ids, max_new_tokens=4), plain.generate(ids.to(device), max_new_tokens=4))


@layouts("stage0", "sharded3", "offload3")
def test_lora_exports_an_adapter(device, layout, tmp_path):
    import peft

    plain, ids = lora(steady()), prompt(2, 6).to(device)
    check_parity(device, lora(steady()), plain, **layout).save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(steady().to(device), tmp_path)(ids).logits, plain(ids).logits)


@layouts("stage0", "sharded3", "offload2")
def test_from_a_folder_to_an_export_that_runs(device, layout, tmp_path):
    plain, ids = steady("gpt2"), prompt(2, 6).to(device)
    check_parity(device, save(plain, tmp_path / "base"), plain, **layout).save_pretrained(tmp_path / "tuned")
    model = zoo.init_inference(tmp_path / "tuned", strict=True)
    assert_close(model(ids).logits, plain(ids).logits)
    assert_native(model, device)


def test_a_trained_model_is_injected_for_inference(device):
    plain, ids = steady(), prompt(1, 6).to(device)
    model = zoo.init_inference(check_parity(device, steady().to(device), plain).module, strict=True)
    assert torch.equal(model.generate(ids, max_new_tokens=6), plain.eval().generate(ids, max_new_tokens=6))
    assert_native(model, device)


@layouts("stage0", "sharded3", "offload2")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_resumed_run_is_exact(device, layout, tmp_path, asynchronous):
    """With dropout, so the generators count. The sequences are too short for attention's backward to vary."""
    data = list(batches(4))
    first, second = (zoo.init_training(tiny("gpt2"), dtype="bf16", lr=LR, strict=True, **layout) for _ in range(2))
    engine_run(first, data[:2])
    first.save_checkpoint(tmp_path, state={"ids": data[0]["input_ids"].to(device)}, asynchronous=asynchronous)
    expected = engine_run(first, data[2:])
    first.wait_for_checkpoint()
    assert second.load_checkpoint(tmp_path)["ids"].tolist() == data[0]["input_ids"].tolist()
    torch.testing.assert_close(engine_run(second, data[2:]), expected, rtol=0, atol=0)
    assert_native(second, device)


def test_a_checkpoint_resumes_on_the_cpu_and_back_and_converts(device, tmp_path):
    expected, _ = engine_run(zoo.init_training(steady(), lr=LR / 10), batches(3))
    for step, (place, batch) in enumerate(zip((device, torch.device("cpu"), device), batches(3), strict=True)):
        engine = zoo.init_training(steady(), lr=LR / 10, device=place, strict=True)
        if step:
            engine.load_checkpoint(tmp_path / "run")
        history, weights = engine_run(engine, [batch])
        assert_same_history(history, expected[step : step + 1])
        assert_native(engine, place)
        engine.save_checkpoint(tmp_path / "run")
    command("convert", tmp_path / "run", tmp_path / "model")
    converted = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(dict(converted.state_dict()), weights, rtol=0, atol=0)


def test_the_probes_pass_with_tf32_on(device, request):
    ids = prompt(1, 4).to(device)  # so few tokens that no library multiplies them
    logits, (history, _) = tiny().to(device)(ids).logits, expected_run(steady(), device, 1)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    model, engine = zoo.init_inference(tiny(), strict=True), zoo.init_training(steady(), strict=True)
    assert_close(model(ids).logits, logits)
    tolerance = 3 * torch.finfo(torch.float16).eps  # TF32 has as many digits
    assert engine_run(engine, batches(1))[0][0] == pytest.approx(history[0], rel=tolerance)
    assert_native(model, device)
    assert_native(engine, device)


def test_a_module_of_the_users_own(device):
    def loss_fn(model, batch):
        return model(batch["x"]).square().mean()

    plain = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    model, data = copy.deepcopy(plain), [{"x": torch.randn(6, 5)} for _ in range(3)]
    engine = zoo.init_training(model, optimizer=sgd(model.parameters()))
    history, weights = plain_run(plain.to(device), [moved(batch, device) for batch in data], sgd, loss_fn=loss_fn)
    assert_same_run(engine_run(engine, data, loss_fn, fused=False), (history, moved(weights, "cpu")))


@pytest.mark.parametrize("options", [[], ["--lora-rank", 2]], ids=["whole", "lora"])
def test_zoo_train_resumes_and_matches_the_cpu(device, tmp_path, monkeypatch, options):
    def train(*more):
        output = command("train", "model", "--data", "data.jsonl", "--seq-len", 16, "--lr", 1e-3, *options, *more)
        return [float(loss) for loss in re.findall(r"step \d+/\d+  loss (\S+)", output)]

    def start(*args, **kwargs):
        engines.append(api.init_training(*args, **kwargs))
        return engines[-1]

    engines = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zoo.cli.train.init_training", start)
    save(tiny(), "model")
    texts = (" ".join(WORDS[start : start + 3 + start % 7]) for start in range(2, 60))
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    found = train("--steps", 2) + train("--steps", 3, "--resume")
    assert_native(engines[-1], device)
    assert len(found) == 3
    assert found == pytest.approx(train("--steps", 3, "--device", "cpu", "--output", "other"), rel=1e-4)

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import zoo.deepspeed as deepspeed
from tests.convert.samples.deepspeed import make
from tests.training.runs import assert_trains_fused, batches, steady
from zoo.deepspeed.ops.adam import FusedAdam
from zoo.errors import CheckpointError, InputError, UnsupportedError

pytestmark = pytest.mark.usefixtures("alone")
SAMPLES = Path(make.__file__).parent
WARMUP = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.1, "warmup_num_steps": 9}}
ADAM = {"train_micro_batch_size_per_gpu": 6, "optimizer": {"type": "Adam"}}


def start(model=None, **keys):
    return deepspeed.initialize(model=model or nn.Linear(2, 2), config=ADAM | {"scheduler": WARMUP} | keys)[0]


def step(engine, count=1):
    for _ in range(count):
        engine.backward(engine(torch.ones(6, 2)).square().sum())
        engine.step()
    return engine


def test_tags_latest_and_client_state(tmp_path, caplog):
    engine = step(start())
    assert engine.load_checkpoint(tmp_path / "nothing") == (None, None)
    assert engine.save_checkpoint(tmp_path, "best", save_latest=False) is True
    assert engine.load_checkpoint(tmp_path) == (None, None) and "Pass a tag: best." in caplog.text
    engine.save_checkpoint(tmp_path, 7, {"epoch": 3})
    step(engine).save_checkpoint(str(tmp_path), save_latest=False)
    assert (tmp_path / "latest").read_text() == "7"
    torch.manual_seed(9)
    assert engine.load_checkpoint(tmp_path) == (str(tmp_path / "7"), {"epoch": 3})
    assert (engine.global_steps, torch.initial_seed()) == (1, 9)
    assert engine.load_checkpoint(tmp_path, "global_step2")[1] == {} and engine.global_steps == 2

    with pytest.raises(InputError, match="cannot be saved"):
        engine.save_checkpoint(tmp_path, "bad", {"args": object()})
    with pytest.raises(InputError, match="Choose another"):
        engine.save_checkpoint(tmp_path, "latest")
    assert (tmp_path / "latest").read_text() == "7"
    for flags in ({}, {"load_module_only": True}):
        with pytest.raises(CheckpointError, match="no checkpoint at"):
            engine.load_checkpoint(tmp_path, "missing", **flags)
    with pytest.raises(UnsupportedError, match="custom_load_fn"):
        engine.load_checkpoint(tmp_path, custom_load_fn=print)
    (tmp_path / "latest").write_text("")
    with pytest.raises(InputError, match="cannot name a checkpoint"):
        engine.load_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", ["Adam", "RMSprop"])
@pytest.mark.parametrize(
    ("flag", "has_state", "has_schedule", "steps"),
    [
        ({"load_optimizer_states": False}, False, True, 3),
        ({"load_lr_scheduler_states": False}, True, False, 3),
        ({"load_module_strict": False}, True, True, 3),
        ({"load_module_only": True}, False, False, 0),
    ],
)
def test_flags(tmp_path, kind, flag, has_state, has_schedule, steps):
    saved, engine = step(start(optimizer={"type": kind}), 3), start(optimizer={"type": kind})
    saved.save_checkpoint(tmp_path, client_state={"epoch": 1})
    assert engine.load_checkpoint(tmp_path, **flag)[1] == {"epoch": 1}
    torch.testing.assert_close(engine.full_state_dict(), saved.full_state_dict(), rtol=0, atol=0)
    expected = saved.optimizer.state_dict()["state"] if has_state else {}
    torch.testing.assert_close(engine.optimizer.state_dict()["state"], expected, rtol=0, atol=0)
    assert (engine.global_steps, engine.lr_scheduler.last_epoch) == (steps, 3 * has_schedule)
    if has_state:  # which brings the rate along
        torch.testing.assert_close(step(engine).full_state_dict(), step(saved).full_state_dict(), rtol=0, atol=0)


def test_what_does_not_fit_changes_nothing(tmp_path):
    (saved := step(start(nn.Linear(2, 2, bias=False)))).save_checkpoint(tmp_path)
    loose, own = {"load_module_strict": False}, nn.Linear(2, 2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := FusedAdam(own.parameters()), 1)
    for engine, flags, words in (
        (start(), {"load_module_only": True}, "only this run has bias"),
        (start(nn.Linear(2, 3)), loose, r"shape \[2, 2\]"),
        (start(nn.Sequential(nn.Linear(2, 2))), loose, "another model's"),
        (start(optimizer={"type": "SGD"}), loose, "load_optimizer_states=False"),
        (deepspeed.initialize(None, own, optimizer, None, None, scheduler, config={})[0], loose, "another scheduler"),
    ):
        before = engine.full_state_dict()
        with pytest.raises(CheckpointError, match=words):
            engine.load_checkpoint(tmp_path, **flags)
        torch.testing.assert_close(engine.full_state_dict(), before, rtol=0, atol=0)
    (engine := start()).load_checkpoint(tmp_path, **loose)
    assert torch.equal(engine.weight, saved.weight)


def resume_by_name(folder, keys):
    def losses(engine):
        return [engine.train_step(batch).loss for batch in batches(2)]

    losses(saved := start(steady(), **keys))
    saved.save_checkpoint(folder)
    (engine := start(steady(), **keys)).load_checkpoint(folder, load_module_strict=False)
    assert losses(engine) == losses(saved) and engine.global_samples == saved.global_samples > 0
    assert_trains_fused(engine)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["disk", "tensor"])
def test_flags_in_other_layouts(ranks, tmp_path, layout):
    on_disk = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}}
    ranks(2).run(resume_by_name, tmp_path / "run", on_disk if layout == "disk" else {"zoo": {"tp_size": 2}})


def like_the_samples():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**make.CONFIG))
    model.transformer.wpe.weight.requires_grad_(False)
    model.register_buffer("scale", torch.zeros(3))
    model.register_buffer("counts", torch.tensor([0, 0]))
    return model


def go_on_from_deepspeed(name):
    model = like_the_samples()
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(None, model, torch.optim.AdamW(model.parameters()), config=config)
    assert engine.load_checkpoint(SAMPLES / name) == (str(SAMPLES / name / "global_step1"), {})
    torch.testing.assert_close(engine.full_state_dict(), load_file(SAMPLES / name / "expected.tensors"), rtol=0, atol=0)
    assert (engine.global_steps, engine.get_lr()) == (1, [0.01])
    torch.manual_seed(0)  # as the samples were made
    first = hf.GPT2LMHeadModel(hf.GPT2Config(**make.CONFIG))
    for parameter in first.parameters():
        parameter.data.normal_(std=0.3)
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[make.SAMPLES[name][1]]
    for key, parameter in first.named_parameters():
        if "wpe" not in key:  # the moments must explain the one step that each weight took
            mean, square = (engine.full_optimizer_state(key, moment) for moment in ("exp_avg", "exp_avg_sq"))
            stepped = parameter.to(dtype).float() * (1 - 1e-4) - 0.1 * mean / ((square * 1e3).sqrt() + 1e-8)
            torch.testing.assert_close(engine.full_parameter(key), stepped, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", make.SAMPLES)
def test_deepspeeds_own_checkpoints(ranks, name):
    ranks(2).run(go_on_from_deepspeed, name)


def test_what_is_refused_of_deepspeeds_checkpoints(tmp_path):
    folder = shutil.copytree(SAMPLES / "zero1-fp32", tmp_path / "run")
    engine, *_ = deepspeed.initialize(model=like_the_samples(), config={"optimizer": {"type": "SGD"}})
    with pytest.raises(UnsupportedError, match="load_optimizer_states=False"):
        engine.load_checkpoint(folder)
    engine.load_checkpoint(folder, load_optimizer_states=False)
    torch.testing.assert_close(engine.full_state_dict(), load_file(folder / "expected.tensors"), rtol=0, atol=0)
    file = folder / "global_step1/mp_rank_00_model_states.pt"
    state = torch.load(file, weights_only=True)
    torch.save(state | {"best": [torch.ones(2)]}, file)
    assert engine.load_checkpoint(folder, load_module_only=True)[1]["best"][0].tolist() == [1, 1]
    torch.save(state | {"where": Path("a")}, file)
    with pytest.raises(UnsupportedError, match=r"'where' holds the pickled object"):
        engine.load_checkpoint(folder, load_optimizer_states=False)


def export(folder, stage):
    model = steady(tie_word_embeddings=True)
    model.model.norm.requires_grad_(False)
    engine = start(model, bf16={"enabled": True}, zero_optimization={"stage": stage})
    engine.backward(engine(**next(batches(1))).loss)
    engine.step()
    expected = {name: value.bfloat16() for name, value in engine.full_state_dict().items()}
    if stage < 3 and dist.get_rank():  # as in DeepSpeed, rank 0 needs no other then
        return
    assert engine.save_16bit_model(folder) is True
    torch.testing.assert_close(torch.load(folder / "pytorch_model.bin"), expected, rtol=0, atol=0)
    engine.save_16bit_model(folder, "trained.bin", exclude_frozen_parameters=True)
    assert expected.keys() - torch.load(folder / "trained.bin").keys() == {"model.norm.weight"}
    with pytest.raises(CheckpointError, match="Could not write"):
        engine.save_16bit_model(folder / "trained.bin")
    engine.save_pretrained(folder / "hf")
    loaded = hf.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=torch.bfloat16)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(dict(loaded.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_exports(ranks, tmp_path, stage):
    ranks(2).run(export, tmp_path, stage)

import errno
import gc
import os
import resource
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import zoo
from tests.marks import slow
from tests.training.runs import LR, assert_same_history, batches, engine_run, lora, plain_run, sgd, share, steady
from tests.training.test_experts import mixtral
from zoo import disk
from zoo.errors import DiskError, UnsupportedError
from zoo.training.checkpoints import checkpointer
from zoo.training.config import DiskSpec
from zoo.training.offload import transfers
from zoo.training.offload.files import WorkFile

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="offload to disk needs Linux")
# With a large eps, Adam does not turn rounding into whole steps, and the size of a gradient matters.
ADAM = {"lr": LR, "eps": 1e-3, "weight_decay": 0.1}
CONFIG = {"optimizer": {"type": "AdamW", "params": ADAM}}
NAME = "model.layers.1.mlp.up_proj.weight"


def start(model, folder, config=None, stage=3, piece=8192, **options):
    """With small pieces, a tiny model's matrices take several."""
    options |= {"offload_params" if stage == 3 else "offload_optimizer": "disk", "zero_stage": stage}
    config = CONFIG | {"aio": {"block_size": min(piece // 2, 1 << 20), "queue_depth": 3}} | (config or {})
    with mock.patch.object(transfers, "PIECE_BYTES", piece):
        return zoo.init_training(model, config, offload_folder=folder, **{"verify": False} | options)


def assert_close(found, expected):
    assert_same_history(found[0], expected[0])
    torch.testing.assert_close(found[1], dict(expected[1]), rtol=0, atol=1e-4)


def adamw(parameters):
    return torch.optim.AdamW(parameters, **ADAM)


def open_files(folder):
    links = (os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(f"{folder}/zoo-")]


@contextmanager
def failing(call, after=0, where=True):
    """The disk fails from the call after `after` on."""
    original, count = getattr(os, call), iter(range(1 << 60))

    def move(*arguments):
        if where and next(count) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(*arguments)

    with mock.patch.object(os, call, move):
        yield


def partly_frozen():
    model = steady("llama-biases-tied")
    model.model.layers[0].mlp.requires_grad_(False)
    return model


def matches_a_plain_process(folder, make_model=partly_frozen, **options):
    data = list(batches(4))
    engine = start(make_model(), folder, **{"gradient_accumulation_steps": 2} | options)
    assert_close(engine_run(engine, data), plain_run(make_model(), data, adamw))
    files, moments = engine.optimizer.state_files, engine.optimizer.state.values()
    assert all(files.holds(master) for master in engine.optimizer.state)
    assert moments and all(files.holds(state["exp_avg_sq"]) for state in moments)


def stages_match(folder):
    for stage in (1, 2, 3):
        matches_a_plain_process(folder, stage=stage, activation_checkpointing=stage == 3)


@pytest.mark.parametrize("size", [slow(1), 2, slow(3)])
def test_each_stage_matches_a_plain_process(ranks, tmp_path, size):
    stages_match(tmp_path) if size == 1 else ranks(size).run(stages_match, tmp_path)
    assert not list(tmp_path.iterdir())


def layouts_match(folder, layouts):
    for variant, layout in layouts:
        matches_a_plain_process(folder, mixtral if variant == "mixtral" else partial(steady, variant), **layout)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_with_the_other_dimensions(ranks, tmp_path, size):
    layouts = [("llama-biases-tied", {name: 2}) for name in ("tp_size", "sp_size", "pp_size")]
    layouts += [("llama-biases-tied", {"pp_size": 2, "stage": 1}), ("mixtral", {"ep_size": 2})]
    ranks(size).run(layouts_match, tmp_path, layouts)


def test_without_direct_io_and_with_large_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "DIRECT", 0)
    monkeypatch.setitem(zoo.training.zero.collectives.PIECE_ELEMENTS, "cpu", 1000)
    matches_a_plain_process(tmp_path, lambda: steady("gpt2"), piece=1 << 16)


@pytest.mark.parametrize(
    ("dtype", "make_model"), [("float16", steady), ("bfloat16", lambda: lora(steady().bfloat16()))]
)
def test_half_types_and_skipped_steps_match_offload_to_memory(tmp_path, dtype, make_model):
    config, data = {"fp16": {"initial_scale_power": 19, "hysteresis": 1}}, list(batches(6))
    engine = start(make_model(), tmp_path, config, dtype=dtype)
    other = zoo.init_training(make_model(), CONFIG | config, dtype=dtype, offload_params="cpu", verify=False)
    found, expected = engine_run(engine, data), engine_run(other, data)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert engine.skipped_steps == other.skipped_steps
    assert 0 < engine.skipped_steps < 6 or dtype == "bfloat16"


def everything_else(folder):
    def use(engine, place):
        data, seen = [share(batch, engine) for batch in batches(3)], {}
        engine.train_step(data[0])
        engine.save_checkpoint(place, asynchronous=True)
        for batch in data[1:]:
            engine.backward(engine(**batch).loss)
            seen["grad"] = engine.full_grad(NAME)
            engine.set_full_grad(NAME, seen["grad"] * 30)
            result = engine.step()
        engine.set_full_parameter(NAME, engine.full_parameter(NAME) / 2)
        engine.set_full_optimizer_state(NAME, "exp_avg", -engine.full_optimizer_state(NAME, "exp_avg"))
        seen |= {"norm": result.grad_norm, "loss": engine.train_step(data[0]).loss, "eval": engine.evaluate(data)}
        seen["tokens"] = engine.generate(data[0]["input_ids"][:1], max_new_tokens=3, do_sample=False)
        engine.save_pretrained(place / "export")
        return seen | AutoModelForCausalLM.from_pretrained(place / "export").state_dict()

    def resume(engine, place):
        engine.load_checkpoint(place)
        return engine_run(engine, batches(2, seed=1))

    engine = start(str(folder / "model"), folder, gradient_accumulation_steps=2)
    other = zoo.init_training(str(folder / "model"), CONFIG, gradient_accumulation_steps=2, verify=False)
    torch.testing.assert_close(use(engine, folder / "a"), use(other, folder / "b"), rtol=1e-4, atol=1e-4)
    engine.load_checkpoint(folder / "b")
    assert all(engine.optimizer.state_files.holds(state["exp_avg"]) for state in engine.optimizer.state.values())
    assert_close(resume(engine, folder / "b"), resume(other, folder / "a"))


@pytest.mark.parametrize("size", [1, slow(2)])
def test_access_evaluation_generation_export_and_checkpoints(ranks, tmp_path, size):
    steady().save_pretrained(tmp_path / "model")
    everything_else(tmp_path) if size == 1 else ranks(size).run(everything_else, tmp_path)


def test_the_norm_reads_the_gradients_only_if_they_may_have_been_edited(tmp_path):
    batch, norms, read = next(batches(1)), [], []

    def edited_step(engine):
        engine.backward(engine(**batch).loss)
        for parameter in engine.module.parameters():
            parameter.grad.to_local().data.mul_(3)
        return engine.step()

    for step in (lambda engine: engine.train_step(batch), edited_step):
        engine = start(steady(), tmp_path)
        with mock.patch.object(os, "preadv", wraps=os.preadv) as reads:
            norms.append(step(engine).grad_norm)
        read.append(sum(len(call.args[1][0]) for call in reads.call_args_list))
    assert norms[1] == pytest.approx(3 * norms[0], rel=1e-5)
    assert read[1] - read[0] >= 4 * sum(parameter.numel() for parameter in engine.module.parameters())


def test_an_update_waits_for_the_checkpoint_that_reads_its_files(tmp_path, monkeypatch):
    engine, data = start(steady(), tmp_path), list(batches(2))
    weights, write_file, may_write = engine.full_state_dict(), checkpointer.write_file, threading.Event()
    monkeypatch.setattr(checkpointer, "write_file", lambda *given: may_write.wait(10) and write_file(*given))
    engine.save_checkpoint(tmp_path / "saved", asynchronous=True)
    engine.backward(engine(**data[0]).loss)
    threading.Timer(0.3, may_write.set).start()
    engine.step()
    assert may_write.is_set()
    engine.load_checkpoint(tmp_path / "saved")  # from before any moments, so those in the files must not count
    torch.testing.assert_close(engine.full_state_dict(), weights, rtol=0, atol=0)
    assert_close(engine_run(engine, data), plain_run(steady(), data, adamw))


def survives_a_failing_disk(folder):
    engine, data = start(steady(), folder), list(batches(3))
    is_mine = engine.dp_rank == engine.dp_size - 1
    history = engine_run(engine, data[:1])[0]
    engine.save_checkpoint(folder / "saved")
    with failing("pwritev", 5, is_mine), pytest.raises(DiskError, match=r"No space left.*offload_folder"):
        engine.train_step(share(data[1], engine))  # gradients are lost, and nothing else
    engine.backward(engine(**share(data[1], engine)).loss)
    with failing("pwritev", 5, is_mine), pytest.raises(DiskError, match="load a checkpoint"):
        engine.step()
    for call in (
        lambda: engine.train_step(data[1]),
        lambda: engine(**data[1]),
        lambda: engine.evaluate(data),
        lambda: engine.generate(data[1]["input_ids"], max_new_tokens=1),
        lambda: engine.save_checkpoint(folder / "saved"),
        lambda: engine.save_pretrained(folder / "export"),
        lambda: engine.full_parameter(NAME),
    ):
        with pytest.raises(DiskError, match="Call load_checkpoint"):
            call()
    engine.load_checkpoint(folder / "saved")
    rest, weights = engine_run(engine, data[1:])
    assert_close((history + rest, weights), plain_run(steady(), data, adamw))


@pytest.mark.parametrize("size", [1, 2])
def test_a_disk_that_fails_in_a_step(ranks, tmp_path, size):
    survives_a_failing_disk(tmp_path) if size == 1 else ranks(size).run(survives_a_failing_disk, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_failed_read_loses_only_that_step(tmp_path):
    engine, data = start(steady(), tmp_path, gradient_accumulation_steps=2), list(batches(2))
    for after in (0, 30, 60, 110, 170):
        with failing("preadv", after), pytest.raises(DiskError, match="Could not read"):
            engine.train_step(data[0])
    assert_close(engine_run(engine, data), plain_run(steady(), data, adamw))


def test_refusals_leave_the_model_and_the_folder_as_they_were(tmp_path):
    model, limits = steady(), resource.getrlimit(resource.RLIMIT_FSIZE)
    (tmp_path / "file").touch()
    with pytest.raises(DiskError, match="Could not write to the offload folder"):
        start(model, tmp_path / "file" / "below")
    with mock.patch("shutil.disk_usage", lambda path: mock.Mock(free=1000)), pytest.raises(DiskError, match="are free"):
        start(model, tmp_path)
    with failing("pwritev", 3), pytest.raises(DiskError, match="No space left"):
        start(model, tmp_path)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
        with pytest.raises(DiskError, match="Could not reserve"):
            start(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for options in ({"optimizer": sgd}, {"config": {"optimizer": {"type": "SGD", "params": {"lr": 1}}}}):
        with pytest.raises(UnsupportedError, match="Adam and AdamW"):
            zoo.init_training(model, offload_optimizer="disk", offload_folder=tmp_path, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    assert_close(plain_run(model, batches(1)), plain_run(steady(), batches(1)))


def test_the_space_comes_back_with_the_engine(tmp_path):
    engine = start(steady(), tmp_path)
    engine_run(engine, batches(1))
    assert open_files(tmp_path)
    del engine
    gc.collect(), gc.collect()
    assert not open_files(tmp_path)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9000), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 3))
def test_transfers_agree_with_the_mapping(tmp_path, counts, blocks, depth):
    with mock.patch.object(transfers, "PIECE_BYTES", 16384):
        mover, file = transfers.Transfers(DiskSpec(None, 4096 * blocks, depth)), WorkFile(tmp_path)
    for count, offset in [(count, file.reserve(4 * count)) for count in counts]:
        pieces, values, view = (
            mover.pieces(file, offset, 4 * count),
            torch.randn(count),
            file.view(offset, count, torch.float32),
        )
        view.copy_(values)
        mover.hint(pieces, 1 << 20)
        mover.store(pieces, values, torch.float32, adds=True)
        mover.load(pieces, found := torch.empty(count), torch.float32)
        mover.settle()
        assert torch.equal(found, 2 * values) and torch.equal(view, found)

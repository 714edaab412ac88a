"""Checkpoints through the engine."""

import pytest
import torch

import zoo
from tests.models import tiny
from tests.training.runs import assert_same_history, batches, engine_run, steady

CONFIG = {
    "train_batch_size": 6,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "eps": 1e-4}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": 8}},
}


def scrambled(model):
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    return model


def with_frozen_embeddings(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


@pytest.mark.parametrize(("saved", "resumed"), [(3, 1), (1, 0), (0, 2)])
def test_saved_on_2_ranks_resumes_on_1_and_on_3_in_another_stage(ranks, tmp_path, saved, resumed):
    data = list(batches(6))

    def first():
        engine = zoo.init_training(with_frozen_embeddings(steady()), CONFIG, zero_stage=saved)
        engine_run(engine, data[:3])
        engine.save_checkpoint(tmp_path, state={"seen": 3}, asynchronous=saved == 3)
        run = engine_run(engine, data[3:])
        engine.wait_for_checkpoint()
        return run

    def second():
        engine = zoo.init_training(with_frozen_embeddings(scrambled(steady())), CONFIG, zero_stage=resumed)
        assert (engine.load_checkpoint(tmp_path), engine.global_step) == ({"seen": 3}, 3)
        return engine_run(engine, data[3:])

    history, weights = ranks(2).run(first)[0]
    for found in (second(), *ranks(3).run(second)):
        assert_same_history(found[0], history)
        torch.testing.assert_close(found[1], weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("stage", [0, 3])
def test_dropout_and_the_loss_scale_go_on_exactly(ranks, tmp_path, stage):
    def train():
        data, config = (
            list(batches(6)),
            CONFIG | {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}},
        )
        options = {"zero_stage": stage, "activation_checkpointing": "full", "keep_checkpoints": 1}
        torch.manual_seed(torch.distributed.get_rank())
        engine = zoo.init_training(tiny("gpt2"), config, **options)
        for batch in data[:3]:
            engine_run(engine, [batch]), engine.save_checkpoint(tmp_path)
        scale, expected = engine.loss_scale, engine_run(engine, data[3:])
        engine = zoo.init_training(scrambled(tiny("gpt2")), config, **options)
        engine.load_checkpoint(tmp_path)
        assert engine.loss_scale == scale > 2**8
        torch.testing.assert_close(engine_run(engine, data[3:]), expected, rtol=0, atol=0)

    ranks(2).run(train)
    assert [path.name for path in tmp_path.iterdir()] == ["global_step3"]


def test_zoos_adamw_and_torchs_share_checkpoints(tmp_path):
    def torchs(parameters):
        return torch.optim.AdamW(parameters, lr=1e-2, weight_decay=0)

    data, engine = list(batches(6)), zoo.init_training(steady(), lr=1e-2)
    history, _ = engine_run(zoo.init_training(steady(), lr=1e-2), data)
    engine_run(engine, data[:2])
    for first, options in ((2, {"optimizer": torchs}), (4, {})):
        engine.save_checkpoint(tmp_path)
        engine = zoo.init_training(steady(), **options)
        engine.load_checkpoint(tmp_path)
        assert_same_history(engine_run(engine, data[first : first + 2])[0], history[first : first + 2])

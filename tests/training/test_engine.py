"""The engine's calls, in one process."""

import copy
import logging
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import zoo
from tests.models import FAMILIES, VOCAB, prompt, tiny
from tests.training.runs import (
    LR,
    assert_same_history,
    assert_same_run,
    assert_trains_fused,
    batches,
    engine_run,
    lora,
    plain_run,
    sgd,
    steady,
)
from zoo.errors import ZooWarning
from zoo.training.batches import split


@pytest.mark.parametrize("family", FAMILIES)
def test_the_defaults_are_adamw_with_clipping(family):
    expected, _ = plain_run(steady(family), batches(4), lambda p: torch.optim.AdamW(p, 5e-5, weight_decay=0))
    assert_same_history(engine_run(zoo.init_training(steady(family)), batches(4))[0], expected)


def test_rows_of_unequal_weight_give_one_step_however_they_are_split():
    ids = prompt(4, 31)
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(torch.arange(31) > torch.tensor([2, 5, 11, 30])[:, None], -100),
    }
    expected = plain_run(steady(), [batch], sgd, clipping=0)
    for options in ({}, {"gradient_accumulation_steps": 4}, {"micro_batch_size": 3}):
        engine = zoo.init_training(steady(), optimizer=sgd, gradient_clipping=0, **options)
        assert_same_run(engine_run(engine, [batch]), expected)
    assert engine.train_step(batch).tokens == 48


@given(rows=st.integers(1, 20), size=st.none() | st.integers(1, 25), count=st.integers(1, 25))
def test_a_split_keeps_every_row_once(rows, size, count):
    batch = {"x": torch.arange(rows), "shared": torch.ones(1, 3), "texts": list(range(rows)), "flag": True}
    parts = split(batch, size, count)
    assert (
        torch.cat([part["x"] for part in parts]).tolist()
        == [n for part in parts for n in part["texts"]]
        == [*range(rows)]
    )
    assert len(parts) == (-(-rows // size) if size else min(rows, count))
    assert all(part["shared"].shape == (1, 3) and part["flag"] is True and len(part["x"]) for part in parts)


def test_backward_and_step_average_the_micro_batches_means():
    data = list(batches(6))
    pairs = list(zip(data[::2], data[1::2], strict=True))
    expected = plain_run(steady(), pairs, sgd, 0.5, lambda model, pair: sum(model(**b).loss for b in pair) / 2)
    engine = zoo.init_training(steady(), optimizer=sgd, gradient_clipping=0.5, gradient_accumulation_steps=2)
    results = []
    for batch in data:
        engine.backward(engine(**batch).loss)
        results.append(engine.step())
    assert results[::2] == [None] * 3 and engine.global_step == 3
    assert_same_run(([(r.loss, r.grad_norm) for r in results[1::2]], engine.full_state_dict()), expected)
    assert_trains_fused(engine)


def regression():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 300), nn.LayerNorm(300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 1))


def points(count):
    generator = torch.Generator().manual_seed(0)
    return [{"x": torch.randn(7, 5, generator=generator)} for _ in range(count)]


def positive_error(model, batch):
    chosen = batch["x"][:, 0] > 0
    errors = (model(batch["x"])[:, 0] - batch["x"].sum(1)).square() * chosen
    return errors.sum() / chosen.sum().clamp(min=1), chosen.sum()


def test_any_module_trains_on_a_loss_with_weights_of_its_own():
    expected = plain_run(regression(), points(4), sgd, loss_fn=lambda *call: positive_error(*call)[0])
    engine = zoo.init_training(regression(), optimizer=sgd, gradient_accumulation_steps=3)
    assert_same_run(engine_run(engine, points(4), positive_error, fused=False), expected)
    assert zoo.report(engine).skipped == {"": "Sequential holds no transformers model"}


def test_no_decay_on_norms_and_biases():
    engine = zoo.init_training(regression(), lr=0.1, weight_decay=0.5, decay_norms_and_biases=False)
    engine.train_step(points(1)[0], lambda model, batch: model(batch["x"]).sum() * 0)
    for found, before in zip(engine.parameters(), regression().parameters(), strict=True):
        torch.testing.assert_close(found, before * (0.95 if before.ndim == 2 else 1))


def test_a_deepspeed_config_drives_the_run(capsys):
    config = {
        "train_batch_size": 6,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.3,
        "steps_per_print": 3,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.1}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 4, "warmup_type": "linear"},
        },
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 2e8, "overlap_comm": True},
    }
    with pytest.warns(UserWarning, match="reduce_bucket_size") as caught:
        engine = zoo.init_training(steady(), config)
    assert len(caught) == 1 and "overlap_comm" in str(caught[0].message)
    rates = iter([0, 0.0025, 0.005, 0.0075, 0.01, 0.01])

    def scheduled(parameters):
        optimizer = torch.optim.AdamW(parameters, 0, (0.8, 0.9), 1e-4, 0.1)
        optimizer.register_step_post_hook(lambda *call: optimizer.param_groups[0].update(lr=next(rates)))
        return optimizer

    assert_same_run(engine_run(engine, batches(6)), plain_run(steady(), batches(6), scheduled, 0.3))
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["3", "6"]


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "configs").glob("*.json")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore:These config keys")
def test_the_sample_configs_train(path, ranks):
    def train():
        engine = zoo.init_training(steady(), path, total_steps=10)
        return engine_run(engine, batches(2, rows=8))[0]

    assert ranks(2).run(train)[0][0][0] == pytest.approx(steady()(**next(batches(1, rows=8))).loss.item(), rel=0.01)


def test_float16_backs_off_from_an_overflow_and_then_trains(caplog):
    config = {"fp16": {"enabled": True, "initial_scale_power": 24, "hysteresis": 1, "loss_scale_window": 100}}
    engine, batch = zoo.init_training(steady(), config, optimizer=sgd), next(batches(1))
    with caplog.at_level(logging.WARNING, "zoo"):
        while (result := engine.train_step(batch)).skipped:
            assert not engine.optimizer.state
    assert engine.loss_scale == 2 ** (24 - engine.skipped_steps) < 2**24
    assert len(caplog.records) == engine.skipped_steps == engine.global_step - 1
    assert (result.loss, result.grad_norm) == pytest.approx(plain_run(steady(), [batch])[0][0], rel=5e-3)
    assert_trains_fused(engine)


def test_a_frozen_bfloat16_base_stays_small_under_lora():
    engine = zoo.init_training(lora(steady().bfloat16()), lr=LR)
    kinds = {(p.requires_grad, p.dtype) for p in engine.parameters() if p.ndim > 1}
    assert engine.dtype == torch.bfloat16 and kinds == {(True, torch.float32), (False, torch.bfloat16)}
    history, _ = engine_run(engine, [next(batches(1))] * 5)
    assert history[-1][0] < history[0][0] - 0.5


def test_evaluate_weighs_by_tokens_and_restores_the_mode():
    engine, data = zoo.init_training(tiny("gpt2"), micro_batch_size=4), list(batches(3))
    whole = {name: torch.cat([batch[name] for batch in data]) for name in data[0]}
    assert engine.evaluate(iter(data)) == pytest.approx(tiny("gpt2")(**whole).loss.item(), rel=1e-5)
    assert all(module.training for module in engine.modules())


def test_gpt2_exports_equal_and_tied_in_its_own_dtype(tmp_path):
    engine = zoo.init_training(steady("gpt2").half(), dtype="float32", lr=LR)
    _, weights = engine_run(engine, batches(1))
    for dtype, stored in ((None, torch.float16), ("float32", torch.float32)):
        engine.save_pretrained(tmp_path, dtype=dtype)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        torch.testing.assert_close(
            dict(loaded.state_dict()), {k: v.to(stored) for k, v in weights.items()}, rtol=0, atol=0
        )
        assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_a_bad_batch_is_named_and_leaves_no_trace():
    engine = zoo.init_training(steady(), optimizer=sgd, gradient_accumulation_steps=2)
    batch = next(batches(1))
    late = batch["input_ids"].index_fill(0, torch.tensor([5]), VOCAB)  # in the second micro-batch
    for message, bad in {
        "dict of tensors": list(batch.values()),
        "no rows": {name: value[:0] for name, value in batch.items()},
        "same number of rows": batch | {"labels": batch["labels"][:5]},
        "input_ids holds the token id 101": batch | {"input_ids": late},
        "labels holds 101": batch | {"labels": late},
        "shaped like input_ids": batch | {"labels": batch["labels"][:, 1:]},
        "returned no loss": {"input_ids": batch["input_ids"]},
        "Did you mean 'attention_mask'": batch | {"attention_masks": late},
        "labelled token": batch | {"labels": torch.full_like(late, -100)},
    }.items():
        with pytest.raises(zoo.ZooError, match=message):
            engine.train_step(bad)
    assert_same_run(engine_run(engine, [batch]), plain_run(steady(), [batch], sgd))


def test_a_step_behind_the_engines_back_warns_until_the_model_is_reverted():
    engine, batch = zoo.init_training(steady(), optimizer=sgd, verify=False), next(batches(1))
    engine.train_step(batch)
    engine(**batch).loss.backward()
    with pytest.warns(ZooWarning, match=r"engine\.step"):
        engine.optimizer.step()
    zoo.revert(engine.module)
    engine.optimizer.step()


def test_calls_out_of_order_are_refused(tmp_path):
    model = steady()
    model.model.norm.requires_grad_(False)
    engine, batch = zoo.init_training(model, gradient_accumulation_steps=2), next(batches(1))
    with pytest.raises(zoo.ZooError, match=r"engine\.backward"):
        engine.step()
    with pytest.raises(zoo.ZooError, match="Did the batch have labels"):
        engine.backward(engine(batch["input_ids"]).loss)
    engine.backward(engine(**batch).loss), engine.step()
    with pytest.raises(zoo.ZooError, match="Finish that step"):
        engine.train_step(batch)
    with pytest.warns(ZooWarning, match="unfinished step"):
        engine.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    model.model.norm.requires_grad_(True)
    with pytest.raises(zoo.ZooError, match=r"model\.norm\.weight was added or unfrozen"):
        engine.train_step(batch)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("Did you mean 'zero_stage'", {"zero_stages": 2}),
        ("tp_size=2 needs 2 ranks", {"tp_size": 2}),
        ("would overrule", {"optimizer": sgd, "lr": 0.1}),
        ("not the model's", {"optimizer": sgd(nn.Linear(1, 1).parameters())}),
        ("not a torch optimizer", {"optimizer": list}),
        ("drives another optimizer", {"lr_scheduler": torch.optim.lr_scheduler.StepLR(sgd([torch.ones(1)]), 1)}),
        ("no torch scheduler", {"lr_scheduler": str}),
        ("revision applies", {"revision": "main"}),
    ],
)
def test_bad_options_leave_the_model_as_it_was(message, options):
    model = steady().bfloat16()
    before = copy.deepcopy(model)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.init_training(model, **options)
    assert [type(module) for module in model.modules()] == [type(module) for module in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("message", "model"),
    [
        ("not a list", []),
        ("no trainable parameter", nn.Linear(2, 2).requires_grad_(False)),
        ("holds no values", nn.Linear(2, 2, device="meta")),
        ("float64", nn.Linear(2, 2).double()),
        ("sparse", nn.Embedding(2, 2, sparse=True)),
    ],
)
def test_models_that_cannot_train(message, model):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.init_training(model)

"""Each ZeRO stage on several ranks, against one plain process."""

import copy
import os
import time
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import zoo
from tests.marks import slow, some_slow
from tests.models import FAMILIES, VOCAB, prompt, tiny, widen
from tests.training.runs import (
    LR,
    assert_same_history,
    assert_same_run,
    batches,
    engine_run,
    lora,
    plain_run,
    sgd,
    share,
    steady,
)
from zoo.parallel import shared_memory
from zoo.training.zero import collectives

STAGES = [0, 1, 2, 3]


def check_parity(ranks, family, **options):
    def train():
        options.update(gradient_accumulation_steps=2, strict=True)
        by_adam = engine_run(zoo.init_training(steady(family), lr=LR, **options), batches(10))[0]
        return by_adam, engine_run(
            zoo.init_training(steady(family), optimizer=sgd, gradient_clipping=0, **options), batches(10)
        )

    by_adam, by_sgd = plain_run(steady(family), batches(10))[0], plain_run(steady(family), batches(10), sgd, 0)
    for found in ranks.run(train):
        assert_same_history(found[0], by_adam)
        assert_same_run(found[1], by_sgd)


@pytest.mark.parametrize("size", [slow(2), 3])
@pytest.mark.parametrize("stage", STAGES)
def test_ten_steps_match_one_process(ranks, stage, size):
    check_parity(ranks(size), FAMILIES[(stage + size) % 4], zero_stage=stage)


@pytest.mark.parametrize(
    "options",
    [
        {"zero_stage": 2, "offload_optimizer": "cpu"},
        {"zero_stage": 3, "offload_params": "cpu", "offload_optimizer": "cpu", "activation_checkpointing": "full"},
        {"zero_stage": 3, "shard_size": 1, "activation_checkpointing": "selective"},
    ],
    ids=str,
)
def test_offload_replication_and_recomputation(ranks, options):
    check_parity(ranks(2), "llama", **options)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_hybrid_sharding(ranks, stage):
    check_parity(ranks(4), "gpt2", zero_stage=stage, shard_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("recomputation", ["none", "full"])
def test_every_family_in_every_stage(ranks, family, stage, recomputation):
    check_parity(ranks(3), family, zero_stage=stage, activation_checkpointing=recomputation)


@pytest.mark.parametrize("stage", some_slow(STAGES, quick=[0, 3]))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_float32(ranks, stage, dtype):
    def train():
        config = {"fp16": {"enabled": True, "loss_scale": 128}} if dtype == "float16" else {"bf16": {"enabled": True}}
        engine = zoo.init_training(
            steady("gpt2"), config, zero_stage=stage, optimizer=sgd, gradient_accumulation_steps=2
        )
        return engine_run(engine, batches(3))

    (history, weights), expected = ranks(2).run(train)[0], plain_run(steady("gpt2"), batches(3), sgd)[0]
    torch.testing.assert_close(
        torch.tensor(history), torch.tensor(expected), atol=0, rtol=4 * torch.finfo(getattr(torch, dtype)).eps
    )
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


@pytest.mark.parametrize(
    "options", [{"zero_stage": 1}, slow({"zero_stage": 2, "shard_size": 1}), slow({"zero_stage": 3})], ids=str
)
@pytest.mark.parametrize("shares_memory", [True, False])
def test_tables_that_are_reduced_in_pieces(ranks, tmp_path, options, shares_memory):
    def train():
        with (
            mock.patch.dict(collectives.PIECE_ELEMENTS, cpu=1000),
            mock.patch.multiple(
                shared_memory, SLOT_BYTES=1024, FOLDER=tmp_path if shares_memory else tmp_path / "none"
            ),
        ):
            engine = zoo.init_training(
                steady("gpt2", n_positions=32), optimizer=sgd, gradient_accumulation_steps=2, **options
            )
            assert engine._zero._tables
            assert bool(engine._zero._collectives._memory) == (shares_memory and "shard_size" not in options)
            return engine_run(engine, batches(2))

    assert_same_run(ranks(3).run(train)[2], plain_run(steady("gpt2", n_positions=32), batches(2), sgd))
    assert not list(tmp_path.iterdir())


def data2vec():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return widen(hf.Data2VecTextForMaskedLM(hf.Data2VecTextConfig(vocab_size=VOCAB, **sizes, **rates))).train()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_with_no_policy_and_ranks_with_unequal_shares(ranks, stage):
    def train():
        engine = zoo.init_training(
            data2vec(), zero_stage=stage, optimizer=sgd, micro_batch_size=2, activation_checkpointing=True
        )
        return engine_run(engine, batches(3, rows=5), fused=False), zoo.report(engine).fallbacks

    found, fallbacks = ranks(2).run(train)[1]
    assert_same_run(found, plain_run(data2vec(), batches(3, rows=5), sgd))
    assert not fallbacks


class Heads(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(2)
        self.trunk, self.temperature = nn.Linear(5, width), nn.Parameter(torch.tensor(0.5))
        self.heads = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x, head):
        return (self.heads[head](self.trunk(x).tanh()) * (self.temperature if head else 1) - 1).square().mean()


@pytest.mark.parametrize("width", [4, 256], ids=["in one unit", "a unit each"])
@pytest.mark.parametrize("stage", some_slow(STAGES, quick=[0, 3]))
def test_each_rank_uses_another_head_and_none_the_third(ranks, stage, width):
    def decaying(parameters):
        return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1)

    choices = [[(0, 1), (0, 1)], [(0, 0), (0, 0)], [(1, 1), (0, 1)], [(1, 0), (1, 1)]]  # by step, micro-batch and rank
    data = [[[(torch.randn(3, 5), head) for head in heads] for heads in step] for step in choices]

    def train():
        options = {"optimizer": decaying, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
        engine, results = zoo.init_training(Heads(width), zero_stage=stage, **options), []
        for by_rank in (part for step in data for part in step):
            engine.backward(engine(*by_rank[engine.dp_rank]))
            results.append(engine.step())
        return [(result.loss, result.grad_norm) for result in results[1::2]], engine.full_state_dict()

    expected = plain_run(
        Heads(width), data, decaying, 0, lambda model, step: sum(model(*x) for p in step for x in p) / 4
    )
    for found in ranks(2).run(train):
        assert_same_run(found, expected)
        assert torch.equal(found[1]["heads.2.weight"], Heads(width).heads[2].weight)


@pytest.mark.parametrize("stage", some_slow(STAGES, quick=[0, 2]))
def test_an_infinite_gradient_on_one_rank_makes_all_skip(ranks, stage):
    def train():
        engine, (first, second) = zoo.init_training(steady(), zero_stage=stage), batches(2)
        engine.train_step(share(first, engine))
        weights, state = engine.full_state_dict(), copy.deepcopy(engine.optimizer.state_dict()["state"])
        factor = torch.inf if engine.dp_rank == 1 else 1
        result = engine.train_step(share(second, engine), lambda model, batch: model(**batch).loss * factor)
        torch.testing.assert_close(engine.full_state_dict(), weights, rtol=0, atol=0)
        after = engine.optimizer.state_dict()["state"]
        assert state and all(
            torch.equal(value, after[key][name]) for key in state for name, value in state[key].items()
        )
        return result.skipped, engine.train_step(share(second, engine)).skipped, engine.skipped_steps

    assert ranks(2).run(train) == [(True, False, 1)] * 2


@pytest.mark.parametrize("stage", [0, 3])
def test_an_optimizer_and_scheduler_built_beforehand_and_ranks_that_start_apart(ranks, stage):
    def setup(model):
        first, *others = model.parameters()
        groups = [{"params": [first], "lr": 0.1}, {"params": others}]
        optimizer = torch.optim.Adagrad(groups, lr=LR, initial_accumulator_value=0.1)  # it has state from the start
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train():
        model = steady()
        model.lm_head.weight.data += torch.distributed.get_rank()
        optimizer, scheduler = setup(model)
        return engine_run(
            zoo.init_training(model, zero_stage=stage, optimizer=optimizer, lr_scheduler=scheduler), batches(3)
        )

    optimizer, scheduler = setup(model := steady())
    optimizer.register_step_post_hook(lambda *call: scheduler.step())
    assert_same_run(ranks(2).run(train)[1], plain_run(model, batches(3), lambda _: optimizer))


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_may_evaluate_and_generate_for_different_lengths(ranks, stage):
    ids, data = prompt(1, 4), list(batches(3, seed=7))

    def train():
        engine = zoo.init_training(steady(), zero_stage=stage, optimizer=sgd)
        tokens = engine.generate(ids, max_new_tokens=(2, 5)[engine.dp_rank], do_sample=False)
        losses = [engine.evaluate(parts[engine.dp_rank]) for parts in ((data[:1], data[1:]), ([], data))]
        if engine.dp_rank == 0:  # and one rank runs the model alone
            engine.module.state_dict()
            with torch.no_grad():
                losses.append(engine(**data[0]).loss.item())
        return tokens, losses, engine_run(engine, batches(2), fused=False)

    whole = {name: torch.cat([batch[name] for batch in data]) for name in data[0]}
    expected = [steady()(**batch).loss.item() for batch in (whole, whole, data[0])]
    for (tokens, losses, run), new in zip(ranks(2).run(train), (2, 5), strict=True):
        assert tokens.tolist() == steady().generate(ids, max_new_tokens=new, do_sample=False).tolist()
        assert losses == pytest.approx(expected[: len(losses)], rel=1e-5)
        assert_same_run(run, plain_run(steady(), batches(2), sgd))


@pytest.mark.parametrize("stage", some_slow(STAGES, quick=[1, 3]))
def test_logits_outlive_the_step_and_a_failed_step_leaves_no_trace(ranks, stage):
    def train():
        engine = zoo.init_training(steady(), zero_stage=stage, optimizer=sgd, micro_batch_size=2)
        batch = share(next(batches(1)), engine)
        with pytest.raises(zoo.ZooError, match="outside this model's vocabulary"):
            engine.train_step(batch | {"labels": batch["labels"].index_fill(0, torch.tensor([2]), VOCAB)})
        output = engine(**batch)
        run = engine_run(engine, batches(2))
        torch.testing.assert_close(output.logits + 0, steady()(**batch).logits, atol=1e-4, rtol=0)
        return run

    assert_same_run(ranks(2).run(train)[0], plain_run(steady(), batches(2), sgd))


def test_lora_under_stage_3_exports_an_adapter_for_plain_peft(ranks, tmp_path):
    import peft

    def train():
        engine = zoo.init_training(lora(steady()), zero_stage=3, optimizer=sgd)
        run = engine_run(engine, batches(3))
        engine.save_pretrained(tmp_path)
        return run

    expected, ids = lora(steady()), prompt(2, 6)
    assert_same_run(ranks(2).run(train)[0], plain_run(expected, batches(3), sgd))
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(steady(), tmp_path)(ids).logits, expected(ids).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_given_by_name(ranks, tmp_path, family, stage):
    steady(family).save_pretrained(tmp_path, max_shard_size="50KB")
    found = ranks(3).run(lambda: engine_run(zoo.init_training(tmp_path, zero_stage=stage, optimizer=sgd), batches(2)))
    assert_same_run(found[2], plain_run(steady(family), batches(2), sgd))


def test_a_failure_after_sharding_gives_the_plain_model_back(ranks):
    def attempt():
        model, rank = steady().bfloat16(), torch.distributed.get_rank()
        with pytest.raises(zoo.ZooError, match="not a torch optimizer"):
            zoo.init_training(model, zero_stage=3, optimizer=list if rank else sgd)
        torch.testing.assert_close(model.state_dict(), steady().bfloat16().state_dict(), rtol=0, atol=0)
        with pytest.raises(zoo.ZooError, match="Ranks 0 and 1 differ in stage"):
            zoo.init_training(model, zero_stage=rank)
        engine = zoo.init_training(model, zero_stage=3)
        for call in (zoo.revert, zoo.init_inference, zoo.init_training):
            with pytest.raises(zoo.ZooError, match="sharded"):
                call(model)
        return engine_run(engine, batches(1))[0][0][0]

    assert ranks(2).run(attempt) == pytest.approx([steady()(**next(batches(1))).loss.item()] * 2, rel=0.01)


@pytest.mark.slow
def test_one_rank_offloads():
    assert_same_run(
        zoo.launch(
            lambda: engine_run(zoo.init_training(steady(), offload_optimizer="cpu", optimizer=sgd), batches(2)), 1
        )[0],
        plain_run(steady(), batches(2), sgd),
    )


@pytest.mark.parametrize("stage", [slow(0), 3])
def test_a_rank_that_stops_answering_fails_the_others_within_the_time_out(ranks, stage):
    def train():
        os.environ["ZOO_TIMEOUT"] = "8"
        engine = zoo.init_training(tiny(), zero_stage=stage)
        loss = engine(**next(batches(1))).loss
        if engine.dp_rank == 1:
            time.sleep(100)
        engine.backward(loss)

    with pytest.raises(zoo.ZooError, match=r"Rank 0 lost contact.*within 8 s"):
        ranks(2).run(train, timeout=60)


@pytest.mark.parametrize("stage", [slow(2), 3])
def test_passes_without_gradients_before_and_within_a_step(ranks, stage):
    def loss_fn(model, batch):
        loss = model.lm_head(model(**batch, output_hidden_states=True).hidden_states[-2]).square().mean()
        with torch.no_grad():
            model(**batch)
        return loss

    def train():
        engine = zoo.init_training(steady(), zero_stage=stage, optimizer=sgd)
        with torch.inference_mode():
            engine.evaluate(batches(1))
        return engine_run(engine, batches(2), lambda model, batch: (loss_fn(model, batch), 1))

    assert_same_run(ranks(2).run(train)[0], plain_run(steady(), batches(2), sgd, loss_fn=loss_fn))


class Chain(nn.Module):
    def __init__(self, scaled):
        super().__init__()
        torch.manual_seed(2)
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))
        self.scale = nn.Parameter(torch.rand(256)) if scaled else 1

    def forward(self, x, depth=3):
        for layer in self.layers[:depth]:
            x = layer(x)
        return {"loss": (x * self.scale).square().mean()}


def test_one_ranks_bad_evaluation_data_raises_on_all(ranks):
    batch = {"x": torch.ones(2, 256)}

    def train():
        engine = zoo.init_training(Chain(True), zero_stage=3)
        with pytest.raises(zoo.ZooError, match="holds no rows"):
            engine.evaluate([batch, {} if engine.dp_rank else batch])
        return engine.evaluate([batch])

    assert ranks(2).run(train, timeout=60) == pytest.approx([Chain(True)(**batch)["loss"].item()] * 2)


@pytest.mark.parametrize("scaled", [True, False], ids=["a weight outside the blocks", "none"])
def test_a_rank_that_left_an_evaluation_early_keeps_in_step(ranks, scaled):
    batch = {"x": torch.ones(2, 256)}

    def train():
        engine = zoo.init_training(Chain(scaled), zero_stage=3, optimizer=sgd)
        with torch.no_grad():
            loss = engine(**batch, depth=2 + engine.dp_rank)["loss"]
        engine.evaluate([batch] * engine.dp_rank)
        return loss, engine_run(engine, [batch] * 2, fused=False)

    expected = plain_run(Chain(scaled), [batch] * 2, sgd, loss_fn=lambda model, batch: model(**batch)["loss"])
    for depth, (loss, run) in enumerate(ranks(2).run(train, timeout=60), 2):
        torch.testing.assert_close(loss, Chain(scaled)(**batch, depth=depth)["loss"])
        assert_same_run(run, expected)


def test_a_block_fetched_for_a_failed_backward_pass_does_not_outlive_a_resume(ranks, tmp_path):
    batch = {"x": torch.ones(2, 256)}

    def fail_in_backward(layer, args, output):
        output.register_hook(lambda grad: 1 / 0)

    def train():
        engine = zoo.init_training(Chain(True), zero_stage=3, optimizer=sgd)
        engine.save_checkpoint(tmp_path)
        first = engine.train_step(batch)
        with engine.layers[2].register_forward_hook(fail_in_backward), pytest.raises(ZeroDivisionError):
            engine.train_step(batch)
        engine.load_checkpoint(tmp_path)
        assert engine.train_step(batch) == first

    ranks(2).run(train)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_later_freezing_holds_and_unfreezing_is_refused(ranks, stage):
    def train():
        model = steady()
        model.model.norm.requires_grad_(False)
        engine = zoo.init_training(model, zero_stage=stage, optimizer=sgd)
        model.lm_head.requires_grad_(False)
        assert torch.equal(engine_run(engine, batches(2))[1]["lm_head.weight"], steady().lm_head.weight)
        model.model.norm.requires_grad_(True)
        with pytest.raises(zoo.ZooError, match=r"model\.norm\.weight was added or unfrozen"):
            engine_run(engine, batches(1))

    ranks(2).run(train)


def test_cudnn_does_not_move_an_rnns_weights_away_from_the_gathers(ranks):
    def rnn():
        torch.manual_seed(2)
        return nn.LSTM(4, 4, batch_first=True)

    def flatten_as_on_a_gpu(module):
        for weight in module._flat_weights:
            weight.data = weight.data.clone()

    def loss_fn(model, batch):
        return model(batch["x"])[0].square().mean()

    def train():
        engine = zoo.init_training(rnn(), zero_stage=2, optimizer=sgd)
        with mock.patch.object(nn.RNNBase, "flatten_parameters", flatten_as_on_a_gpu):
            return engine_run(engine, data, loss_fn, fused=False)

    data = [{"x": torch.ones(2, 3, 4)}] * 3
    assert_same_run(ranks(2).run(train)[0], plain_run(rnn(), data, sgd, loss_fn=loss_fn))


def test_reentrant_checkpointing_in_stage_0_is_named(ranks):
    def train():
        model = data2vec()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        with pytest.raises(zoo.ZooError, match="use_reentrant=False"):
            engine_run(zoo.init_training(model, zero_stage=0), batches(1))

    ranks(2).run(train)

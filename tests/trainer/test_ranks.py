"""zoo.Trainer against transformers.Trainer, on several ranks."""

import warnings

import pytest
import torch
import transformers

import zoo
from tests.models import VOCAB, widen
from tests.trainer.runs import EVALUATED, arguments, assert_same, fused, plain, rows, run, stage
from tests.training.runs import lora, steady
from zoo.errors import InputError, UnsupportedError

SAVED = EVALUATED | {"save_strategy": "steps", "save_steps": 1, "include_num_input_tokens_seen": "all"}
MORE_LAYOUTS = [("tp_size", 2), ("sp_size", 2), ("tp_size", 4), ("pp_size", 4)]
# What transformers' guide to DeepSpeed has users write.
AUTO = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto") | {
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"},
}


def mixture():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=VOCAB, num_hidden_layers=2, num_local_experts=4, **sizes)
    return widen(transformers.MixtralForCausalLM(config))


def test_each_stage_matches_across_a_resume(ranks, tmp_path):
    def work():
        expected = run(plain(tmp_path / "plain", **SAVED))
        for number in (1, 2, 3):
            folder = tmp_path / f"stage{number}"
            assert_same(run(fused(folder, stage(number), **SAVED | {"save_steps": 3})), expected)
            assert_same(
                run(fused(folder, stage(number), **SAVED | {"save_steps": 9}), folder / "checkpoint-3"), expected
            )
        with (
            pytest.warns(UserWarning, match="hints") if torch.distributed.get_rank() == 0 else warnings.catch_warnings()
        ):
            assert_same(run(fused(tmp_path, AUTO, **SAVED), tmp_path / "plain/checkpoint-1"), expected)

    ranks(2).run(work)
    found, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name / "checkpoint-4").state_dict()
        for name in ("stage3", "plain")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_it_resumes_on_another_number_of_ranks(ranks, tmp_path):
    options = {"given": {"train_dataset": rows(24)}, "save_strategy": "steps", "save_steps": 2}
    expected = run(fused(tmp_path / "one", **options))
    options["gradient_accumulation_steps"] = 2
    for found in ranks(2).run(lambda: run(fused(tmp_path / "two", **options), tmp_path / "one/checkpoint-2")):
        assert_same(found, expected)
    resume = tmp_path / "two/checkpoint-4"
    assert_same(run(fused(tmp_path, **options | {"gradient_accumulation_steps": 4}), resume), expected)
    with pytest.warns(UserWarning, match="8 rows a step, and this run takes 4"):
        run(fused(tmp_path, max_steps=5, **options), resume)


@pytest.mark.parametrize(
    "name, world",
    [("pp_size", 2), *(pytest.param(*case, marks=pytest.mark.slow) for case in MORE_LAYOUTS)],
)
def test_ranks_that_share_a_batch_count_as_one(name, world, ranks, tmp_path):
    options = SAVED | {"save_steps": (middle := 2 if world == 2 else 3), "max_steps": 4}

    def work(make, *config, resume=None):
        trainer = make(tmp_path / make.__name__, *config, **options)
        return [run(trainer, resume), trainer.state.total_flos]

    expected = work(plain) if world == 2 else ranks(2).run(work, plain)[0]
    config, resume = stage(1, zoo={name: 2}), tmp_path / f"fused/checkpoint-{middle}"
    for whole, resumed in ranks(world).run(lambda: (work(fused, config), work(fused, config, resume=resume))):
        assert_same(whole, expected)
        assert_same(resumed, expected)


@pytest.mark.slow
def test_more_uses_on_ranks(ranks, tmp_path):
    best = SAVED | {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 1}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    cases = [
        (stage(0), steady, {"average_tokens_across_devices": False, "optim": "adafactor"}),
        (stage(2), steady, best),
        (stage(3), lambda: lora(steady()), best | {"gradient_checkpointing": True}),
        (
            stage(3),
            steady,
            {"label_smoothing_factor": 0.1, "optim": "sgd", "train_sampling_strategy": "group_by_length"},
        ),
        (stage(2, zoo={"ep_size": 2}), mixture, EVALUATED),
    ]

    def work():
        for number, (config, make, options) in enumerate(cases):
            # transformers' Trainer does not wrap a model in DDP once it has evaluated it.
            before = plain(tmp_path, make(), **options).evaluate()
            theirs = plain(tmp_path / f"plain{number}", make(), **options)
            expected = [before["eval_loss"], run(theirs), theirs.evaluate()["eval_loss"]]
            ours = fused(tmp_path / f"zoo{number}", config, make(), **options)
            with torch.random.fork_rng():  # an evaluation draws a number, and group_by_length would then differ
                first = ours.evaluate()["eval_loss"]
            assert_same([first, run(ours), ours.evaluate()["eval_loss"]], expected)

    ranks(2).run(work)


def test_refusals_on_ranks(ranks, tmp_path):
    shared = {"zoo": {"tp_size": 2}}
    cases = [
        (None, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (None, {"enable_jit_checkpoint": True}, "enable_jit_checkpoint"),
        (None, {"optim": "adafactor"}, "whole weights"),
        (None, {"save_only_model": True, "load_best_model_at_end": True}, "save_only_model"),
        (shared, {"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance"),
        (shared, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        (shared, {"eval_use_gather_object": True}, "eval_use_gather_object"),
    ]

    def work():
        model = steady()
        for config, options, words in cases:
            with pytest.raises(UnsupportedError, match=words):
                fused(tmp_path, config, model, **options)
        with pytest.raises(InputError, match="use_cpu=True"):
            zoo.Trainer(model, arguments(tmp_path, use_cpu=False))
        with pytest.raises(InputError, match="gradient_clipping"):  # on one rank alone
            fused(tmp_path, {"gradient_clipping": 1 + torch.distributed.get_rank()}, model)

    ranks(2).run(work)

"""zoo.Trainer against transformers.Trainer, on one rank."""

import copy
import math
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import zoo
from tests.models import VOCAB, tiny
from tests.trainer.runs import EVALUATED, assert_same, build, collate, fused, history, plain, rows, run, score, stage
from tests.training.runs import assert_trains_fused, lora, steady
from zoo.errors import InputError, ZooWarning
from zoo.ops.training import LazyLogits
from zoo.training.adamw import FusedAdamW

slow = pytest.mark.slow


def shifted_sum(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / num_items_in_batch


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows())


def test_it_matches_across_a_resume_in_the_middle_of_an_epoch(tmp_path):
    options = EVALUATED | {"save_strategy": "steps", "save_steps": 2, "include_num_input_tokens_seen": "all"}
    expected = run(theirs := plain(tmp_path / "plain", **options))
    assert_same(run(ours := fused(tmp_path / "zoo", **options)), expected)
    assert isinstance(ours.engine.optimizer, FusedAdamW) and ours.state.total_flos == theirs.state.total_flos
    for folder in ("zoo/checkpoint-4", "plain/checkpoint-2"):
        assert_same(run(fused(tmp_path / "resumed", **options), tmp_path / folder), expected)
    ours.save_model(tmp_path / "saved")
    for folder in ("saved", "zoo/checkpoint-6"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(loaded.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing_factor": 0.2, "max_grad_norm": 0, "lr_scheduler_type": "polynomial"},
        {"given": {"compute_loss_func": shifted_sum}, "optim": "sgd", "optim_args": "momentum=0.5"},
        {"given": {"train_dataset": Stream()}, "max_steps": 5, "optim": "adafactor"},
        pytest.param({"train_sampling_strategy": "group_by_length"}, marks=slow),
        pytest.param({"neftune_noise_alpha": 5.0, "use_cache": True, "auto_find_batch_size": True}, marks=slow),
        pytest.param({"given": {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {"eps": 1e-2})}}, marks=slow),
        pytest.param(
            {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, "eval_on_start": True}
            | {"eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.05},
            marks=slow,
        ),
    ],
    ids=lambda options: "-".join(options),
)
def test_arguments_act_as_in_transformers(options, tmp_path):
    expected = run(plain(tmp_path, **options))
    assert_same(run(fused(tmp_path, **options)), expected)


def test_a_subclass_keeps_its_loss_step_and_optimizer(tmp_path):
    class Own:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert model.config.vocab_size == VOCAB and self.accelerator.unwrap_model(model) is self.model
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := self.compute_loss(model.train(), inputs) / 3)
            return loss.detach()

        def create_optimizer(self):
            first, *rest = self.model.parameters()
            self.optimizer = torch.optim.AdamW([{"params": rest}, {"params": [first], "lr": 0.05}], 1e-3, eps=1e-4)

    theirs, ours = (build(type("T", (Own, base), {}), tmp_path) for base in (transformers.Trainer, zoo.Trainer))
    assert_same(run(ours), run(theirs))
    assert isinstance(ours.engine.optimizer, FusedAdamW)


def with_own_optimizers(make, folder, **options):
    optimizer = torch.optim.SGD((model := steady()).parameters(), lr=0.1, momentum=0.9)
    given = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))}
    return make(folder, model=model, given=given, **options)


@slow
def test_own_optimizers_train_and_resume(tmp_path):
    expected = run(with_own_optimizers(plain, tmp_path))
    assert_same(run(with_own_optimizers(fused, tmp_path, save_strategy="steps", save_steps=5)), expected)
    assert_same(run(with_own_optimizers(fused, tmp_path), tmp_path / "checkpoint-5"), expected)


@pytest.mark.parametrize("given", [{}, pytest.param({"model_init": lambda: steady()}, marks=slow)])
def test_evaluating_first_and_training_twice(given, tmp_path):
    results = []
    for make in (plain, fused):
        trainer = make(tmp_path, given=given | {"compute_metrics": score}, num_train_epochs=1)
        before, runs = trainer.evaluate(), [run(trainer), run(trainer)]
        predicted = trainer.predict(rows(3, 2))
        results.append([before["eval_loss"], before["eval_score"], runs, predicted.metrics["test_score"]])
    assert_same(*results[::-1])
    assert (results[1][2][0] == results[1][2][1]) == bool(given)
    trainer.args.max_grad_norm = 0.5
    if not given:
        with pytest.raises(InputError, match="max_grad_norm"):
            trainer.train()


@pytest.mark.parametrize("only_model", [False, pytest.param(True, marks=slow)])
def test_early_stopping_keeps_and_loads_the_best(only_model, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "save_total_limit": 2, "metric_for_best_model": "score"}
    trainers = []
    for make in (plain, fused):
        scores = iter([1, 3, 2, 2, 9, 9])
        given = {"compute_metrics": lambda _, scores=scores: {"score": next(scores)}}
        given["callbacks"] = [transformers.EarlyStoppingCallback(2)]
        run(trainer := make(tmp_path / make.__name__, given=given, save_only_model=only_model, **options))
        trainers.append(trainer)
    theirs, ours = trainers
    assert sorted(path.name for path in (tmp_path / "fused").iterdir()) == ["checkpoint-2", "checkpoint-4"]
    assert ours.engine.global_step == ours.lr_scheduler.last_epoch == 4
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-4)


def test_callbacks_come_in_the_same_order_and_an_interrupted_step_is_dropped(tmp_path):
    class Watch:
        def __init__(self):
            self.events = []

        def __getattr__(self, event):
            def note(args, state, control, model, **others):
                self.events.append((event, state.global_step, round(model.lm_head.weight.sum().item(), 2)))
                if event == "on_substep_end" and len(self.events) < 8:
                    raise KeyboardInterrupt

            return note

    seen = []
    for make in (plain, fused):
        trainer = make(tmp_path, given={"callbacks": [watch := Watch()]}, max_steps=2, warmup_steps=0)
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        seen.append((run(trainer), watch.events))
    assert_same(seen[1][0], seen[0][0])
    assert seen[1][1] == seen[0][1]


@slow
def test_lora_with_checkpointing_resumes_from_a_small_checkpoint(tmp_path):
    import peft

    options = {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 4}
    expected = run(theirs := plain(tmp_path / "plain", lora(steady()), **options))
    with mock.patch("zoo.training.fusion.stack.checkpoint", wraps=torch.utils.checkpoint.checkpoint) as recomputed:
        assert_same(run(fused(tmp_path, model=lora(steady()), **options)), expected)
    assert recomputed.call_count == 2 * 11 * theirs.model.config.num_hidden_layers
    for folder in (tmp_path / "checkpoint-4", tmp_path / "plain/checkpoint-4"):
        assert_same(run(fused(tmp_path / "resumed", model=lora(steady()), **options), folder), expected)
    (index,) = (tmp_path / "checkpoint-4/zoo").glob("*index.json")
    assert "lora_A" in index.read_text() and "base_layer" not in index.read_text()
    loaded = peft.PeftModel.from_pretrained(steady(), tmp_path / "checkpoint-6")
    torch.testing.assert_close(loaded.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-4)


def test_a_frozen_model_is_evaluated_on_its_own_code(tmp_path):
    with pytest.warns(ZooWarning, match="no trainable"):
        found = fused(tmp_path, model=steady().requires_grad_(False)).evaluate()
    assert found["eval_loss"] == plain(tmp_path).evaluate()["eval_loss"]


def test_dropout_repeats_after_a_resume(tmp_path):
    expected = run(fused(tmp_path, model=tiny("gpt2"), save_strategy="steps", save_steps=4))
    assert run(fused(tmp_path, model=tiny("gpt2")), tmp_path / "checkpoint-4") == expected


def test_training_and_the_evaluation_of_the_loss_make_no_logits(tmp_path):
    trainer = fused(tmp_path, bf16=True, bf16_full_eval=True, max_steps=1)
    with mock.patch.object(LazyLogits, "values") as made:
        with mock.patch.object(LazyLogits, "keep_weights") as copied:
            trainer.train()
        assert math.isfinite(trainer.evaluate()["eval_loss"])
    assert not made.called and not copied.called
    assert trainer.engine.dtype == torch.bfloat16 and trainer.model.dtype == torch.float32


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_mixed_precision_is_as_near_to_float32_as_transformers_bfloat16(half, tmp_path):
    types = set()

    def loss(outputs, labels, num_items_in_batch):
        types.add(outputs.logits.dtype)
        return shifted_sum(outputs, labels, num_items_in_batch)

    def losses(make, **options):
        logs = run(make(tmp_path, given={"compute_loss_func": loss}, max_steps=4, learning_rate=1e-3, **options))
        return torch.tensor([log["loss"] for log in logs])

    exact = losses(plain)
    error = (losses(fused, config={"fp16": {"initial_scale_power": 8}}, **{half: True}) - exact).norm()
    assert 0 < error <= 1.5 * (losses(plain, bf16=True) - exact).norm() and types == {torch.float32}


def test_an_overflow_skips_the_step_and_the_schedule(tmp_path):
    logs = run(trainer := fused(tmp_path, {"fp16": {"initial_scale_power": 40}}, fp16=True, max_steps=2))
    assert trainer.engine.skipped_steps == 2 and trainer.lr_scheduler.last_epoch == 0
    assert not math.isfinite(logs[0]["grad_norm"])
    torch.testing.assert_close(trainer.model.state_dict(), steady().state_dict(), rtol=0, atol=0)


def test_the_configs_schedules_and_multipliers_act_as_in_the_engine(tmp_path):
    params = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = {"scheduler": {"type": "WarmupDecayLR", "params": params}, "zoo": {"lr_multipliers": {"*.mlp.*": 3}}}
    config["zoo"] |= {"weight_decay_schedule": {"style": "linear", "start": 2.0}, "decay_norms_and_biases": True}
    config["optimizer"] = {"type": "SGD", "params": {"lr": "auto", "momentum": 0.5}}
    options = {"train_sampling_strategy": "sequential", "warmup_steps": 3, "learning_rate": 0.1}
    (trainer := fused(tmp_path, config, **options)).evaluate()
    found = [(log["loss"], log["learning_rate"]) for log in run(trainer)]

    (config := copy.deepcopy(config))["scheduler"]["params"]["warmup_num_steps"] = 3
    engine = zoo.init_training(steady(), config, lr=0.1, weight_decay=0.3, total_steps=6)
    results = [engine.train_step(collate(rows()[start : start + 8])) for start in (0, 8, 16) * 2]
    assert_same(found, [(result.loss, result.lr) for result in results])
    torch.testing.assert_close(trainer.engine.full_state_dict(), engine.full_state_dict(), rtol=0, atol=1e-5)


@slow
@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_offload_resumes_from_either_trainer(device, tmp_path_factory):
    config = stage(3)
    config["zero_optimization"]["offload_optimizer"] = {"device": device}
    config["zoo"] = {"offload_folder": str(tmp_path_factory.mktemp("offload"))}
    options = {"save_strategy": "steps", "save_steps": 4}
    for make in (steady, lambda: lora(steady())):
        tmp_path = tmp_path_factory.mktemp("runs")
        expected = run(plain(tmp_path / "plain", make(), **options))
        assert_same(run(fused(tmp_path / "zoo", config, make(), **options)), expected)
        for folder in ("zoo", "plain"):
            assert_same(run(fused(tmp_path, config, make()), tmp_path / folder / "checkpoint-4"), expected)


@slow
def test_a_classifier_and_a_module_of_ones_own(tmp_path):
    class Regression(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(VOCAB, 1)

        def forward(self, input_ids, labels):
            return {"loss": (self.table(input_ids).mean((1, 2)) - labels).square().mean()}

    config = transformers.BertConfig(
        vocab_size=VOCAB, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    data = [{"input_ids": row["input_ids"][:6], "label": index % 2} for index, row in enumerate(rows())]
    given = {"train_dataset": data, "eval_dataset": data[:5], "data_collator": None}
    for model in (transformers.BertForSequenceClassification(config), Regression()):
        options = {"given": given, "eval_strategy": "epoch", "save_strategy": "epoch", "learning_rate": 1e-3}
        expected = run(plain(tmp_path / "plain", copy.deepcopy(model), **options))
        for resume in (None, tmp_path / "checkpoint-3"):
            (trainer := fused(tmp_path, model=copy.deepcopy(model), **options)).train(resume)
            assert_same(history(trainer), expected)
        report = zoo.report(trainer.model)
        assert not report.fallbacks and bool(report.fused) != isinstance(model, Regression)


@slow
def test_a_real_model_with_its_tokenizer(tmp_path):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    texts = ["Otters hold hands.", "A heron waits in the shallows for an hour.", "Moles dig.", "Bees dance the way."]
    given = {"train_dataset": [tokenizer(text) for text in texts], "processing_class": tokenizer}
    given["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    logs = []
    for make in (plain, fused):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        logs.append(run(trainer := make(tmp_path, model=model, given=given, learning_rate=1e-4, warmup_steps=0)))
    assert_same(*logs[::-1])
    trainer.save_model()
    assert_trains_fused(trainer.engine)
    assert transformers.pipeline("text-generation", str(tmp_path))("Otters", max_new_tokens=1)

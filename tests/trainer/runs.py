"""Runs of transformers' Trainer and of zoo's, on rows that differ in length and in their number of labels."""

import gc
from unittest import mock

import torch
import transformers

import zoo
from tests.models import VOCAB
from tests.training.runs import assert_trains_fused, steady

# Each would cost seconds: accelerate imports DeepSpeed to see whether a model is its, and each run collects garbage.
mock.patch("accelerate.utils.other.is_deepspeed_available", bool).start()
gc.freeze()

# 22 rows are 11 batches on one rank and 6 on two, so the last accumulation window of an epoch is short.
USUAL = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_train_epochs": 2}
USUAL |= {"learning_rate": 1e-2, "weight_decay": 0.3, "warmup_steps": 1, "adam_beta2": 0.9, "adam_epsilon": 1e-4}
USUAL |= {"per_device_eval_batch_size": 2, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}


def rows(count=22, seed=0):
    generator, made = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        prompt, length = (int(torch.randint(*bounds, (), generator=generator)) for bounds in ((0, 4), (6, 13)))
        ids = torch.randint(2, VOCAB, (length,), generator=generator)
        labels = ids.masked_fill(torch.arange(length) < prompt, -100)
        made.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    return made


def collate(examples):
    fill = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    pad = torch.nn.utils.rnn.pad_sequence
    return {key: pad([example[key] for example in examples], True, fill[key]) for key in examples[0]}


def arguments(folder, **options):
    return transformers.TrainingArguments(str(folder), **USUAL | {"disable_tqdm": True} | options)


def build(cls, folder, model=None, given=None, **options):
    """`given` holds more arguments of the Trainer, and `options` those of TrainingArguments."""
    given = {"data_collator": collate, "train_dataset": rows(), "eval_dataset": rows(7, 1)} | (given or {})
    model = steady() if model is None and "model_init" not in given else model
    trainer = cls(model, arguments(folder, **options), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def plain(folder, model=None, given=None, **options):
    return build(transformers.Trainer, folder, model, given, **options)


def fused(folder, config=None, model=None, given=None, **options):
    return build(zoo.Trainer, folder, model, {"zoo_config": config} | (given or {}), **options)


def stage(number, **more):
    return {"zero_optimization": {"stage": number}} | more


def history(trainer):
    kept = ("step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss", "eval_score", "num_input_tokens_seen")
    logs = (log for log in trainer.state.log_history if "train_runtime" not in log)
    return [{key: float(log[key]) for key in kept if key in log} for log in logs]


def run(trainer, resume=None):
    trainer.train(resume and str(resume))
    if isinstance(trainer, zoo.Trainer):
        assert_trains_fused(trainer.engine)
    return history(trainer)


def assert_same(found, expected):
    assert len(expected) > 1
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-9)


def score(prediction):
    """Depends on every row's logits and labels, and on their order."""
    logits, labels = map(torch.as_tensor, (prediction.predictions, prediction.label_ids))
    weights = (labels != -100) * torch.arange(1, len(labels) + 1)[:, None]
    return {"score": float((logits.logsumexp(-1) * weights).sum())}


EVALUATED = {"given": {"compute_metrics": score}, "eval_strategy": "epoch"}

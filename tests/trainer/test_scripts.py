"""What existing scripts do around a Trainer: their own saving, several adapters, a teacher, generation."""

from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import zoo
from tests.models import VOCAB
from tests.trainer.runs import USUAL, assert_same, build, collate, fused, history, plain, rows, run, stage
from tests.training.runs import lora, steady
from zoo.errors import InputError, UnsupportedError


def files(folder):
    """The tensors of each file of weights, and None for a script's own."""
    found = {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("*.safetensors")}
    return found | {path.name: None for path in folder.glob("extra")}


def with_prompts():
    model = steady()
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def with_two_adapters():
    (model := lora(steady())).add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def with_own_saving():
    class Model(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder, **options):
            super().save_pretrained(folder, **options)
            Path(folder, "extra").touch()

    (model := steady()).__class__ = Model
    return model


class Saving:
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            Path(output_dir, "extra").touch()


def test_rank_0_saves_alone_if_it_has_every_digit(ranks, tmp_path):
    def work():
        for number, dtype, half in ((0, torch.float32, True), (2, torch.float32, False), (2, torch.bfloat16, True)):
            run(trainer := fused(tmp_path, stage(number), steady().to(dtype), max_steps=2, bf16=half))
            expected = {name: master.to(dtype) for name, master in trainer.engine.full_state_dict().items()}
            if trainer.is_world_process_zero():
                trainer.save_model()
                torch.testing.assert_close(files(tmp_path), {"model.safetensors": expected}, rtol=0, atol=0)
        run(trainer := fused(tmp_path, stage(2), max_steps=2, bf16=True))
        trainer.save_model()  # its copies are rounded
        torch.testing.assert_close(
            files(tmp_path)["model.safetensors"], trainer.engine.full_state_dict(), rtol=0, atol=0
        )

    ranks(2).run(work)


@pytest.mark.parametrize(
    "make, mixins, number",
    [
        (steady, (Saving,), 3),
        (with_prompts, (), 2),
        pytest.param(with_two_adapters, (), 3, marks=pytest.mark.slow),
        pytest.param(with_own_saving, (), 2, marks=pytest.mark.slow),
    ],
)
def test_it_saves_what_transformers_saves(make, mixins, number, ranks, tmp_path):
    def work():
        for name, base, given in (("plain", transformers, {}), ("zoo", zoo, {"zoo_config": stage(number)})):
            options = {"max_steps": 1, "warmup_steps": 0, "save_strategy": "steps"}
            trainer = build(type("T", (*mixins, base.Trainer), {}), tmp_path / name, make(), given, **options)
            trainer.train()
            trainer.save_model(str(tmp_path / name / "final"))

    ranks(2).run(work)
    expected = files(tmp_path / "plain/final")
    assert expected
    torch.testing.assert_close(files(tmp_path / "zoo/final"), expected, rtol=0, atol=1e-4)
    assert all((tmp_path / "zoo/checkpoint-1" / name).is_file() for name in expected)


def test_a_step_may_drop_gradients_of_its_own(tmp_path):
    class Probing:
        def training_step(self, model, inputs, num_items_in_batch=None):
            if not self.accelerator.sync_gradients:
                model(**inputs).loss.backward()
                model.zero_grad()
            loss = super().training_step(model, inputs, num_items_in_batch)
            if not self.accelerator.sync_gradients:
                self.optimizer.zero_grad()  # which accelerate passes over here
            return loss

    options = {"gradient_accumulation_steps": 2, "max_steps": 2}
    theirs, ours = (build(type("T", (Probing, base.Trainer), {}), tmp_path, **options) for base in (transformers, zoo))
    assert_same(run(ours), run(theirs))
    with pytest.raises(UnsupportedError, match="retain_graph"):
        ours.accelerator.backward(torch.ones(()), retain_graph=True)


def test_a_rate_that_comes_too_late_is_refused(tmp_path):
    (trainer := fused(tmp_path)).evaluate()
    trainer.args.learning_rate = 1e-4
    with pytest.raises(InputError, match="learning_rate has changed"):
        trainer.train()


@pytest.mark.parametrize("offloads", [False, True])
def test_only_a_model_that_is_to_be_sharded_stays_where_it_is(offloads, tmp_path):
    trainer = fused(tmp_path, {"zero_optimization": {"stage": 2, "cpu_offload": offloads}})
    for model in (teacher := steady(), trainer.model):
        trainer._move_model_to_device(model, torch.device("meta"))
    assert (teacher.device.type, trainer.model.device.type) == ("meta", "cpu" if offloads else "meta")


def test_batch_norms_are_evaluated_as_they_are_saved(ranks, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    data = [{"pixel_values": torch.randn(3, 16, 16) * (1 + index), "labels": index % 2} for index in range(8)]
    given = {"train_dataset": data, "data_collator": None}

    def work():
        (trainer := fused(tmp_path, None, transformers.ResNetForImageClassification(config), given)).train()
        trainer.save_model()
        return trainer.predict(data).predictions

    found, _ = ranks(2).run(work)
    saved = transformers.ResNetForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(found, plain(tmp_path, saved, given).predict(data).predictions)


def seq2seq(cls, folder, model, **given):
    options = {"disable_tqdm": True, "max_steps": 2, "predict_with_generate": True, "generation_max_length": 6}
    trainer = cls(
        model, transformers.Seq2SeqTrainingArguments(str(folder), **USUAL | options), collate, rows(), **given
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@pytest.mark.parametrize("number", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_t5_trains_and_generates_as_in_transformers(number, ranks, tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "initializer_factor": 2.0}
    config = transformers.T5Config(vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, **sizes)

    def result(cls, **given):
        torch.manual_seed(0)
        (trainer := seq2seq(cls, tmp_path, transformers.T5ForConditionalGeneration(config), **given)).train()
        predicted = trainer.predict(rows(3, 1), num_beams=2, repetition_penalty=9.0)
        assert len(set(predicted.predictions.flat)) > 3
        return [history(trainer), predicted.predictions, predicted.metrics["test_loss"]]

    def work():
        assert_same(result(zoo.Seq2SeqTrainer, zoo_config=stage(number)), result(transformers.Seq2SeqTrainer))

    ranks(2).run(work)


def test_what_could_not_finish_is_refused_first(ranks, tmp_path):
    def work():
        with pytest.raises(UnsupportedError, match="prompt encoder"):
            fused(tmp_path, stage(3), with_prompts())
        with pytest.raises(UnsupportedError, match="predict_with_generate"):
            seq2seq(zoo.Seq2SeqTrainer, tmp_path, steady(), zoo_config=stage(1, zoo={"pp_size": dist.get_world_size()}))
        given = {"optimizers": (transformers.Adafactor((model := steady()).parameters()), None)}
        with pytest.raises(UnsupportedError, match="Adafactor needs whole"):
            fused(tmp_path, None, model, given).train()

    ranks(2).run(work)

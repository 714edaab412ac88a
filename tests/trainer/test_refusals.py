"""What zoo.Trainer refuses, and that no argument goes unconsidered."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.trainer.runs import arguments, fused, plain, stage
from tests.training.runs import steady
from zoo.errors import ArgumentError, CheckpointError, InputError, UnsupportedError
from zoo.trainer.arguments import HINTS, REFUSED, REFUSED_ON_RANKS
from zoo.trainer.config import TrainerConfig

# zoo reads these, and honours them or refuses some values.
READ = """per_device_train_batch_size gradient_accumulation_steps learning_rate weight_decay adam_beta1 adam_beta2
adam_epsilon max_grad_norm optim lr_scheduler_type lr_scheduler_kwargs warmup_steps bf16 fp16 bf16_full_eval
fp16_full_eval gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing
activation_checkpointing_kwargs save_only_model save_on_each_node load_best_model_at_end train_sampling_strategy
accelerator_config eval_use_gather_object use_cpu output_dir push_to_hub hub_revision"""
# These do nothing without a refused one, or ask for what the engine always does.
MOOT = "torch_compile_backend torch_compile_mode liger_kernel_config fsdp_config ddp_find_unused_parameters"
# Only code of transformers that zoo.Trainer runs unchanged reads these, or else the user's script does.
INHERITED = """num_train_epochs max_steps optim_args optim_target_modules average_tokens_across_devices
label_smoothing_factor tf32 use_cache neftune_noise_alpha torch_empty_cache_steps logging_strategy logging_steps
logging_first_step log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica
disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy
eval_steps eval_delay per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches
eval_accumulation_steps include_for_metrics batch_eval_metrics save_strategy save_steps save_total_limit hub_token
hub_private_repo hub_model_id hub_strategy hub_always_push metric_for_best_model greater_is_better ignore_data_skip
restore_callback_states_from_checkpoint full_determinism seed data_seed dataloader_drop_last dataloader_num_workers
dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
dataloader_in_order remove_unused_columns label_names length_column_name ddp_backend skip_memory_metrics do_train
do_eval do_predict resume_from_checkpoint local_rank"""
SAMPLE = Path(__file__).with_name("samples") / "version-1"


def test_every_argument_has_been_considered():
    considered = {*REFUSED, *REFUSED_ON_RANKS, *HINTS, *f"{READ} {MOOT} {INHERITED}".split()}
    assert {field.name for field in dataclasses.fields(transformers.TrainingArguments)} <= considered


@pytest.mark.parametrize("name", [*REFUSED, "bf16_full_eval", "fp16_full_eval"])
def test_arguments_are_refused_by_name(name, tmp_path):
    setattr(args := arguments(tmp_path), name, True)  # some would load their library as they are parsed
    with pytest.raises(UnsupportedError, match=name):
        zoo.Trainer(steady(), args)


@pytest.mark.parametrize(
    "config, options, error, words",
    [
        (None, {"optim": "lomo"}, UnsupportedError, "backward pass"),
        (None, {"gradient_checkpointing_kwargs": {"offload": True}}, UnsupportedError, "offload_activations"),
        ({"zoo": {"async_checkpoints": True}}, {}, UnsupportedError, "async_checkpoints"),
        ({"zoo": {"keep_checkpoints": 2}}, {}, InputError, "save_total_limit gives None"),
        ({"zoo": {"activation_checkpointing": False}}, {"gradient_checkpointing": True}, InputError, "is none"),
        ({"zoo": {"tp_size": 2}}, {}, InputError, "tp_size=2"),
        ({"bfloat16": {"enabled": True}}, {}, InputError, "bf16.enabled is True, but bf16 gives False"),
        ({"optimizer": {"type": "AdamW"}}, {"optim": "sgd"}, InputError, "only one"),
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_scheduler_type": "cosine"}, InputError, "only one"),
        ({"zero_optimisation": {}}, {}, InputError, "zero_optimization"),
        ("missing.json", {}, InputError, "missing.json"),
        (2, {}, ArgumentError, "zoo_config"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_constructor_refuses(config, options, error, words, tmp_path):
    with pytest.raises(error, match=words):
        fused(tmp_path, config, **options)


def test_a_name_is_no_model(tmp_path):
    with pytest.raises(ArgumentError, match="from_pretrained"):
        fused(tmp_path, model="gpt2")


def test_a_config_may_only_repeat_an_argument(tmp_path):
    args = arguments(tmp_path)
    same = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}
    same |= {"gradient_clipping": 1.0, "lr": 1e-2, "weight_decay": 0.3, "eps": 1e-4, "betas": [0.9, 0.9]}

    @given(st.dictionaries(st.sampled_from(sorted(same)), st.sampled_from(["same", "auto", "other"])))
    def check(choices):
        config = {"optimizer": {"type": "AdamW", "params": {}}}
        for key, choice in choices.items():
            section = config["optimizer"]["params"] if key in ("lr", "weight_decay", "eps", "betas") else config
            other = [0.9, 0.5] if key == "betas" else 2 * same[key]
            section[key] = {"same": same[key], "auto": "auto", "other": other}[choice]
        try:
            TrainerConfig(config, 3).check(args)
            message = ""
        except InputError as error:
            message = str(error)
        assert set(re.findall(r"(\w+) is ", message)) == {key for key in choices if choices[key] == "other"}

    check()


def test_a_run_that_is_refused_leaves_the_model_plain(tmp_path):
    model = steady()
    optimizer = torch.optim.AdamW(model.parameters())
    own = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))}
    (path := tmp_path / "config.json").write_text(json.dumps(stage(1, optimizer={"type": "AdamW"})))
    for config, others, words in [
        (path, own, "has an optimizer"),
        ({"scheduler": {"type": "WarmupLR"}}, own, "has a scheduler"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}, {}, "warmup_steps gives 1"),
    ]:
        with pytest.raises(InputError, match=words):
            fused(tmp_path, config, model, others).train()
        assert type(model) is transformers.LlamaForCausalLM


def test_hints_warn_and_clipping_by_hand_raises(tmp_path):
    with pytest.warns(UserWarning, match="ddp_bucket_cap_mb, ddp_timeout.*ZOO_TIMEOUT"):
        trainer = fused(tmp_path, ddp_bucket_cap_mb=5, ddp_timeout=60)
    with pytest.raises(UnsupportedError, match="max_grad_norm"):
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), 1.0)


def test_a_release_of_transformers_without_a_hook_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_get_grad_norm")
    with pytest.raises(UnsupportedError, match="_get_grad_norm"):
        fused(tmp_path)


def test_checkpoints_that_cannot_be_resumed(tmp_path):
    plain(tmp_path, optim="sgd", save_strategy="steps", max_steps=1, warmup_steps=0).train()
    folder = tmp_path / "checkpoint-1"
    with pytest.raises(CheckpointError, match="no such name"):
        fused(tmp_path, model=steady("gpt2")).train(True)
    for damage, words in [
        (lambda: None, "of another kind"),
        (lambda: torch.save(Path(), folder / "optimizer.pt"), "more than tensors"),
        ((folder / "optimizer.pt").unlink, "no optimizer state"),
        ((folder / "trainer_state.json").unlink, "cut short"),
    ]:
        damage()
        with pytest.raises(CheckpointError, match=words):
            (trainer := fused(tmp_path)).train(True)
        torch.testing.assert_close(trainer.model.state_dict(), steady().state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_is_written_over_resumes_as_the_later_run(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 3}
    for rate, make in enumerate((fused, plain, fused), 1):
        (whole := line_trainer(make, tmp_path, learning_rate=rate / 10, **options)).train()
        (resumed := line_trainer(fused, tmp_path, learning_rate=rate / 10)).train(tmp_path / "checkpoint-3")
        torch.testing.assert_close(resumed.model.slope, whole.model.slope)
    line_trainer(fused, tmp_path, save_only_model=True, **options).train()
    with pytest.raises(CheckpointError, match="no optimizer state"):
        line_trainer(fused, tmp_path).train(True)


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, labels):
        return {"loss": (self.slope * x - labels).square().mean()}


def line_trainer(make, folder, **options):
    data = {"train_dataset": [{"x": x / 16, "labels": x / 8} for x in range(16)], "data_collator": None}
    return make(folder, model=Line(), given=data, train_sampling_strategy="sequential", **options)


def test_a_stored_checkpoint_still_resumes(tmp_path):
    """The sample is this run's third step, without the files that only transformers reads."""
    (theirs := line_trainer(plain, tmp_path)).train()
    (ours := line_trainer(fused, tmp_path)).train(shutil.copytree(SAMPLE, tmp_path / "checkpoint-3"))
    torch.testing.assert_close(ours.model.slope, theirs.model.slope)

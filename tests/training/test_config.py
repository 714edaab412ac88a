import copy
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.errors import ArgumentError, InputError, UnsupportedError, ZooError
from zoo.parallel.layout import Sizes
from zoo.training.config import OVERRIDES, LossScaling, OptimizerSpec, SchedulerSpec, Settings, read_settings
from zoo.training.config.check import HONOURED, KNOWN
from zoo.training.config.keys import HINTS, REFUSED
from zoo.training.config.settings import OPTIMIZERS
from zoo.training.config.watching import WatchKeys

STAGE_2, AUTO = (Path(__file__).parent / "configs" / name for name in ("stage2.json", "stage3_auto.jsonc"))
ADAM = {"lr": 5e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
MONITORS = ("tensorboard", "csv_monitor", "wandb", "comet")
TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def read(config=None, ranks=1, **keywords):
    return read_settings(config, keywords, ranks)


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def zero(**keys):
    return {"zero_optimization": keys}


def typed(section, kind, **params):
    return {section: {"type": kind, "params": params}}


def test_no_config():
    found = read()
    assert (found.stage, found.dtype, found.clipping, found.reduce_dtype) == (0, None, 1.0, torch.float32)
    assert (found.accumulation, found.micro_batch_size, found.scheduler, found.hints) == (1, None, None, ())
    assert found.optimizer == OptimizerSpec("adamw", ADAM, configured=False)
    assert read(ranks=4) == replace(found, stage=2, shard_size=4)
    assert read({}, ranks=4) == replace(found, shard_size=4, dtype=torch.float32)


def test_a_file():
    assert read(STAGE_2, ranks=2) == replace(
        read(ranks=2),
        dtype=torch.float16,
        reduce_dtype=torch.bfloat16,
        accumulation=3,
        micro_batch_size=4,
        clipping=0.5,
        loss_scaling=LossScaling(initial=4096, window=50, hysteresis=1, minimum=4),
        optimizer=OptimizerSpec("adamw", ADAM | {"lr": 3e-4, "betas": (0.8, 0.99), "weight_decay": 0.05}, True),
        scheduler=SchedulerSpec("WarmupCosineLR", warmup_num_steps=10, total_num_steps=200),
        decay_norms_and_biases=False,
        activation_checkpointing="selective",
        keep_checkpoints=2,
        steps_per_print=20,
        hints=("zero_optimization.reduce_bucket_size", "zero_optimization.overlap_comm"),
    )


def test_auto():
    assert read(str(AUTO), total_steps=70) == replace(
        read(),
        stage=3,
        offload_optimizer=True,
        offload_params=True,
        pin_memory=False,
        optimizer=OptimizerSpec("adamw", ADAM, configured=True),
        scheduler=SchedulerSpec("WarmupDecayLR", warmup_num_steps=0, total_num_steps=70),
        leaf_classes=("Experts",),
        leaf_name_suffixes=("mlp",),
        hints=("zero_optimization.stage3_prefetch_bucket_size",),
    )
    with pytest.raises(InputError, match=r"stage3_auto\.jsonc: WarmupDecayLR needs .* total_steps="):
        read(AUTO)


def test_every_keyword_wins_and_the_config_is_untouched():
    config = json.loads(STAGE_2.read_text())
    before = copy.deepcopy(config)
    same = {"decay_norms_and_biases": True, "keep_checkpoints": 5, "async_checkpoints": True, "micro_batch_size": 1}
    keywords = same | {"zero_stage": 3, "dtype": "bf16", "lr": 0.1, "weight_decay": 0, "shard_size": 2, STEPS: 6}
    keywords |= {"gradient_clipping": 0, "offload_optimizer": "cpu", "offload_params": "cpu", "total_steps": 30}
    keywords |= {"activation_checkpointing": True}
    same |= {"pp_chunks": 2, "pp_cuts": (0, 1, 2), "mlp_tile_size": 8, "offload_activations": "disk"}
    keywords |= same | {"tp_size": 3, "sp_size": 2, "pp_size": 2, "ep_size": 4, "offload_folder": "/disk"}
    assert set(keywords) == set(OVERRIDES)
    assert read(config, ranks=48, **keywords) == replace(
        read(config, ranks=4),
        **same,
        sizes=Sizes(tp=3, sp=2, pp=2, ep=4),
        stage=3,
        dtype=torch.bfloat16,
        shard_size=2,
        accumulation=6,
        clipping=0,
        offload_optimizer=True,
        offload_params=True,
        activation_checkpointing="full",
        optimizer=OptimizerSpec("adamw", ADAM | {"lr": 0.1, "betas": (0.8, 0.99)}, True),
        scheduler=SchedulerSpec("WarmupCosineLR", warmup_num_steps=10, total_num_steps=30),
    )
    assert config == before
    assert read(config, **dict.fromkeys(OVERRIDES)) == read(config)


@pytest.mark.parametrize(
    ("config", "keywords", "expected"),
    [
        ({"bfloat16": {"enabled": True}}, {}, {"dtype": torch.bfloat16}),
        ({"bf16": {"enabled": False}}, {}, {"dtype": torch.float32}),
        ({"bf16": {"enabled": True}}, {"dtype": "auto"}, {"dtype": None}),
        ({"fp16": {"loss_scale": 128}}, {}, {"loss_scaling": LossScaling(static=128)}),
        ({"steps_per_print": 5e8}, {}, {"steps_per_print": 500_000_000}),
        ({"steps_per_print": float("inf"), "_comment": "x", "optimizer": None}, {}, {"steps_per_print": None}),
        ({"zero_optimization": True}, {}, {"stage": 1}),
        (zero(stage="auto"), {}, {"stage": 2}),
        (zero(cpu_offload=True), {}, {"stage": 1, "offload_optimizer": True}),
        (None, {"offload_params": "cpu"}, {"stage": 3, "offload_params": True}),
        (zero(stage=3, cpu_offload_param=True), {"offload_params": None}, {"offload_params": False}),
        (zero(offload_optimizer={"device": "nvme"}), {"offload_optimizer": "cpu"}, {"offload_optimizer": True}),
        (
            zero(stage=2, offload_param={"device": "cpu"}),
            {},
            {"offload_params": False, "hints": ("zero_optimization.offload_param",)},
        ),
        (None, {"offload_params": "disk"}, {"stage": 3, "offload_params": True, "offload_to_disk": True}),
        (zero(stage=2, offload_param={"device": "nvme"}), {"offload_optimizer": "cpu"}, {"offload_to_disk": False}),
        ({"zoo": {"offload_activations": "nvme"}}, {}, {"offload_activations": "disk", "offload_to_disk": False}),
        ({"zoo": {"offload_activations": "cpu"}}, {"offload_activations": None}, {"offload_activations": "none"}),
        ({"activation_checkpointing": {"cpu_checkpointing": True}}, {}, {"offload_activations": "none"}),
        ({"aio": {"queue_depth": 0, "other": 1}}, {}, {"hints": ("aio",)}),
        (zero(offload_param={"nvme_path": ""}), {}, {"hints": ("zero_optimization.offload_param.nvme_path",)}),
        ({"tensor_parallel": {"autotp_size": 2}, TOTAL: 8}, {}, {"sizes": Sizes(tp=2), "micro_batch_size": 4}),
        ({"tensor_parallel": {"autotp_size": 2}}, {"tp_size": 1}, {"sizes": Sizes()}),
        ({"sequence_parallel_size": 2, TOTAL: 8}, {}, {"sizes": Sizes(sp=2), "micro_batch_size": 4, "shard_size": 4}),
        ({"sequence_parallel_size": 2, "zoo": {"sp_size": 4}}, {}, {"sizes": Sizes(sp=4)}),
        ({"zoo": {"pp_size": 2, "pp_cuts": [3]}}, {}, {"sizes": Sizes(pp=2), "pp_cuts": (3,), "shard_size": 2}),
        (None, {"pp_size": 2}, {"accumulation": 8}),
        ({TOTAL: 12}, {"pp_size": 2}, {"accumulation": 6, "micro_batch_size": 1}),
        (None, {"ep_size": 2, "mlp_tile_size": 64}, {"sizes": Sizes(ep=2), "mlp_tile_size": 64}),
        (zero(stage=3, mics_shard_size=2), {}, {"shard_size": 2}),
        (zero(stage=3, mics_shard_size=-1), {}, {"shard_size": 4}),
        ({TOTAL: 24, MICRO: 3, STEPS: 2}, {STEPS: 3}, {"micro_batch_size": 2, "hints": (MICRO,)}),
        ({TOTAL: 24, STEPS: 2}, {"micro_batch_size": 1}, {"accumulation": 6, "hints": (STEPS,)}),
        ({TOTAL: 24}, {"micro_batch_size": 5, STEPS: 7}, {"accumulation": 7, "hints": (TOTAL,)}),
        ({TOTAL: 24}, {}, {"accumulation": 1, "micro_batch_size": 6}),
        ({MICRO: 3}, {}, {"accumulation": 1, "micro_batch_size": 3}),
        ({"amp": {"enabled": False}, "quantization": {"subchannel": {"enabled": False}}}, {}, {"hints": ()}),
        ({"activation_checkpointing": {"profile": True}}, {}, {"activation_checkpointing": "none"}),
    ],
)
def test_values_on_four_ranks(config, keywords, expected):
    found = read(config, ranks=4, **keywords)
    assert {name: getattr(found, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "params", "kind", "decay"),
    [
        ("Adam", {}, "adamw", 0),
        ("adam", {"adam_w_mode": False}, "adam", 0),
        ("AdamW", {"adam_w_mode": False, "amsgrad": False, "bias_correction": True}, "adamw", 0),
        ("Adam", {"torch_adam": True}, "adamw", 0.01),
    ],
)
def test_adam_means_what_it_does_in_deepspeed(name, params, kind, decay):
    expected = OptimizerSpec(kind, ADAM | {"lr": 1e-3, "weight_decay": decay}, configured=True)
    assert read(typed("optimizer", name, **params)).optimizer == expected


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_optimizer_steps_on_shards_as_on_the_whole(kind):
    spec = read(typed("optimizer", kind), lr=0.1).optimizer
    start = torch.randn(4, 3, dtype=torch.float64)
    whole, *shards = (tensor.clone() for tensor in (start, *start.split([1, 3])))
    optimizer = spec.torch_class([whole, *shards], **spec.params)
    for gradient in torch.randn(3, 4, 3, dtype=torch.float64):
        whole.grad, shards[0].grad, shards[1].grad = gradient, *gradient.split([1, 3])
        optimizer.step()
    assert not torch.equal(whole, start)
    torch.testing.assert_close(torch.cat(shards), whole)


def test_the_peak_of_a_schedule():
    config = typed("optimizer", "Adam", lr=0.5) | typed("scheduler", "WarmupDecayLR", warmup_min_lr=1e-4)
    plain, moved = read(config, total_steps=9), read(config, total_steps=9, lr=1e-5)
    assert (plain.scheduler.warmup_max_lr, plain.hints) == (1e-3, ("optimizer.params.lr",))
    assert (moved.scheduler.warmup_min_lr, moved.scheduler.warmup_max_lr, moved.hints) == (1e-5, 1e-5, ())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "Unknown key 'gradient_cliping'. Did you mean 'gradient_clipping'?"),
        (zero(stge=1, Overlap_Comm=True), "'zero_optimization.stage'? Unknown key 'zero_optimization.Overlap_Comm'"),
        (zero(gradient_clipping=1), "Did you mean 'gradient_clipping'?"),
        ({"offload_optimizer": {}}, "Did you mean 'zero_optimization.offload_optimizer'?"),
        ({"learning_rate": 1}, "Did you mean 'optimizer.params.lr'?"),
        ({"bf16.enabled": True}, "Write 'enabled' inside the section 'bf16'"),
        ({"qqq": None}, "Unknown key 'qqq'. Remove it."),
        ({"bf16": True}, "bf16 is a section, so it cannot be True. Did you mean 'bf16.enabled'?"),
        ({"activation_checkpointing": "full"}, "Did you mean 'zoo.activation_checkpointing'?"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both true"),
        ({"bf16": {}, "bfloat16": {}}, "two names"),
        (zero(stage=4), "zero_optimization.stage cannot be 4. It must be less than or equal to 3."),
        (zero(stage=True), "stage cannot be True. It must be a number."),
        (zero(mics_shard_size=3), "is 3, which does not divide the 4 ranks that hold the same weights. Use 1, 2, 4."),
        ({STEPS: 1.5}, "gradient_accumulation_steps cannot be 1.5"),
        ({"gradient_clipping": float("nan")}, "finite"),
        ({TOTAL: 8, MICRO: 3, STEPS: 2}, "3 * 2 * 4 = 24"),
        ({TOTAL: 8, MICRO: 3}, "3 * 4 = 12"),
        ({TOTAL: 2}, "1 * 4 = 4"),
        ({TOTAL: 1, "zoo": {"pp_size": 2}}, "data-parallel ranks = 1 * 2 = 2"),
        ({"aio": {"queue_depth": 0}, "zoo": {"offload_activations": "disk"}}, "aio.queue_depth cannot be 0"),
        (zero(offload_param={"device": "nvme", "nvme_path": ""}), "must name a folder"),
        ({"optimizer": {"params": {"lr": 1}}}, "no type"),
        ({"scheduler": {"params": {"warmup_num_steps": 1}}}, "no type"),
        (typed("optimizer", "AdamWW"), "Did you mean 'AdamW'?"),
        (typed("optimizer", "Adam", betas=[0.9, 1]), "optimizer.params.betas[1] cannot be 1"),
        (typed("optimizer", "Adam", betas=[0.9]), "Give two numbers"),
        (typed("optimizer", "Adam", momentum=0.9), "Adam takes no momentum"),
        (typed("optimizer", "SGD", eps=1), "SGD takes no eps"),
        (typed("optimizer", "SGD", nesterov=True), "requires a momentum"),
        (typed("scheduler", "WarmupLR", total_num_steps=9), "WarmupLR takes no total_num_steps"),
        (typed("scheduler", "WarmupLR", warmup_type="cosine"), "'log' or 'linear'"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(config, ranks=4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (typed("optimizer", "Lamb", max_coeff=1), "optimizer="),
        (typed("optimizer", "OneBitAdam", freeze_step=1), "optimizer="),
        (typed("optimizer", "MuAdamW"), "optimizer="),
        (typed("optimizer", "Adam", amsgrad=True), "AMSGrad"),
        (typed("optimizer", "Adam", bias_correction=False), "bias correction"),
        (typed("scheduler", "OneCycle", cycle_min_lr=0), "lr_scheduler="),
        (zero(zenflow={}), "ZenFlow"),
        ({"quantization": {"subchannel": {"enabled": True}}}, "quantized training"),
        ({"expert_parallel": {"enabled": True}}, "zoo.ep_size"),
        ({"gradient_allreduce_op": "sum"}, "summing"),
    ],
)
def test_what_would_change_results_is_refused(config, message):
    with pytest.raises(UnsupportedError, match=message):
        read(config)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"zero_stag": 1}, ArgumentError, "Did you mean 'zero_stage'"),
        ({"config": [1]}, ArgumentError, "cannot be a list"),
        ({"lr": -1}, InputError, "^lr cannot be -1"),
        ({"dtype": "int8"}, InputError, "^dtype cannot be 'int8'. Use float32"),
        ({"keep_checkpoints": 0}, InputError, "keep_checkpoints cannot be 0"),
        ({"activation_checkpointing": "some"}, InputError, "'selective'"),
        ({"offload_optimizer": True}, InputError, "'cpu'"),
        ({"offload_activations": "gpu"}, InputError, "'disk'"),
        ({"offload_folder": ""}, InputError, "must name a folder"),
        ({"tp_size": 0}, InputError, "tp_size cannot be 0"),
        ({"pp_cuts": [2, -1]}, InputError, r"pp_cuts\[1\] cannot be -1"),
        ({"pp_chunks": 2}, InputError, "pp_chunks needs pp_size > 1"),
        ({"offload_optimizer": "cpu", "zero_stage": 0}, InputError, "needs ZeRO stage 1"),
        ({"offload_params": "cpu", "zero_stage": 2}, InputError, "needs ZeRO stage 3"),
        ({"shard_size": 2}, InputError, "does not divide"),
    ],
)
def test_bad_keywords(keywords, error, message):
    with pytest.raises(error, match=message):
        read(**keywords)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text("// Größe\n" + STAGE_2.read_text(), encoding=encoding, newline="\r\n")
    assert read(path) == read(STAGE_2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        (" \n", "is empty"),
        ("[]", "holds a list"),
        ('{\n"a": 1\n"b": 2}', "line 3"),
        ('{"fp16": {"enabled": true, "enabled": false}}', "'enabled' appears twice"),
    ],
)
def test_bad_files(tmp_path, text, message):
    path = tmp_path / "config.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(InputError, match=rf"config\.json.*{message}"):
        read(path)


def test_the_documented_example_loads_and_each_refused_key_is_listed():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")
    assert read(json.loads(page.split("```json")[1].split("```")[0]), ranks=2).micro_batch_size == 4
    assert [key for key in (*REFUSED, *OVERRIDES) if key.rpartition(".")[2] + "`" not in page] == []


def test_where_and_how_files_are_written(tmp_path):
    config = zero(
        offload_optimizer={"device": "cpu", "nvme_path": "/a"}, offload_param={"device": "nvme", "nvme_path": "/b"}
    )
    found = read(config | {"aio": {"block_size": 5000, "queue_depth": 3}})
    assert vars(found.disk) == {"folder": "/b", "block_size": 8192, "queue_depth": 3}
    assert found.hints == ("zero_optimization.offload_optimizer.nvme_path",)
    assert read(config, offload_folder=tmp_path).disk.folder == str(tmp_path)
    assert read(config, offload_folder=None).disk.folder == "/b"


def test_each_key_has_one_fate_and_a_hint_changes_nothing():
    assert len(KNOWN) == len(HONOURED) + len(HINTS) + len(REFUSED)
    for key in HINTS:
        keywords = {"offload_activations": "disk"} if key.startswith("aio.") else {}
        assert read(nested(key, 7), **keywords) == replace(read({}, **keywords), hints=(key,))


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just("auto"),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["enabled", "job_name", "project", "prof_ops", "name", "a.b", 1]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.sampled_from(list(WatchKeys.model_fields)), ANYTHING, st.booleans())
def test_a_key_that_only_watches_may_hold_anything(key, value, is_on):
    value = value | {"enabled": True} if is_on and isinstance(value, dict) else value
    found = read({key: value})
    assert replace(found, hints=()) == read({})
    assert all(text.startswith(key) for text in (*found.hints, *found.watch.faults))


def test_monitors_take_deepspeeds_keys():
    config = {"wandb": {"enabled": True, "name": "x", "team": None}, "csv_monitor": {"enabled": "true", "job_name": 7}}
    config |= {"tensorboard": {"enabled": False, "job_name": []}, "comet": {"enabled": True, "api_key": "hush"}}
    found = read(config | {"flops_profiler": {"enabled": True, "profile_step": -1}, "wall_clock_breakdown": "auto"})
    assert (list(found.watch.monitors), found.hints) == (["csv_monitor", "wandb", "comet"], ("wandb.name",))
    assert found.watch.monitors["csv_monitor"].job_name == "7" and "hush" not in repr(found)
    (fault,) = found.watch.faults
    assert "profile_step cannot be -1" in fault and found.watch.flops_profiler is None


@pytest.mark.parametrize("section", [{"api_key": ["hush"]}, {"api_key": "hush\ufffd"}, [{"api_key": "hush"}]])
def test_a_bad_api_key_is_not_quoted(section):
    (fault,) = read({"comet": section}).watch.faults
    assert "api_key" in fault and "hush" not in fault


def test_a_name_is_never_garbled(tmp_path):
    text = '{"csv_monitor": {"enabled": true, "job_name": "café"}}'
    (path := tmp_path / "config.json").write_text(text, "utf-16")
    assert read(path).watch.monitors["csv_monitor"].job_name == "café"
    path.write_text(json.dumps({"wandb": {"enabled": True, "group": "\N{OTTER}"}}))
    assert read(path).watch.monitors["wandb"].group == "\N{OTTER}"
    path.write_text(text, "cp1252")
    assert not read(path).watch.monitors and "UTF-8" in read(path).watch.faults[0]


def test_the_memory_limit():
    assert [read(nested("zoo.memory_limit", each)).memory_limit for each in ("2GiB", 0.5)] == [2 << 30, 0.5]
    with pytest.raises(InputError, match=r"zoo\.memory_limit"):
        read(nested("zoo.memory_limit", "much"))


@given(*[st.integers(1, 9)] * 3, st.sampled_from([TOTAL, MICRO, STEPS, "steps_per_print"]))
def test_any_two_batch_keys_give_the_third(micro, steps, ranks, unknown):
    found = read({TOTAL: micro * steps * ranks, MICRO: micro, STEPS: steps, unknown: "auto"}, ranks)
    assert (found.micro_batch_size, found.accumulation) == (micro, steps)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", "cpu", "SGD", ""])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.sampled_from(["enabled", "type", 1]), SCALARS)


@settings(max_examples=300)
@given(st.sampled_from([*HONOURED, *REFUSED, *(f"={name}" for name in OVERRIDES)]), VALUES)
def test_any_value_loads_or_is_refused_by_name(key, value):
    try:
        found = read(**{key[1:]: value}) if key.startswith("=") else read(nested(key, value))
    except ZooError as error:
        assert re.split("[.=]", key)[-1] in str(error) or "no type" in str(error)
    else:
        assert isinstance(found, Settings)


@pytest.mark.slow
def test_no_key_of_deepspeed_is_unknown():
    pytest.importorskip("deepspeed")
    from deepspeed.runtime import config as theirs
    from deepspeed.runtime.activation_checkpointing.config import ACT_CHKPT_DEFAULT

    keys = {*theirs._REMOVED_TOP_LEVEL_CONFIG_KEYS, *(f"activation_checkpointing.{key}" for key in ACT_CHKPT_DEFAULT)}
    keys |= {f"zero_optimization.{key}" for key in theirs._REMOVED_ZERO_CONFIG_KEYS}

    class Watched(dict):
        """Notes the keys that DeepSpeed looks for, since its top level has no schema."""

        def __contains__(self, key):
            keys.add(key)
            return super().__contains__(key)

        def get(self, key, default=None):
            return self[key] if key in self else default  # noqa: SIM401

        def keys(self):
            return self

    offload = {"device": "cpu"}
    parsed = theirs.DeepSpeedConfig(Watched({TOTAL: 1} | zero(offload_param=offload, offload_optimizer=offload)))
    assert {"gradient_clipping", "tensorboard", "torch_autocast"} <= keys
    sections = {"fp16": parsed.float16_config, "bf16": parsed.bfloat16_config, "zero_optimization": parsed.zero_config}
    sections["tensor_parallel"] = parsed.tensor_parallel_config
    for name in ("offload_param", "offload_optimizer", "leaf_module"):
        sections[f"zero_optimization.{name}"] = getattr(parsed.zero_config, name)
    sections["comms_logger"] = parsed.comms_config.comms_logger
    sections |= dict(monitors := type(parsed.monitor_config)(**{name: {} for name in MONITORS}))
    sections.pop("enabled", None)
    for name in MONITORS:
        assert getattr(WatchKeys(), name).model_dump() == getattr(monitors, name).model_dump()
    keys |= {f"flops_profiler.{name}" for name in vars(parsed.flops_profiler_config)}
    for prefix, section in sections.items():
        for name, field in type(section).model_fields.items():
            keys |= {f"{prefix}.{name}", f"{prefix}.{field.alias or name}"}
    assert keys - set(KNOWN) == {"bfloat16"}  # renamed before the look-up
    ours, scaling = read({}), parsed.float16_config.dynamic_loss_scale_args()
    assert (ours.clipping, ours.steps_per_print) == (parsed.gradient_clipping, parsed.steps_per_print)
    assert ours.pin_memory == parsed.zero_config.offload_optimizer.pin_memory
    assert ours.loss_scaling == LossScaling(None, *scaling.values())

"""Runs script.py under either library."""

import json
import os
from pathlib import Path

import torch

from tests.training.runs import assert_trains_fused

SOURCE = Path(__file__).with_name("script.py").read_text()
IMPORTS = {"deepspeed": "import deepspeed\n", "zoo": "import zoo.deepspeed as deepspeed\n"}
CONFIG = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "steps_per_print": 10,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": 0.0001, "warmup_max_lr": 0.001, "warmup_num_steps": 4},
    },
    "zero_optimization": {
        "stage": 2,
        "allgather_partitions": True,
        "allgather_bucket_size": 2e8,
        "reduce_scatter": True,
        "reduce_bucket_size": 2e8,
        "overlap_comm": True,
        "contiguous_gradients": True,
    },
    "wall_clock_breakdown": False,
}


def source_for(library):
    assert SOURCE.count(IMPORTS["deepspeed"]) == 1
    return SOURCE.replace(IMPORTS["deepspeed"], IMPORTS[library])


def load(library):
    """The script's globals."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    exec(source_for(library), script := {"__name__": "script"})
    return script


def options(folder, stage, resume=None):
    """Writes the config, and gives the command line."""
    folder.mkdir(parents=True)
    config = CONFIG | {"zero_optimization": CONFIG["zero_optimization"] | {"stage": stage}}
    (path := folder / "config.json").write_text(json.dumps(config))
    return ["--deepspeed", f"--deepspeed_config={path}", f"--output={folder}", *[f"--resume={resume}"] * bool(resume)]


def train(library, words):
    script = load(library)
    engine = script["train"](script["parse"](words))
    if library == "zoo":
        assert_trains_fused(engine)


def logs(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("log*.json"))]


def run(pool, library, folder, stage, resume=None):
    pool.run(train, library, options(folder, stage, resume), timeout=500)  # DeepSpeed compiles at first use
    return logs(folder)


def assert_same_logs(found, expected):
    """`found` may be the end of `expected`. Returns the largest difference of a loss."""
    assert len(found) == len(expected) > 0
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        ends = {key: theirs[key][-len(ours[key]) :] for key in theirs}
        for key in ends.keys() & {"rows", "boundaries", "facts"}:
            assert ours[key] == ends[key], key
        for key, rtol, atol in (("losses", 0, 1e-4), ("norms", 1e-4, 0), ("rates", 1e-6, 0), ("head", 0, 1e-4)):
            torch.testing.assert_close(torch.tensor(ours[key]), torch.tensor(ends[key]), rtol=rtol, atol=atol)
        worst = max(worst, *(abs(a - b) for a, b in zip(ours["losses"], ends["losses"], strict=True)))
    return worst

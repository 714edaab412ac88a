import os
from importlib.util import find_spec

import pytest

import zoo
from tests.training.monitors.stored import PREFIX, from_csv
from tests.training.runs import assert_trains_fused, batches, steady


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_the_files_hold_what_deepspeeds_do(tmp_path):
    def work():
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        for name in ("theirs", "ours"):
            config = {
                "train_batch_size": 8,
                "gradient_accumulation_steps": 2,
                "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
                "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-3, "warmup_num_steps": 4}},
                "csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": name},
                "wall_clock_breakdown": True,
            }
            if name == "ours":
                engine = zoo.init_training(steady(), config)
            else:
                engine, *_ = deepspeed.initialize(model=steady(), config=config)
            for batch in batches(8, rows=2):  # the same on both ranks, as DeepSpeed writes rank 0's loss alone
                engine.backward(engine(**batch).loss)
                engine.step()
        assert_trains_fused(engine)

    zoo.launch(work, 2)
    theirs, ours = from_csv(tmp_path / "theirs"), from_csv(tmp_path / "ours")
    assert theirs.keys() - ours.keys() == {
        f"{PREFIX}elapsed_time_ms_backward_{each}" for each in ("inner", "allreduce")
    }
    for tag in theirs.keys() & ours.keys():
        assert [x for x, _ in ours[tag]] == [x for x, _ in theirs[tag]]
        if "time" not in tag:
            assert dict(ours[tag]) == pytest.approx(dict(theirs[tag]), rel=1e-4)

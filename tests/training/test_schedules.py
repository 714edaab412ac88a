import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zoo.training.config import read_settings
from zoo.training.schedules import build_scheduler

KINDS = ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]


def two_groups():
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in (1.0, 0.5)])


def schedule(kind, params, **keywords):
    spec = read_settings({"scheduler": {"type": kind, "params": params}}, keywords, 1).scheduler
    return build_scheduler(spec, two_groups())


def rates(scheduler, steps):
    """What each optimizer step uses, as [step, group]."""
    used = []
    for _ in range(steps):
        used.append([group["lr"] for group in scheduler.optimizer.param_groups])
        assert scheduler.get_last_lr() == used[-1]
        scheduler.optimizer.step()
        scheduler.step()
    return torch.tensor(used, dtype=torch.float64)


LINEAR = {"warmup_num_steps": 2, "warmup_type": "linear"}


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.5, math.log(3, 4), 1, 1]),
        ("WarmupLR", {"warmup_num_steps": 0, "warmup_min_lr": 0.1, "warmup_max_lr": 0.3}, [0.1, 0.1, 0.3, 0.3]),
        ("WarmupDecayLR", LINEAR | {"warmup_max_lr": 4}, [0, 0, 2, 4, 8 / 3, 4 / 3, 0, 0]),
        (
            "WarmupCosineLR",
            LINEAR | {"warmup_min_ratio": 0.5, "cos_min_ratio": 0.2},
            [0, 0.5, 0.75, 0.8, 0.4, 0.2, 0.2],
        ),
    ],
)
def test_rates(kind, params, expected):
    assert rates(schedule(kind, params, total_steps=5), len(expected))[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_auto_peaks_at_the_rate_of_each_group(kind):
    params = LINEAR if kind == "WarmupCosineLR" else LINEAR | {"warmup_max_lr": "auto"}
    assert rates(schedule(kind, params, total_steps=10**6), 5).amax(0).tolist() == pytest.approx([1.0, 0.5])


@given(st.sampled_from(KINDS), st.integers(0, 12))
def test_a_resumed_schedule_goes_on_as_without_the_break(kind, done):
    first, second = (schedule(kind, {"warmup_num_steps": 4}, total_steps=10) for _ in range(2))
    rates(first, done)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert torch.equal(rates(second, 5), rates(first, 5))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_rates_match_deepspeed(kind, data):
    theirs = pytest.importorskip("deepspeed.runtime.lr_schedules")
    ends = ["warmup_min_ratio", "cos_min_ratio"] if kind == "WarmupCosineLR" else ["warmup_min_lr", "warmup_max_lr"]
    optional = {"warmup_num_steps": st.integers(1, 12), "warmup_type": st.sampled_from(["log", "linear"])}
    required = {} if kind == "WarmupLR" else {"total_num_steps": st.integers(1, 25)}
    params = data.draw(st.fixed_dictionaries(required, optional=optional | dict.fromkeys(ends, st.floats(0, 1))))
    expected = rates(getattr(theirs, kind)(two_groups(), **params), 30)
    torch.testing.assert_close(rates(schedule(kind, params), 30), expected, rtol=1e-12, atol=1e-15)

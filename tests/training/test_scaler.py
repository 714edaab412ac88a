"""Loss scaling for float16."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoo.errors import NumericalError
from zoo.training.config import LossScaling
from zoo.training.scaler import LossScaler

OVERFLOWS = st.lists(st.booleans(), min_size=10, max_size=30)


def scales(scaler, overflows):
    found = []
    for overflow in overflows:
        scaler.update(overflow)
        found.append(scaler.scale)
    return found


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        (None, "xxx.", [1, 1, 1, 1]),
        (LossScaling(static=8, window=1), "xxx..", [8, 8, 8, 8, 8]),
        (LossScaling(initial=8, window=2), ".....", [8, 8, 16, 16, 32]),
        (LossScaling(initial=8, window=2), "x.xx...x", [8, 8, 4, 2, 2, 2, 4, 4]),
        (LossScaling(initial=8, consecutive_hysteresis=True), "x.xx", [8, 8, 8, 4]),
    ],
)
def test_scales(settings, steps, expected):
    assert scales(LossScaler(settings), [step == "x" for step in steps]) == expected


def test_an_overflow_at_the_minimum_raises():
    scaler = LossScaler(LossScaling(initial=8, hysteresis=1, minimum=3))
    assert scales(scaler, [True, True]) == [4, 3]
    with pytest.raises(NumericalError, match=r"lowest loss scale, 3\. Train in bfloat16"):
        scaler.update(True)


@given(OVERFLOWS, OVERFLOWS)
def test_a_resumed_scaler_goes_on_as_without_the_break(before, after):
    first, second = (LossScaler(LossScaling(initial=2.0**64, window=2, hysteresis=3)) for _ in range(2))
    scales(first, before)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert scales(second, after) == scales(first, after)


@pytest.mark.parametrize(
    ("saved", "resumed", "expected"),
    [(None, LossScaling(), 2**16), (LossScaling(), None, 1), (LossScaling(), LossScaling(static=4), 4)],
)
def test_the_state_of_another_kind_of_run_is_left_out(saved, resumed, expected):
    scaler = LossScaler(resumed)
    scaler.load_state_dict(LossScaler(saved).state_dict())
    assert scaler.scale == expected


@pytest.mark.slow
@given(st.integers(1, 4), st.integers(1, 3), st.booleans(), st.sampled_from([1, 3, 64]), OVERFLOWS)
def test_scales_match_deepspeed(window, hysteresis, consecutive, minimum, overflows):
    module = pytest.importorskip("deepspeed.runtime.fp16.loss_scaler")
    theirs = module.DynamicLossScaler(32, window, minimum, hysteresis, consecutive)
    ours = LossScaler(LossScaling(None, 32, window, hysteresis, consecutive, minimum))
    for overflow in overflows:
        try:
            with mock.patch.object(module.dist, "get_rank", return_value=1):
                theirs.update_scale(overflow)
        except Exception as error:
            assert "already at minimum" in str(error)
            with pytest.raises(NumericalError):
                ours.update(overflow)
            return
        assert scales(ours, [overflow]) == [theirs.cur_scale]

"""The sweep itself, on a few types. `make sweep` takes them all."""

import pytest

from tests import sweep
from zoo.inference import head

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "outcome"),
    [("llama", sweep.FUSED), ("deepseek_v3", sweep.PARTLY), ("jamba", sweep.PARTLY), ("xglm", sweep.LEFT)],
)
def test_outcomes(model_type, outcome):
    found, remark = sweep.check(model_type)
    assert found == outcome and "slow path" not in remark, remark


def test_a_wrong_model_is_found_out(monkeypatch):
    linear = head.ops.Linear
    monkeypatch.setattr(head, "_as_linear", lambda layer, binding: linear(layer.weight * 1.001))
    assert sweep.check("llama") == (sweep.WRONG, "the logits are off by 0.001")


def test_a_model_that_stays_large_is_never_built(monkeypatch):
    monkeypatch.setattr(sweep, "MAX_ELEMENTS", 1000)
    outcome, remark = sweep.check("llama")
    assert outcome == sweep.UNBUILT and "MemoryError" in remark

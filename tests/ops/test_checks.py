"""Nothing of the wrong size, type or layout gets as far as a kernel."""

import pytest
import torch

import zoo
from tests.ops.kernel_cases import Maker
from zoo import ops
from zoo.errors import ZooWarning
from zoo.ops import backends
from zoo.ops.abi import abi

CPU = torch.device("cpu")
make = Maker(torch.float32, CPU)
X, SQUARE = torch.ones(2, 8), ops.Linear(torch.ones(8, 8))


def cache(batch=1):
    return make.cache(batch, tokens=2, past=0, kv_heads=2, head_dim=4)


def heads(first=0, count=2):
    return ops.QKV(*[ops.Heads(SQUARE, count, first, 4)] * 3)


BAD_CALLS = {
    "weight too narrow": lambda: ops.linear(X, ops.Linear(torch.ones(8, 7))),
    "weight transposed": lambda: ops.linear(X, ops.Linear(torch.ones(8, 8).t())),
    "bias too short": lambda: ops.linear(X, ops.Linear(torch.ones(8, 8), torch.ones(7))),
    "bias of another type": lambda: ops.linear(X, ops.Linear(torch.ones(8, 8), torch.ones(8).half())),
    "gate too short": lambda: ops.linear(X, SQUARE, gate=ops.Linear(torch.ones(7, 8))),
    "residual too short": lambda: ops.linear(X, SQUARE, residual=torch.ones(1, 8)),
    "no rows": lambda: ops.linear(X[:0], SQUARE),
    "weight on meta": lambda: ops.linear(X, ops.Linear(torch.ones(8, 8, device="meta"))),
    "norm too short": lambda: ops.norm(X, ops.Norm("rms", 0, torch.ones(7))),
    "int32 ids": lambda: ops.embed(torch.zeros(2, dtype=torch.int32), X),
    "heads past the end": lambda: ops.qkv(X, heads(first=1), cache(), 0, norm=None, rope=None),
    "too few heads": lambda: ops.qkv(X, heads(count=1), cache(), 0, norm=None, rope=None),
    "layer past the end": lambda: ops.qkv(X, heads(), cache(), 2, norm=None, rope=None),
    "rope too short": lambda: ops.qkv(X, heads(), cache(), 0, norm=None, rope=torch.ones(1, 4)),
    "rows of another batch": lambda: ops.attention(X, ops.Scoring(1), cache(batch=2), 0),
    "too few slopes": lambda: ops.attention(X, ops.Scoring(1, torch.ones(1)), cache(), 0),
    "a full cache": lambda: cache().point_at(cache().storage, 2, None),
    "another vocabulary": lambda: ops.sample(X, ops.SampleState(torch.zeros(2, dtype=torch.int64), 9)),
    "pad past the end": lambda: ops.SampleState(torch.zeros(2).long(), 9).configure(ops.SampleSettings(pad=9)),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_arguments_are_refused(name):
    with ops.using(ops.select_backend(CPU)), pytest.raises(zoo.ZooError):
        BAD_CALLS[name]()


def test_a_misspelt_struct_field_is_an_error():
    with pytest.raises(AttributeError):
        abi.LinearArgs().residuals = 0


@pytest.mark.parametrize(("name", "value"), [("ZOO_BACKEND", "gpu"), ("ZOO_BACKEND", "cuda"), ("ZOO_CPU_ISA", "mmx")])
def test_an_impossible_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'"):
        ops.select_backend(CPU)


def test_the_instruction_set_can_be_chosen(monkeypatch, isa):
    monkeypatch.setenv("ZOO_CPU_ISA", isa)
    assert ops.select_backend(CPU).detail == isa


def test_without_kernels_the_reference_runs_and_says_so(monkeypatch):
    monkeypatch.setattr(backends, "usable_isas", tuple)
    with pytest.warns(ZooWarning, match="without a C\\+\\+ compiler"):
        assert ops.select_backend(CPU).name == "reference"
    monkeypatch.setenv("ZOO_BACKEND", "cpu")
    with pytest.raises(ValueError, match="compiler"):
        ops.select_backend(CPU)

import gc
import itertools
from types import SimpleNamespace

import pytest
import torch

from zoo.observe import clock, marks
from zoo.observe.meter import Meter

CPU = torch.device("cpu")


def test_the_outermost_phase_is_timed_and_only_inside(monkeypatch):
    ticks, meter = itertools.count(0.0), Meter(CPU)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    with meter, meter:
        with marks.phase("generate"), marks.phase("forward"):
            pass
        for _ in range(2):
            with pytest.raises(KeyError), marks.phase("forward"):
                raise KeyError
    with marks.phase("backward"):
        pass
    assert meter.take().phases == {"generate": 1.0, "forward": 2.0}
    assert meter.take().phases == {} and marks.listeners == []


def test_a_gpu_is_waited_for_only_when_the_times_are_taken(monkeypatch):
    ticks, waits = itertools.count(0, 250), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.milliseconds = next(ticks)

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, end):
            assert self in waits and end in waits
            return end.milliseconds - self.milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    with Meter(torch.device("cuda", 0)) as meter, marks.phase("forward"):
        pass
    assert not waits and meter.take().phases == {"forward": 0.25}


def test_torchs_operators_are_as_before_once_the_meters_are_gone():
    def is_intercepted():
        gc.collect()
        return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")

    before, meters = is_intercepted(), [Meter(CPU, collectives=True) for _ in range(2)]
    meters.pop()
    assert is_intercepted()
    meters.pop()
    assert is_intercepted() == before

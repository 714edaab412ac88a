"""Moments on a device's own timeline. Taking one never waits for a GPU."""

import time
from typing import Any

import torch

Moment = Any  # seconds on the host, or a CUDA event


def now(device: torch.device) -> Moment:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: Moment, end: Moment) -> float:
    """Waits until the device has come to both."""
    if isinstance(start, float):
        return end - start
    start.synchronize()
    end.synchronize()
    return max(0.0, start.elapsed_time(end) / 1e3)

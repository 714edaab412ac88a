"""The most that this device was seen to do, once a process."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from zoo import ops
from zoo.observe import memory
from zoo.observe.speed import time_reading
from zoo.ops.backends import cpu_backend
from zoo.ops.cpu import bandwidth
from zoo.ops.cpu.library import usable_isas
from zoo.ops.training import kernels_for

MATRIX_SIZES = {"cpu": 1024, "cuda": 8192}
SECONDS_A_TRIAL = 0.15


class Rates(NamedTuple):
    """Of matrix products and of reading memory: either a second, or as shares of a ceiling."""

    flops: float
    bytes: float


def ceiling(device: torch.device, dtype: torch.dtype) -> Rates | None:
    """None if there is no memory to measure in."""
    if not memory.fits(2 * bandwidth.SIZE, device):
        return None
    threads = torch.get_num_threads()
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return Rates(_product_rate(device, dtype, threads), _read_rate(device, threads))


@functools.cache
def _product_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """The best of torch's product and zoo's own two."""
    size = MATRIX_SIZES[device.type]
    a = torch.linspace(-1, 1, size * size, device=device).sin_().view(size, size).to(dtype)  # draws no random number
    b, out = a.flip(0), torch.empty_like(a)
    products: list[Callable[[], object]] = [lambda: torch.mm(a, b.t(), out=out)]
    if device.type != "cpu" or not usable_isas() or dtype not in ops.DTYPES:
        return 2 * size**3 / _least_seconds(products[0], device)
    backend = cpu_backend(usable_isas()[0])
    products += [lambda: kernels_for(backend).matmul(a, b.t(), out, dtype), lambda: ops.linear(a, ops.Linear(b))]
    with ops.using(backend):
        return 2 * size**3 / min(_least_seconds(product, device) for product in products)


@functools.cache
def _read_rate(device: torch.device, threads: int) -> float:
    if device.type == "cpu" and usable_isas():
        meter = bandwidth.BandwidthMeter(cpu_backend(usable_isas()[0]), bandwidth.SIZE)
        return max(meter.measure(passes=2) for _ in range(4))
    return time_reading(torch.ones(bandwidth.SIZE // 4, dtype=torch.float32, device=device))


def _least_seconds(run: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < SECONDS_A_TRIAL:  # the first may start a library
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)

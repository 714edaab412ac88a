"""Measures how fast torch's threads can read memory, which bounds decoding."""

import itertools
import statistics
import time

import torch

from zoo.ops.abi import abi
from zoo.ops.cpu import CpuBackend
from zoo.ops.cpu.memory import Arena

SIZE = 512 << 20  # far beyond any cache
# Streams a thread, and prefetch distance. Streams that lie a power of two apart may compete for the same banks.
PATTERNS = tuple(itertools.product((1, 2, 3, 4, 5, 8), (0, 512, 2048, 4096)))


class BandwidthMeter:
    """Finds the fastest way to read on this machine, and then measures with it on demand."""

    def __init__(self, backend: CpuBackend, size: int = SIZE) -> None:
        self._backend = backend
        self._data = Arena.holding([size]).empty(torch.Size([size // 4]), torch.float32).fill_(1)
        trials = [[self._read(pattern) for pattern in PATTERNS] for _ in range(5)]
        medians = [statistics.median(rates) for rates in zip(*trials, strict=True)]
        self._pattern = PATTERNS[medians.index(max(medians))]

    def measure(self, passes: int = 32) -> float:
        """Bytes per second."""
        return statistics.harmonic_mean([self._read(self._pattern) for _ in range(passes)])

    def _read(self, pattern: tuple[int, int]) -> float:
        sums = torch.zeros(torch.get_num_threads(), dtype=torch.float32)
        args = abi.ReadArgs(abi.OP_READ, self._data.data_ptr(), len(self._data), *pattern, sums.data_ptr())
        start = time.perf_counter()
        self._backend.launch(args)
        elapsed = time.perf_counter() - start
        return 4 * float(sums.sum()) / elapsed  # the data are ones, so this counts what was really read

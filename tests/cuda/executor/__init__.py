"""Stands in for `zoo.ops.cuda.gpu.Gpu`: the shipped .cu files run on CPU tensors, behind the same Python code."""

import ctypes
import math
import threading

import torch

from tests.cuda.executor.build import Builder
from tests.cuda.executor.capture import Capture
from zoo.errors import KernelError
from zoo.ops.cuda.plans import Card

ORDERS = ("forward", "reversed", "shuffled")
H100 = Card(arch=90, multiprocessors=132)
MAX_GRID, MAX_THREADS, MAX_SHARED_BYTES, MAX_ARGUMENT_BYTES = (2**31 - 1, 65535, 65535), 1024, 48 << 10, 4096

_running = threading.Lock()  # the fibers are global


class Executor:
    name, device = "executor", torch.device("cpu")

    def __init__(self, builder: Builder, card=H100, order="forward"):
        self.builder, self.card, self.order = builder, card, order
        self.last_blocks = None  # if set, only this many blocks of each grid run
        self.launched, self.graphs, self.replays = [], [], 0
        self._local = threading.local()

    def launch(self, launch, args):
        kernel = self.builder.kernel(launch.kernel)
        check_limits(launch, args, kernel)
        frozen = ctypes.create_string_buffer(bytes(args))  # the driver copies the arguments too
        if capture := getattr(self._local, "capture", None):
            assert launch.kernel in self.launched, "a kernel may not be loaded during a capture"
            capture.add_launch(launch, lambda: self._run(launch, kernel, frozen))
        else:
            self.launched.append(launch.kernel)
            self._run(launch, kernel, frozen)

    def enqueue(self, function):
        """gloo stands in for NCCL, whose collectives a graph captures."""
        if capture := getattr(self._local, "capture", None):
            capture.add_node(function)
        else:
            function()

    def capture(self, function):
        capture = self._local.capture = Capture()
        try:
            with capture.recording():
                function()
        finally:
            self._local.capture = None
        self.graphs.append(capture.launches)

        def replay():
            self.replays += 1
            capture.replay()

        return replay

    def follow(self, earlier):
        return None

    def download(self, tensors):
        copies = [tensor.clone() for tensor in tensors]
        return lambda: [copy.tolist() for copy in copies]

    def _run(self, launch, kernel, args):
        blocks = math.prod(launch.grid)
        first_block = max(0, blocks - (self.last_blocks or blocks))
        numbers = map(ctypes.c_long, (launch.threads, launch.shared_bytes, ORDERS.index(self.order), first_block))
        with _running:
            failure = self.builder.runtime.run_grid(kernel.entry, args, (ctypes.c_uint * 3)(*launch.grid), *numbers)
        assert not failure, failure.decode()


def check_limits(launch, args, kernel):
    fits = {
        "grid": all(1 <= size <= limit for size, limit in zip(launch.grid, MAX_GRID, strict=True)),
        "block": launch.threads == kernel.thread_limit() <= MAX_THREADS and launch.threads % 32 == 0,
        "shared memory": 0 <= launch.shared_bytes <= MAX_SHARED_BYTES,
        "argument": ctypes.sizeof(args) == kernel.argument_bytes() <= MAX_ARGUMENT_BYTES,
    }
    for what, is_valid in fits.items():
        if not is_valid:
            raise KernelError(f"CUDA would refuse the {what} of {launch}")

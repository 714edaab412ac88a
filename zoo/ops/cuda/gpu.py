"""All the code that only a GPU can run. The executor in tests/cuda stands in for this one class."""

import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.ops.cuda.compiler import cubin_for, nvrtc_version
from zoo.ops.cuda.plans import Card, Kernel, Launch

_capturing = threading.Lock()  # torch allows one capture at a time in a process


@contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old graph breaks a capture, and the collector might."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Gpu:
    def __init__(self, device: torch.device) -> None:
        nvrtc_version()  # fails with advice where cuda-bindings or NVRTC is missing
        from cuda.bindings import driver

        properties = torch.cuda.get_device_properties(device)
        self.device, self.name = device, properties.name
        self.card = Card(10 * properties.major + properties.minor, properties.multi_processor_count)
        self._driver = driver
        self._call("cuInit", 0)
        # The primary context is torch's. A new thread may not have it current yet, so each call pushes it.
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", device.index))
        self._functions: dict[Kernel, Any] = {}
        self._anchor: torch.cuda.CUDAGraph | None = None
        self._replaying, self._replay_stream = threading.Lock(), None

    def launch(self, launch: Launch, args: ctypes.Structure) -> None:
        """On torch's current stream. The driver copies `args` before it returns."""
        stream = self._driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(args))
        shape = (*launch.grid, launch.threads, 1, 1, launch.shared_bytes)
        with self._in_context():
            self._call("cuLaunchKernel", self._function(launch.kernel), *shape, stream, ctypes.addressof(parameters), 0)

    def enqueue(self, function: Callable[[], object]) -> None:
        """Runs calls of torch that only queue work on the current stream, so that a capture takes them in."""
        function()

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Records what `function` launches, without running it, and returns a call that replays that."""
        with _capturing, torch.cuda.device(self.device), _without_collection():
            anchor = self._anchor or self._start_pool()
            try:
                graph = self._record(function, anchor.pool())
            except BaseException:
                # A broken capture spoils its pool, and leaves torch's CUDA generator locked until one succeeds.
                # The old pool then goes with its last graph, which matters if the capture ran out of memory.
                self._start_pool()
                raise

        def replay() -> None:
            # Graphs in one pool share scratch memory, so they must never overlap, whatever the callers' streams.
            with self._replaying, torch.cuda.device(self.device):
                self._replay_stream = self.follow(self._replay_stream)
                graph.replay()

        return replay

    def follow(self, earlier: Any) -> Any:
        """Makes the current stream wait for the work on an `earlier` one, if any, and returns it."""
        current = torch.cuda.current_stream(self.device)
        if earlier is not None and earlier != current:
            current.wait_stream(earlier)
        return current

    def download(self, tensors: tuple[Tensor, ...]) -> Callable[[], list[list[int]]]:
        """Starts a copy to pinned memory. The returned call waits for it, but not for later work."""
        copies = [torch.empty_like(t, device="cpu", pin_memory=True).copy_(t, non_blocking=True) for t in tensors]
        copied = torch.cuda.current_stream(self.device).record_event()

        def wait() -> list[list[int]]:
            copied.synchronize()
            return [copy.tolist() for copy in copies]

        return wait

    def _start_pool(self) -> torch.cuda.CUDAGraph:
        """A pool dies with its last graph, and cuBLAS keeps a workspace in it, so a tiny graph holds it."""
        self._capture_stream, scratch = torch.cuda.Stream(self.device), torch.empty(1, device=self.device)
        self._anchor = self._record(scratch.zero_, pool=None)  # never replayed
        return self._anchor

    def _record(self, function: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the caller's stream even if ending the capture fails.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=pool, stream=self._capture_stream, capture_error_mode="thread_local"),
        ):
            function()
        return graph

    def _function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            module = self._call("cuModuleLoadData", cubin_for(kernel, self.card.arch))
            self._functions[kernel] = self._call("cuModuleGetFunction", module, kernel.name.encode())
        return self._functions[kernel]

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _call(self, name: str, *args: Any) -> Any:
        try:
            status, *results = getattr(self._driver, name)(*args)
        except (RuntimeError, OSError, TypeError) as error:  # no driver, or bindings that do not fit it
            raise KernelError(f"{name} could not be called ({error})") from error
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise KernelError(f"{name} failed with {status.name}")
        return results[0] if results else None

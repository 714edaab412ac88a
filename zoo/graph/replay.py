"""Turns a function that only calls ops on fixed buffers into one native call."""

from collections.abc import Callable

from torch import Tensor

from zoo.ops import Backend, using
from zoo.ops.cpu import CpuBackend, Recorder, addresses


class CpuRecording:
    def __init__(self, function: Callable[[], Tensor], backend: CpuBackend) -> None:
        self._backend, self._recorder = backend, Recorder(backend)
        with using(self._recorder):
            self._result = function()
        self._launches = addresses(self._recorder.launches)

    def __call__(self) -> Tensor:
        self._backend.run(self._launches)
        return self._result


def can_record(backend: Backend) -> bool:
    return isinstance(backend, CpuBackend)


def replayable(function: Callable[[], Tensor], backend: Backend, record: bool) -> Callable[[], Tensor]:
    """A callable that does what `function` does. Its result is only valid until it is called again."""
    if record and isinstance(backend, CpuBackend):
        return CpuRecording(function, backend)

    def eager() -> Tensor:
        with using(backend):
            return function()

    return eager

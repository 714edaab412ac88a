"""A function that only calls ops on fixed buffers, made cheap to call again and again."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from zoo.ops import Backend, using
from zoo.ops.cpu import CpuBackend, Recorder, addresses

Function = Callable[[], Tensor]


class Replay:
    """Does what `function` does. The result is only valid until the next call. This base records nothing."""

    lookahead = 0  # how many calls to queue before waiting for an earlier one's result

    def __init__(self, function: Function, backend: Backend) -> None:
        self._function, self._backend = function, backend

    def __call__(self) -> Tensor:
        with using(self._backend):
            return self._function()

    def take_over(self) -> None:
        """Each new user calls this before it touches the buffers."""

    def download(self, *tensors: Tensor) -> Callable[[], list[list[int]]]:
        """A call that gives the values that the tensors have now."""
        values = [tensor.tolist() for tensor in tensors]
        return lambda: values


@contextmanager
def launching_afterwards(backend: Backend) -> Iterator[None]:
    """For code in which only ops read the results of ops. On a CPU they run when the block ends.

    Each large kernel pushes the interpreter out of the caches, so between two of them Python is several times slower.
    """
    if not isinstance(backend, CpuBackend) or backend.library_dtypes:  # torch's products cannot be put off
        yield
        return
    with using(recorder := Recorder(backend)):
        yield
    for launch in recorder.launches:  # one at a time, for Ctrl-C
        launch() if callable(launch) else backend.launch(launch)


class CpuReplay(Replay):
    """A list of launches, which one native call runs inside one thread team. A sum over hosts cuts it in two."""

    def __init__(self, function: Function, backend: CpuBackend) -> None:
        self._recorder = Recorder(backend)
        with using(self._recorder):
            self._result = function()
        self.segments: list[Callable[[], object]] = []
        for is_call, group in itertools.groupby(self._recorder.launches, callable):
            run = list(group)
            self.segments += run if is_call else [functools.partial(backend.run, addresses(run))]

    def __call__(self) -> Tensor:
        for segment in self.segments:
            segment()
        return self._result

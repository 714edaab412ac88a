"""Replay through a CUDA graph, which is trusted only once it has matched an eager run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zoo.errors import GraphError
from zoo.graph.replay import Function, Replay
from zoo.observe import marks
from zoo.ops import Team, using
from zoo.ops.cuda import CudaBackend

# Sets the function's inputs to made-up values that depend on a seed, and returns the buffers that a call changes.
Rehearse = Callable[[int], list[Tensor]]
BUCKET_STEP = 16
LIBRARY_TOLERANCE = 2**-6  # of the largest value: cuBLAS may add in another order inside a graph


def bucket(batch: int) -> int:
    """The batch of the graph that serves `batch`: a power of two, or a multiple of 16."""
    return 1 << (batch - 1).bit_length() if batch <= BUCKET_STEP else -(-batch // BUCKET_STEP) * BUCKET_STEP


@contextmanager
def as_graph_error(team: Team | None) -> Iterator[None]:
    """The eager step has just run, so whatever fails is the graph. If one rank gives it up, all must."""
    try:
        yield
    except Exception as error:
        if team is not None:
            team.largest(1)
        raise GraphError(str(error)) from error
    if team is not None and team.largest(0)[0]:
        raise GraphError("it failed on another rank")


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether a replay's result differs from an eager one by no more than a library's choice of kernel explains."""
    if found.shape != expected.shape or not (expected.is_floating_point() and expected.numel()):
        return torch.equal(found, expected)
    if not torch.equal(found.isfinite(), expected.isfinite()):
        return False
    found, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (found, expected))
    return bool((found - expected).abs().max() <= LIBRARY_TOLERANCE * expected.abs().max())


class CudaReplay(Replay):
    def __init__(
        self, function: Function, backend: CudaBackend, rehearse: Rehearse, record: bool, team: Team | None = None
    ) -> None:
        # Whether a step can run ahead depends on a rank's free memory, and all ranks must run the same steps.
        self.lookahead = int(team is None)
        self._function, self._cuda = function, backend
        self._graph: Callable[[], None] | None = None
        self._stream: Any = backend.gpu.follow(None)
        with marks.unwatched():
            self._prepare(rehearse, record, team)

    def _prepare(self, rehearse: Rehearse, record: bool, team: Team | None) -> None:
        # Compiles and loads every kernel and starts cuBLAS, none of which may happen during a capture.
        rehearse(0)
        # Outside the graphs' pool, where another graph's replay would write over it.
        self._result = torch.zeros_like(self._run_eagerly())
        if record:
            with as_graph_error(team):
                self._graph = self._cuda.gpu.capture(lambda: self._result.copy_(self._run_eagerly()))
            with as_graph_error(team):
                self._check(rehearse)

    def __call__(self) -> Tensor:
        if self._graph is None or marks.watcher is not None:  # a graph would hide its ops from a profile
            return self._run_eagerly()
        return self._replay()

    def _replay(self) -> Tensor:
        assert self._graph is not None
        self._graph()
        return self._result

    def take_over(self) -> None:
        self._stream = self._cuda.gpu.follow(self._stream)

    def download(self, *tensors: Tensor) -> Callable[[], list[list[int]]]:
        return self._cuda.gpu.download(tensors)

    def _run_eagerly(self) -> Tensor:
        with self._cuda.for_step() as backend, using(backend):
            return self._function()

    def _check(self, rehearse: Rehearse) -> None:
        outcomes = []
        for run in (self._replay, self._run_eagerly):
            changed = rehearse(1)
            outcomes.append([tensor.nan_to_num() for tensor in (run(), *changed)])
        if all(map(torch.equal, *outcomes)):
            return
        found, expected = outcomes[0][0], outcomes[1][0]
        by_library = self._cuda.library_multiplies(len(found), self._result.dtype) and not torch.equal(found, expected)
        if not (by_library and is_close(found, expected)):
            raise GraphError("the first replay differs from an eager step")

"""CUDA graphs for whole calls of a function of tensors. Whoever owns these drops them when the function changes."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from zoo import compat
from zoo.errors import GraphError
from zoo.graph.arguments import Arguments
from zoo.graph.cuda import as_graph_error, is_close
from zoo.graph.memo import Memo
from zoo.ops import Team
from zoo.ops.cuda import CudaBackend

MAX_SIGHTINGS = 64


class Tally(Protocol):
    """The counts that the function raises as it runs, under this reentrant lock."""

    @property
    def fallbacks(self) -> Counter[str]: ...

    @property
    def lock(self) -> AbstractContextManager[Any]: ...


class Sightings:
    """Tells which kinds of call are worth a capture, which costs several calls."""

    def __init__(self) -> None:
        self._misses: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def is_due(self, key: Hashable) -> bool:
        """At the 2nd, 4th, 8th... call that finds no graph, so that more kinds than are kept cannot thrash."""
        with self._lock:
            misses = self._misses[key] = self._misses.pop(key, 0) + 1
            if len(self._misses) > MAX_SIGHTINGS:
                del self._misses[next(iter(self._misses))]
        return misses > 1 and misses.bit_count() == 1


class CallGraph:
    """One kind of call, over fixed buffers. It does not hold the function, which may well hold it."""

    def __init__(self, arguments: Arguments, prompt: Tensor | None, memo: Memo) -> None:
        self._inputs = [torch.empty_like(tensor) for tensor in arguments.tensors]
        pairs = zip(arguments.tensors, self._inputs, strict=True)
        self._prompt = next((buffer for tensor, buffer in pairs if tensor is prompt), None)
        self._memo = memo

    def record(
        self, function: Callable[..., Any], arguments: Arguments, backend: CudaBackend, tally: Tally, team: Team | None
    ) -> tuple[Any, GraphError | None]:
        """The call's result, and why there is no graph if there is none. The call's own errors are raised."""

        def run(learns: bool = False) -> Any:
            args, kwargs = arguments.holding(self._inputs)
            with self._memo.serving(self._prompt, learns):
                return function(*args, **kwargs)

        with tally.lock:
            before = tally.fallbacks.copy()
            self._load(arguments.tensors)
            result = compat.map_tensors(Tensor.clone, run(learns=True))  # loads the kernels, which a capture cannot
            self._counts, after = tally.fallbacks - before, tally.fallbacks.copy()
            try:
                with as_graph_error(team):
                    others, expected = self._rehearse(run)  # first, or it needs room beside the graph's memory
                with as_graph_error(team):
                    self._capture(run, result, backend)
                with as_graph_error(team):
                    self._check(others, expected)
            except GraphError as error:
                return result, GraphError(str(error))  # without the frames, which hold the model
            finally:
                tally.fallbacks.subtract(tally.fallbacks - after)  # rehearsals are not the user's calls
        return result, None

    def replay(self, arguments: Arguments, tally: Tally) -> Any:
        self._load(arguments.tensors)
        self._graph()
        if self._counts:
            with tally.lock:
                tally.fallbacks.update(self._counts)
        return compat.map_tensors(Tensor.clone, self._result)

    def _load(self, tensors: list[Tensor]) -> None:
        for buffer, tensor in zip(self._inputs, tensors, strict=True):
            buffer.copy_(tensor)
        self._memo.refresh(self._prompt)

    def _capture(self, run: Callable[[], Any], example: Any, backend: CudaBackend) -> None:
        # Outside the graphs' pool, where another graph's replay would write over it.
        self._result = compat.map_tensors(torch.zeros_like, example)

        def run_into_result() -> None:
            for buffer, tensor in zip(compat.tensors_in(self._result), compat.tensors_in(run()), strict=True):
                buffer.copy_(tensor)

        self._graph = backend.gpu.capture(run_into_result)

    def _rehearse(self, run: Callable[[], Any]) -> tuple[list[Tensor], list[Tensor]]:
        """Other inputs than the capture will see, and their results."""
        own, others = [buffer.clone() for buffer in self._inputs], list(map(_other_values, self._inputs))
        self._load(others)
        results = [tensor.clone() for tensor in compat.tensors_in(run())]
        self._load(own)
        return others, results

    def _check(self, inputs: list[Tensor], expected: list[Tensor]) -> None:
        self._load(inputs)
        self._graph()
        if not all(map(is_close, compat.tensors_in(self._result), expected)):
            raise GraphError("the first replay differs from an eager call")


def _other_values(x: Tensor) -> Tensor:
    """Valid wherever `x` is: an index stays in range, and a mask of integers stays one."""
    x = x.roll(1)
    if x.is_floating_point():
        return x.nan_to_num() * 0.75 + 0.125
    return x if x.dtype == torch.bool or x.is_complex() else torch.where(x > 1, x // 2, x)

"""What an entry keeps between calls: its graphs, its blocks' forms, and what it has computed from the prompt."""

import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from zoo import compat
from zoo.compat import settings
from zoo.errors import ZooWarning
from zoo.graph import Pool
from zoo.graph.arguments import Arguments
from zoo.graph.calls import CallGraph, Sightings
from zoo.graph.memo import Memo
from zoo.inject.blocks.forward import Kept
from zoo.inject.blocks.inventory import RECORDINGS, EntrySnapshot, Unwatchable
from zoo.inject.blocks.state import Fusion
from zoo.ops.cuda import CudaBackend
from zoo.ops.quantized import Quantized

Function = Callable[..., Any]

_warned: weakref.WeakSet[Fusion] = weakref.WeakSet()


class Recordings:
    """For an entry as it stands. They lie on the entry: its blocks hold the Fusion, so there they would be a cycle."""

    def __init__(self, entry: nn.Module) -> None:
        self.snapshot = EntrySnapshot(entry)
        self.device = self.snapshot.device
        self.graphs, self.memos, self.sightings = Pool(), Pool(), Sightings()
        self.forms: Kept = {}
        self.has_failed = False
        self.consuming: set[Hashable] = set()  # kinds of call that empty a list of the caller's

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model has other memory

    def eagerly(self, fusion: Fusion, call: Callable[[], Any], arguments: Arguments, prompt: Tensor | None) -> Any:
        key = prompt is not None and (prompt.shape, prompt.dtype), settings.circumstances(self.device)
        with self.memos.lend(key, lambda: self._memo(fusion)) as memo:
            memo.refresh(prompt)
            with memo.serving(prompt):
                result = call()
        if fusion.graph and len(compat.tensors_in(arguments.tree)) != len(arguments.tensors):
            self.consuming.add(arguments.form)
        return result

    def replayed(
        self, fusion: Fusion, entry: nn.Module, function: Function, arguments: Arguments, prompt: Tensor | None
    ) -> Any:
        """None if the call is left to run eagerly."""
        key = arguments.form, settings.circumstances(self.device)
        is_able = not self.has_failed and arguments.form not in self.consuming
        graph = self.graphs.take(key)
        if all_record(fusion, is_able, is_due=is_able and graph is None and self.sightings.is_due(key)):
            result = self._record(fusion, key, function, arguments, prompt)
            drop_if_stale(entry)
            return result
        if graph is None:
            return None
        result = graph.replay(arguments, fusion)
        self.graphs.put(key, graph)
        return result

    def _record(
        self, fusion: Fusion, key: Hashable, function: Function, arguments: Arguments, prompt: Tensor | None
    ) -> Any:
        graph, backend = CallGraph(arguments, prompt, self._memo(fusion)), fusion.backend_on(self.device)
        assert isinstance(backend, CudaBackend)
        result, error = graph.record(function, arguments, backend, fusion, fusion.team)
        if error is None:
            self.graphs.put(key, graph)
            return result
        self.has_failed, self.graphs = True, Pool()
        if fusion not in _warned:
            _warned.add(fusion)
            warnings.warn(f"Running without CUDA graphs, which is slower: {error}.", ZooWarning, stacklevel=2)
        return result

    def _memo(self, fusion: Fusion) -> Memo:
        device = self.device  # a probe may yet change the back end
        # Codes cannot be edited, and the snapshot notices other ones.
        return Memo(lambda found: fusion.ops_on(device).fingerprint([x for x in found if type(x) is not Quantized]))


def all_record(fusion: Fusion, is_able: bool, is_due: bool) -> bool:
    """Recording runs the model several times, so the ranks that share it must do that together."""
    if fusion.team is None:
        return is_due
    is_any_unable, is_any_due = fusion.team.largest(not is_able, is_due)
    return bool(is_any_due and not is_any_unable)


def recordings_of(entry: nn.Module) -> Recordings | None:
    """None while a hook, someone else's code or training mode needs the model's Python to run."""
    drop_if_stale(entry)
    if (recordings := vars(entry).get(RECORDINGS)) is None:
        try:
            recordings = vars(entry)[RECORDINGS] = Recordings(entry)
        except Unwatchable:
            return None
    return recordings


def drop_if_stale(entry: nn.Module) -> None:
    """Also after a call has run: a replay would not change the model as that may have."""
    if (recordings := vars(entry).get(RECORDINGS)) and not recordings.snapshot.is_current(entry):
        vars(entry).pop(RECORDINGS, None)

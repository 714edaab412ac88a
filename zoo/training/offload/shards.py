"""ZeRO with its shards in files: a unit's weights are read while the one before runs, and its gradients written."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from zoo.checkpoint.rows import own_rows
from zoo.errors import DiskError
from zoo.ops.cpu.memory import HUGE_PAGE, on_huge_pages, return_freed_memory
from zoo.parallel.layout import Layout
from zoo.training.config import Settings
from zoo.training.offload.files import Piece
from zoo.training.offload.state import StateFiles, files_of
from zoo.training.zero import Replicas, Shards

AHEAD_BYTES = 256 << 20  # of the next unit
GROWTH_BYTES = 256 << 20  # of the process, before its heap is trimmed


class DiskShards(Shards):
    def __init__(
        self, model: nn.Module, layout: Layout, settings: Settings, count: Callable[[str], None], files: StateFiles
    ) -> None:
        self.files, self.is_restoring = files, False
        self._masters_by_unit = [[shard.master for shard in unit] for unit in files.units]
        self._unit_of = {master: index for index, unit in enumerate(self._masters_by_unit) for master in unit}
        self._grads = {master: slots["grad"] for master, slots in files.slots.items() if "grad" in slots}
        self._stored: set[Tensor] | None = None  # while gradients are collected: the masters whose slots hold one
        self._process, self._trimmed_at = psutil.Process(), 0
        self._runs_back, self._last_added = False, -1  # the latter is a unit's index
        for shard in (shard for unit in files.units for shard in unit):
            shard.supply_by(partial(self._supply, shard.master))
        for master in self._grads:  # weakly, as the collector does not see through a tensor's hooks
            master.register_post_accumulate_grad_hook(partial(_call_if_alive, weakref.WeakMethod(self._spill)))
        model.register_forward_hook(_after_model)
        super().__init__(model, layout, settings, count)
        files.transfers.settle()
        assert all(files.holds(master) for master in files.slots if own_rows(master)[0].numel()), "FSDP2 moved a shard"
        if self.world.size == 1:  # with nothing to reduce, FSDP2's two float32 copies of each gradient are saved
            self._tables = self._weights

    def announce(self, step: str) -> None:
        self.files.require_intact()
        super().announce(step)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        self.files.squares.clear()  # the user's code has run since
        with self._collecting(), self._backwards():
            return super().backward(*args, **kwargs)

    def meet(self) -> None:
        if not self.is_restoring:
            self.files.require_intact()
        self.files.transfers.settle()
        self.files.evict()
        super().meet()

    def regroup(self) -> None:
        self.files.take_back()
        with self._collecting():
            super().regroup()

    def reduce(self, master: Tensor) -> None:
        super().reduce(master)
        with self.layout.world.together():
            self.files.transfers.check()

    @contextmanager
    def masters(self) -> Iterator[None]:
        try:
            with super().masters(), self.files.mapped():
                yield
        finally:
            self.files.transfers.settle()

    def visit_whole(self, visit: Callable[[nn.Module], None]) -> None:
        self.files.require_intact()
        try:
            with self._backwards():
                return super().visit_whole(visit)
        finally:
            self.files.transfers.settle()

    def recover(self) -> None:
        self.files.transfers.settle()
        super().recover()

    def drop_gradients(self) -> None:
        self.files.transfers.start_over()
        self.files.squares.clear()
        super().drop_gradients()

    def _reduce(self, table: Any, whole: Tensor | None = None) -> None:
        if self.world.size > 1 or self._stored is None or table.master not in self._grads:
            super()._reduce(table, whole)
        elif (grad := table.held) is not None:
            self._add(table.master, grad, self._stored)
            table.drop()
        if table.master in self._grads:
            self._spill(table.master)

    @contextmanager
    def _backwards(self) -> Iterator[None]:
        self._runs_back = True
        try:
            yield
        finally:
            self._runs_back = False

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Inside, the masters show no gradients, so that FSDP2 hands over each new one and adds to no view."""
        if self._stored is not None:
            yield
            return
        stored = self._stored = set()
        try:
            for master in self._grads:
                self._spill(master)
            yield
            for master in self._grads:
                self._spill(master)
        finally:
            self._stored = None
            for master in stored:
                master.grad = self._grads[master].view
            self.files.transfers.settle()

    def _spill(self, master: Tensor) -> None:
        """Outside of `_collecting` a gradient stays where it is, until the next one begins."""
        if self._stored is not None and (grad := master.grad) is not None:
            master.grad = None
            if not self._grads[master].is_shown_by(grad):
                self._add(master, grad, self._stored)
            self._stored.add(master)

    @torch.no_grad()
    def _add(self, master: Tensor, grad: Tensor, stored: set[Tensor]) -> None:
        slot, transfers, adds = self._grads[master], self.files.transfers, master in stored
        try:
            self.files.fill_gradient(slot, grad, adds)
        except DiskError as error:  # the other ranks still need this one, so it is raised at the step
            transfers.mark_lost(slot.pieces[0], str(error))
        stored.add(master)
        if adds and (index := self._unit_of[master]) != self._last_added:
            self._last_added = index
            earlier = (other for other in reversed(self._unit(index - 1)) if other in stored)
            transfers.hint(self._pieces(earlier, "grad"), AHEAD_BYTES)

    def _supply(self, master: Tensor, values: Tensor) -> None:
        transfers, index = self.files.transfers, self._unit_of[master]
        if master is self._masters_by_unit[index][0]:
            self._trim_heap()
            following = index - 1 if self._runs_back else index + 1
            transfers.hint(self._pieces(self._unit(index), "weight"), AHEAD_BYTES)
            if following:  # the outermost unit is gathered first, and stays
                transfers.hint(self._pieces(self._unit(following), "weight"), AHEAD_BYTES)
        transfers.load(self.files.slots[master]["weight"].pieces, on_huge_pages(values, 2 * HUGE_PAGE), master.dtype)

    def _trim_heap(self) -> None:
        """Small tensors that stay split the holes that each unit's weights leave, until those add up to the model."""
        resident = self._process.memory_info().rss
        self._trimmed_at = min(self._trimmed_at, resident)
        if resident > self._trimmed_at + GROWTH_BYTES:
            return_freed_memory()
            self._trimmed_at = self._process.memory_info().rss

    def _unit(self, index: int) -> list[Tensor]:
        return self._masters_by_unit[index] if 0 <= index < len(self._masters_by_unit) else []

    def _pieces(self, masters: Iterable[Tensor], kind: str) -> Iterator[Piece]:
        return (piece for master in masters for piece in self.files.slots[master][kind].pieces)


@contextmanager
def restoring(zero: Replicas) -> Iterator[None]:
    """Around the load of a checkpoint, which is all that a half-updated engine still does."""
    if not isinstance(zero, DiskShards):
        yield
        return
    zero.is_restoring = True
    try:
        yield
        with zero.layout.world.together():
            zero.files.flush()
        zero.files.damage = None
    finally:
        zero.is_restoring = False


def _after_model(model: nn.Module, args: Any, output: Any) -> None:
    """What was read ahead in vain would miss an edit of the weights."""
    if files := files_of(model):
        files.transfers.settle()


def _call_if_alive(method: Callable[[], Any], master: Tensor) -> None:
    if bound := method():
        bound(master)

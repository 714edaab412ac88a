"""The masters, their gradients and Adam's moments, in files.

Each is a view of a mapped file, so checkpoints, export and access by name treat it like any other tensor. A step
never touches those views. It moves the same bytes by direct I/O, and the two ways take turns.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo.checkpoint.rows import own_rows
from zoo.compat.fsdp_storage import Shard, shards_by_unit
from zoo.disk import whole_blocks
from zoo.errors import DiskError
from zoo.parallel import World
from zoo.training.config import Settings
from zoo.training.offload.files import Piece, WorkFile, choose_folder
from zoo.training.offload.transfers import Transfers

FILES = "_zoo_state_files"
MOMENTS = ("exp_avg", "exp_avg_sq")
SWEEP_SECONDS = 0.05


@dataclass(eq=False)
class Slot:
    """The place of one shard. Its padding is zeros."""

    pieces: list[Piece]
    flat: Tensor
    view: Tensor  # like the master
    is_used: bool = False  # it may hold something other than zeros

    def is_shown_by(self, tensor: Tensor) -> bool:
        return tensor is self.view or own_rows(tensor)[0].untyped_storage().data_ptr() == self.flat.data_ptr()


class StateFiles:
    def __init__(self, model: nn.Module, settings: Settings, world: World) -> None:
        """Collective. Moves the shards of a model that FSDP2 has just been applied to."""
        self.world, self.transfers = (
            world,
            Transfers(settings.disk, settings.pin_memory and world.device.type == "cuda"),
        )
        self.units = [[shard for shard in unit if shard.padded_count] for unit in shards_by_unit(model)]
        self.slots: dict[Tensor, dict[str, Slot]] = {}  # by master: "weight", and "grad" and MOMENTS if it trains
        self.squares: dict[Slot, Tensor] = {}  # of gradients, as they were written; an edit of a view goes unseen
        self.squares_of: Callable[[Tensor], Tensor] | None = None  # the optimizer's kernel
        self.damage: str | None = None  # what has left the weights half-updated
        self._borrower: threading.Thread | None = None
        self._addresses = set[int]()
        with world.together():
            folder = choose_folder(settings.disk.folder)
            # Apart, as gradients are written while a checkpoint reads the rest through the mapping.
            self._files = WorkFile(folder), WorkFile(folder)
            self._lay_out([shard for unit in self.units for shard in unit])
        vars(model)[FILES] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model has its weights in memory

    def holds(self, tensor: Tensor) -> bool:
        return own_rows(tensor)[0].untyped_storage().data_ptr() in self._addresses

    def fill(self, slot: Slot, tensor: Tensor, adds: bool = False, see: Callable[[Tensor], None] | None = None) -> None:
        """From this rank's rows of `tensor`."""
        rows = own_rows(tensor)[0].flatten()
        if len(rows) < len(slot.flat):
            rows = nn.functional.pad(rows, (0, len(slot.flat) - len(rows)))
        slot.is_used = True
        self.transfers.store(slot.pieces, rows, slot.flat.dtype, adds, see)

    def fill_gradient(self, slot: Slot, grad: Tensor, adds: bool) -> None:
        """Takes its squares on the way, which saves reading it for the norm."""
        self.squares.pop(slot, None)
        if (squares_of := self.squares_of) is None:
            return self.fill(slot, grad, adds)
        sums = list[Tensor]()
        self.fill(slot, grad, adds, lambda numbers: sums.append(squares_of(numbers).flatten()))
        self.squares[slot] = torch.cat(sums)
        return None

    def clear(self, slot: Slot) -> None:
        if slot.is_used:
            self.transfers.store(slot.pieces, slot.flat.new_zeros(1).expand(len(slot.flat)), slot.flat.dtype)
            self.transfers.settle()
        slot.is_used = True

    def evict(self) -> None:
        for file in self._files:
            file.evict()

    def flush(self) -> None:
        """Raises if a write through the views has failed."""
        for file in self._files:
            file.flush()

    @contextmanager
    def mapped(self, writes: bool = False) -> Iterator[None]:
        """Around code that may touch all the views. A thread evicts behind it, or they would all end up in memory."""
        done = threading.Event()

        def sweep() -> None:
            while not done.wait(SWEEP_SECONDS):
                self.evict()

        (sweeper := threading.Thread(target=sweep, name="zoo-evict", daemon=True)).start()
        try:
            yield
            if writes:
                self.flush()
        finally:
            done.set()
            sweeper.join()
            self.evict()

    def lend_to(self, reader: threading.Thread) -> None:
        """Masters and moments stay as they are until that thread, which is running, has ended."""

        def watch() -> None:
            with self.mapped():
                reader.join()

        self._borrower = threading.Thread(target=watch, name="zoo-lend", daemon=True)
        self._borrower.start()

    def take_back(self) -> None:
        """Call before a change to masters or moments."""
        if self._borrower is not None:
            self._borrower.join()

    def require_intact(self) -> None:
        if self.damage:
            raise DiskError(
                f"An optimizer step stopped half-way, so only some weights were updated ({self.damage}). "
                "Call load_checkpoint before anything else."
            )

    def _lay_out(self, shards: list[Shard]) -> None:
        state, grads = self._files
        ends, places = dict.fromkeys(self._files, 0), []
        for shard in shards:
            size = shard.padded_count * shard.master.dtype.itemsize
            for kind in ("weight", "grad", *MOMENTS) if shard.master.requires_grad else ("weight",):
                file = grads if kind == "grad" else state
                places.append((shard, kind, self.transfers.pieces(file, ends[file], size)))
                ends[file] += whole_blocks(size)
        state.require_room(sum(ends.values()))
        for file, size in ends.items():
            file.reserve(size)
        for shard, kind, pieces in places:
            flat = pieces[0].file.view(pieces[0].offset, shard.padded_count, shard.master.dtype)
            if kind == "weight":
                if not shard.master.is_meta:
                    self.transfers.store(pieces, shard.padded, flat.dtype)
                shard.move_to(flat)
            self.slots.setdefault(shard.master, {})[kind] = Slot(pieces, flat, shard.sharded(flat))
            self._addresses.add(flat.data_ptr())
        self.transfers.settle()
        self.transfers.check()


def files_of(model: nn.Module) -> StateFiles | None:
    return vars(model).get(FILES)

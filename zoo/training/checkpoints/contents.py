"""What a checkpoint holds: taking it from a run, and putting it back only once all of it is known to fit."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from zoo.checkpoint.held import Held
from zoo.parallel.world import World
from zoo.training.checkpoints import generators
from zoo.training.checkpoints.codec import decode, encode, refusal
from zoo.training.checkpoints.layout import Box, Offer, offer, parts_of
from zoo.training.checkpoints.model_state import ModelState, difference
from zoo.training.checkpoints.optimizer_state import OptimizerState, kind_of
from zoo.training.checkpoints.reader import Reader

EXTRA_STATE = "extra_state/"


@dataclass
class Snapshot:
    """One rank's view of the run. Its tensors are the live ones."""

    index: dict[str, Any]
    shared: dict[str, dict[Box, torch.Tensor]]  # parts of the index's tensors; any rank that has one may write it
    offers: dict[str, Offer]
    note: str  # this rank's own state, as JSON
    own: dict[str, torch.Tensor]  # and its tensors
    fingerprints: dict[str, str]


class Contents:
    """Serves one save or one load."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        scaler: Any,
        world: World,
        skips_frozen: bool = False,
    ) -> None:
        self.world, self.scheduler = world, scheduler
        self.model = ModelState(module, skips_frozen)
        self.optimizer = OptimizerState(optimizer, self.model)
        # State that is small enough to try out and take back: a getter and a setter for each.
        self.small: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
            EXTRA_STATE + path: (part.get_extra_state, part.set_extra_state)
            for path, part in self.model.with_extra_state.items()
        }
        for name, part in (("scheduler", scheduler), ("scaler", scaler)):
            if part is not None:
                self.small[name] = (part.state_dict, part.load_state_dict)
        self.undo: list[Callable[[], Any]] = []

    def snapshot(self, counters: dict[str, int], state: Any) -> Snapshot:
        tensors: dict[str, torch.Tensor] = {}
        places: dict[str, Held] = {}  # of those tensors that lie as a parameter does, beyond ZeRO
        index = {"optimizer": self.optimizer.describe(tensors, places), "model": self.model.describe(tensors, places)}
        if self.world.rank:  # buffers may differ between ranks, and rank 0's are saved
            buffers = {key for key in tensors.keys() & index["model"]["tensors"].values() if is_buffer(tensors[key])}
            tensors = {name: tensor for name, tensor in tensors.items() if name not in buffers}
        else:
            index["small"] = {name: encode(get(), (name,), tensors) for name, (get, _) in self.small.items()}
            index["counters"] = encode(counters, ("counters",), tensors)
        own: dict[str, torch.Tensor] = {}
        streams = generators.capture(self.world.device)
        note = {"state": encode(state, ("state",), own), "generators": encode(streams, ("generators",), own)}
        for name, tensor in own.items():
            if isinstance(tensor, DTensor):
                raise refusal(tuple(name.split("/")), "a DTensor (call its full_tensor or to_local)")
        shared = {name: parts_of(tensor, places.get(name), copies=False) for name, tensor in tensors.items()}
        return Snapshot(
            index=index | {"scheduler_kind": kind_of(self.scheduler)},
            shared=shared,
            offers={name: offer(tensor, places.get(name), shared[name]) for name, tensor in tensors.items()},
            note=json.dumps(note, separators=(",", ":")),
            own=own,
            fingerprints=generators.fingerprints(streams),
        )

    def prepare(self, reader: Reader, dp_ranks: list[int], in_step_now: list[str], weights_only: bool = False) -> None:
        """Checks everything and loads the small state, which `take_back` undoes. `dp_ranks` has each rank's."""
        index, world = reader.index, self.world
        self.model.check(reader)
        # Ranks of one dp_rank must go on with the same data, so in another layout they all follow one saved rank.
        saved_ranks, dp_rank = reader.dp_ranks, dp_ranks[world.rank]
        same_size = max(saved_ranks) == max(dp_ranks)
        own = reader.own(world.rank if saved_ranks == dp_ranks else saved_ranks.index(dp_rank) if same_size else 0)
        self.result = decode(index["counters"], reader.whole), own["state"]

        if weights_only:
            self._load_small(reader, (EXTRA_STATE,))
            return
        self.packed = self.optimizer.check(reader)
        if index["scheduler_kind"] != kind_of(self.scheduler):
            raise reader.foreign(f"the scheduler is {index['scheduler_kind']} there and {kind_of(self.scheduler)} here")
        self.undo += [partial(group.update, dict(group)) for group in self.optimizer.optimizer.param_groups]
        self._load_small(reader, (EXTRA_STATE, "scheduler", "scaler"))

        self.undo.append(partial(generators.restore, generators.capture(world.device), world.device))
        generators.restore(own["generators"], world.device)
        if not same_size:
            # One saved dp_rank does not tell whether the script seeds its ranks alike, but the present ranks do.
            shared = index["generators_in_step"] if max(saved_ranks) else in_step_now
            generators.branch(own["generators"], shared, dp_rank, world.device)

    def _load_small(self, reader: Reader, prefixes: tuple[str, ...]) -> None:
        stored = reader.index["small"]
        there, here = ([name for name in side if name.startswith(prefixes)] for side in (stored, self.small))
        if unlike := difference(there, here):
            raise reader.foreign(unlike)
        for name in here:
            (get, put), saved = self.small[name], decode(stored[name], reader.whole)
            self.undo.append(partial(put, copy.deepcopy(get())))
            try:
                put(saved)
            except Exception as error:
                raise reader.foreign(f"the {name} here does not take the saved state ({error!r})") from error

    def take_back(self) -> None:
        while self.undo:
            self.undo.pop()()

    def load(self, reader: Reader, weights_only: bool = False) -> None:
        self.model.load(reader)
        if weights_only:
            return
        self.optimizer.load(reader, self.packed)
        if self.scheduler is not None:  # again, since one that sets the rates as it loads must have the last word
            self.scheduler.load_state_dict(decode(reader.index["small"]["scheduler"], reader.whole))


def is_buffer(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter | DTensor)


def merge(indices: list[dict[str, Any]]) -> dict[str, Any]:
    """Rank 0's index, plus the optimizer state of parameters that only other ranks hold or have stepped."""
    states = {name: tree for index in reversed(indices) for name, tree in index["optimizer"]["state"].items()}
    return indices[0] | {"optimizer": indices[0]["optimizer"] | {"state": states}}

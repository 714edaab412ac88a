"""Saving and loading as a series of stages. After each, all ranks go on or all raise."""

import json
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from zoo.errors import CheckpointError, InputError, ZooError
from zoo.parallel.holdings import holdings_of
from zoo.parallel.world import World
from zoo.training.checkpoints import generators
from zoo.training.checkpoints.contents import Contents, merge
from zoo.training.checkpoints.folder import begin, check_tag, choose, commit, list_checkpoints, log, sweep
from zoo.training.checkpoints.layout import assign, stored_pieces
from zoo.training.checkpoints.manifest import Manifest, index_name, rank_name, write_file
from zoo.training.checkpoints.reader import Reader
from zoo.training.checkpoints.tensor_file import serialize
from zoo.training.offload.state import files_of

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
UNSHARED = "Give every rank the same folder, on a file system that all of them share."


def stage(gather: Gather, doing: str, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. Unlike `World.together`, this also serves a thread's own group."""
    result = failure = None
    try:
        result = work()
    except Exception as error:
        failure = error
        if not isinstance(error, ZooError):
            failure = CheckpointError(f"{doing} failed: {type(error).__name__}: {error}")
            failure.__cause__ = error
    outcomes = gather((result, failure))
    if failure is not None:
        raise failure
    for rank, (_, other) in enumerate(outcomes):
        if other is not None:
            raise type(other)(f"On rank {rank}: {other}")
    return [result for result, _ in outcomes]


def check_same(tags: list[str | None]) -> None:
    if len(set(tags)) > 1:
        raise InputError(f"The ranks passed different tags or options: {tags}. Pass the same on every rank.")


class Background(threading.Thread):
    """A save in flight. It is no daemon, so the interpreter waits for it."""

    def __init__(self, folder: Path, work: Callable[[], None]) -> None:
        super().__init__(name="zoo-checkpoint", daemon=False)
        self.folder, self.work = folder, work
        self.error: str | None = None

    def run(self) -> None:
        try:
            self.work()
        except Exception as error:
            self.error = f"An asynchronous save into {self.folder} failed. {error}"
            log.error(self.error)  # the script may end without asking
        finally:
            del self.work  # frees the copy of the state


class Checkpointer:
    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        scaler: Any,
        world: World,
        keep: int | None,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise InputError(f"keep_checkpoints is {keep!r}. Pass a positive integer, or None to keep all.")
        self.module, self.optimizer, self.scheduler, self.scaler = module, optimizer, scheduler, scaler
        self.world, self.keep, self.disk = world, keep, files_of(module)
        self.dp_rank = holdings.layout.data.rank if (holdings := holdings_of(module)) else world.rank
        self.skips_frozen = False  # for a run whose frozen weights come from elsewhere, such as an adapter's base
        self.pending: Background | None = None
        self.group: dist.ProcessGroup | None = None

    def contents(self) -> Contents:
        return Contents(self.module, self.optimizer, self.scheduler, self.scaler, self.world, self.skips_frozen)

    def save(
        self, folder: str | os.PathLike[str], tag: str, counters: dict[str, int], state: Any, asynchronous: bool
    ) -> Path:
        """Collective. If `asynchronous`, returns once the state is copied to host memory."""
        root, rank = self._claim(folder), self.world.rank
        run = partial(stage, self.world.gather, f"Saving into {root}")
        snapshots = []

        def describe() -> tuple[Any, ...]:
            check_tag(tag)
            snapshot = self.contents().snapshot(counters, state)
            snapshots.append(snapshot)
            call = tag + " (asynchronous)" * bool(asynchronous)
            return call, snapshot.index, snapshot.offers, snapshot.fingerprints, self.dp_rank

        tags, indices, offers, fingerprints, dp_ranks = map(list, zip(*run(describe), strict=True))
        check_same(tags)
        snapshot, table = snapshots.pop(), assign(offers)
        in_step = generators.in_step(fingerprints, dp_ranks)
        index = merge(indices) | {"tensors": table, "dp_ranks": dp_ranks, "generators_in_step": in_step}
        tensors = {
            key: snapshot.shared[name][box]
            for name, entry in table.items()
            for writer, key, box in stored_pieces(name, entry)
            if writer == rank
        } | snapshot.own
        if asynchronous:
            run(lambda: tensors.update({name: self._kept(tensor) for name, tensor in tensors.items()}))
        name, sequence = run(lambda: begin(root, tag) if rank == 0 else ("", 0))[0]
        staging = root / name

        def write() -> dict[str, Any]:
            if not staging.is_dir():
                raise CheckpointError(f"Rank {rank} does not see {staging}, which rank 0 made. {UNSHARED}")
            files = {rank_name(sequence, rank): serialize(tensors, snapshot.note)}
            if rank == 0:
                files[index_name(sequence)] = iter([json.dumps(index, separators=(",", ":")).encode()])
            return {name: write_file(staging / name, chunks) for name, chunks in files.items()}

        def finish(gather: Gather) -> None:
            run = partial(stage, gather, f"Saving {root / tag}")
            try:
                files = {name: entry for written in run(write) for name, entry in written.items()}
                manifest = Manifest(sequence, tag, self.world.size, files)
                run(lambda: commit(staging, manifest) if rank == 0 else None)
            except CheckpointError:
                run(lambda: sweep(root) if rank == 0 else None)
                raise
            run(lambda: sweep(root, self.keep) if rank == 0 else None)

        if asynchronous:
            if self.group is None and self.world.size > 1:
                self.group = self.world.new_host_group()
            self.pending = Background(root, partial(finish, self._gather_in_background))
            self.pending.start()
            if self.disk:
                self.disk.lend_to(self.pending)
        else:
            finish(self.world.gather)
        return Path(folder) / tag

    def load(
        self, folder: str | os.PathLike[str], tag: str | None, weights_only: bool = False
    ) -> tuple[dict[str, int], Any]:
        """Collective. Returns the counters and the user's state. A refusal leaves the run as it was."""
        root, world = self._claim(folder), self.world
        run = partial(stage, world.gather, f"Loading from {root}")

        def describe() -> tuple[Any, ...]:
            if tag is not None:
                check_tag(tag)
            call = f"{tag} (weights only)" if weights_only else tag
            return call, generators.fingerprints(generators.capture(world.device)), self.dp_rank

        tags, fingerprints, dp_ranks = map(list, zip(*run(describe), strict=True))
        check_same(tags)
        path = root / run(lambda: choose(root, tag) if world.rank == 0 else "")[0]
        try:
            manifest = self._verify(path)
        except CheckpointError as error:
            others = ", ".join(other.name for other in list_checkpoints(root)[::-1] if other != path)
            if not others:
                raise
            raise CheckpointError(f"{error} Other tags in {root}, newest first: {others}.") from error

        ready: list[tuple[Contents, Reader]] = []

        def prepare() -> None:
            contents, reader = self.contents(), Reader(path, manifest)
            ready.append((contents, reader))
            contents.prepare(reader, dp_ranks, generators.in_step(fingerprints, dp_ranks), weights_only)

        try:
            stage(world.gather, f"Reading {path / index_name(manifest.sequence)}", prepare)
        except BaseException:
            for contents, _ in ready:
                contents.take_back()
            raise
        ((contents, reader),) = ready
        try:
            run(lambda: contents.load(reader, weights_only))
        except CheckpointError as error:
            raise CheckpointError(f"{error}. The model is partly loaded: load again before you train it.") from error
        return contents.result

    def wait(self) -> None:
        """Returns when the last asynchronous save is durable, or raises its error, once."""
        if self.pending is not None:
            self.pending.join()
            error, self.pending = self.pending.error, None
            if error:
                raise CheckpointError(error)

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        """As it is now, for a save in the background. What lies on a disk is lent instead, as it may not fit."""
        return tensor if self.disk and self.disk.holds(tensor) else tensor.detach().to("cpu", copy=True)

    def _claim(self, folder: str | os.PathLike[str]) -> Path:
        """The absolute path of `folder`, once no engine of this process is writing there."""
        self.wait()
        root = Path(folder).resolve()
        for thread in threading.enumerate():
            if isinstance(thread, Background) and thread.folder in (root, root.parent):
                thread.join()
        return root

    def _verify(self, path: Path) -> Manifest:
        run = partial(stage, self.world.gather, f"Checking {path}")

        def read() -> Manifest:
            if not path.is_dir():
                raise CheckpointError(f"Rank {self.world.rank} does not see {path}. {UNSHARED}")
            manifest = Manifest.read(path)
            manifest.check_sizes(path)
            return manifest

        manifest, *others = run(read)
        if any(other != manifest for other in others):
            raise CheckpointError(f"The ranks see different checkpoints at {path}. {UNSHARED}")
        run(lambda: manifest.check_hashes(path, self.world.rank, self.world.size))
        return manifest

    def _gather_in_background(self, value: Any) -> list[Any]:
        values = [value] * self.world.size
        if self.group is not None:
            with self.world.guard():
                dist.all_gather_object(values, value, self.group)
        return values

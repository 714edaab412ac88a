"""The ranks of a job, and the small exchanges that keep them in step."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zoo.errors import DistributedError, InputError
from zoo.parallel import failures, startup
from zoo.parallel.failures import Failure

T = TypeVar("T")

# Groups cost sockets and threads, so all Worlds share them for as long as the default group lives.
_shared: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class World:
    """Every method but `guard` is collective: all ranks call it, in the same order."""

    rank: int
    size: int
    local_size: int  # the ranks on this host
    device: torch.device
    timeout: timedelta = field(default_factory=startup.timeout)
    family: tuple[tuple[int, ...], ...] = ()  # for a part of the job: the job's ranks in each such part

    def part(self, family: Sequence[Sequence[int]]) -> "World":
        """That one of `family` which holds this rank. All ranks of the job must ask for a part's new `mesh` at once."""
        if len(family) == 1:
            return self
        (own,) = (ranks for ranks in family if self.rank in ranks)
        part = replace(self, rank=own.index(self.rank), size=len(own), family=tuple(map(tuple, family)))
        if part.size > 1:
            part._host_group(), part.mesh(part.size)
        return part

    @property
    def group(self) -> dist.ProcessGroup:
        """For tensors on the device."""
        return self.mesh(self.size).get_group()

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, torch.float64, dist.ReduceOp.SUM)

    def max(self, values: Sequence[int]) -> list[int]:
        return self._reduce(values, torch.int64, dist.ReduceOp.MAX)

    def barrier(self) -> None:
        self.max([0])

    def gather(self, value: T) -> list[T]:
        """Every rank's small Python object, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.guard():
                dist.all_gather_object(values, value, self._host_group())
        return values

    def require_same(self, mine: dict[str, Any]) -> None:
        """Raises on all ranks, naming an entry in which one differs from rank 0."""
        first, *others = self.gather(mine)
        for rank, other in enumerate(others, 1):
            for name in sorted(name for name in first | other if first.get(name) != other.get(name)):
                raise InputError(
                    f"Ranks 0 and {rank} differ in {name}: {first.get(name)} and {other.get(name)}. "
                    "Pass the same model and settings on every rank."
                )

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. Nothing in it may skip a collective by raising."""
        try:
            with self.guard():
                yield
        except Exception as error:
            if not failures.lost_contact(error):  # or there would be a second time-out to sit through
                with suppress(DistributedError):
                    self._share(Failure.of(error))
            raise
        if failed := self._share(None):
            raise failures.root_cause(failed)

    def guard(self) -> AbstractContextManager[None]:
        """Turns a closed connection or a time-out into a DistributedError, and explains a memory cap that is hit."""
        return failures.guard(dist.get_rank() if self.family else self.rank, self.timeout)

    def new_host_group(self) -> dist.ProcessGroup:
        """A gloo group of all ranks, whose traffic cannot mix with any other's."""
        self._need_default_group()
        with self.guard():
            if self.family:
                return dist.new_subgroups_by_enumeration(list(map(list, self.family)), self.timeout, "gloo")[0]
            return dist.new_group(backend="gloo", timeout=self.timeout)

    def mesh(self, shard_size: int) -> DeviceMesh:
        """Runs of `shard_size` ranks along "shard", and if there are several runs, "replicate" across them."""
        if shard_size < 1 or self.size % shard_size:
            raise InputError(f"{self.size} ranks do not split into groups of {shard_size}. Use a divisor of that.")
        self._need_default_group()
        return self.cached((self.device.type, shard_size), lambda: self._new_mesh(shard_size))

    def _new_mesh(self, shard_size: int) -> DeviceMesh:
        # The groups that DeviceMesh makes by itself have torch's default time-out.
        def group(rows: torch.Tensor) -> dist.ProcessGroup:
            on_gpus = self.device.type == "cuda" and startup.gpu_backend() == "nccl"
            backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"  # offloaded shards are reduced on the CPU
            with self.guard():
                return dist.new_subgroups_by_enumeration(rows.tolist(), self.timeout, backend)[0]

        grids = torch.tensor(self.family or [range(self.size)], device="cpu").unflatten(1, (-1, shard_size))
        if shard_size == self.size:
            return DeviceMesh.from_group(group(grids[:, 0]), self.device.type, mesh_dim_names=("shard",))
        groups = [group(grids.mT.flatten(0, 1)), group(grids.flatten(0, 1))]
        own = next(grid for grid in grids if dist.get_rank() in grid)
        return DeviceMesh.from_group(groups, self.device.type, own, mesh_dim_names=("replicate", "shard"))

    def _reduce(self, values: Sequence[float], dtype: torch.dtype, operation: Any) -> list[Any]:
        tensor = torch.tensor(values, dtype=dtype, device="cpu")
        if self.size > 1:
            with self.guard():
                dist.all_reduce(tensor, operation, self._host_group())
        return tensor.tolist()

    def _share(self, failure: Failure | None) -> dict[int, Failure]:
        if not self.max([failure is not None])[0]:
            return {}
        return {rank: found for rank, found in enumerate(self.gather(failure)) if found}

    def _host_group(self) -> dist.ProcessGroup:
        # Not the default group, which may lack a CPU back end or have another time-out.
        return self.cached("host", self.new_host_group)

    def _need_default_group(self) -> None:
        if self.size == 1 and not dist.is_initialized():
            startup.start_group(0, 1, dist.HashStore())

    def cached(self, key: Any, make: Callable[[], T]) -> T:
        if not dist.is_initialized():
            raise DistributedError("The process group was destroyed. Call destroy_process_group after training.")
        cache = _shared.setdefault(dist.group.WORLD, {})
        if (key := (key, self.timeout, self.family)) not in cache:
            cache[key] = make()
        return cache[key]


def join_world(device: torch.device | None = None) -> World:
    """Takes the default process group, or creates it under a launcher. A lone process gets none."""
    place = startup.find_place()
    device = startup.claim_device(device, place)
    if not (dist.is_available() and dist.is_initialized()):
        if place is None or place.size == 1:
            return World(0, 1, 1, device)
        with failures.guard(place.rank, startup.timeout()):
            startup.start_group(place.rank, place.size)
    world, host = World(dist.get_rank(), dist.get_world_size(), 1, device), socket.gethostname()
    return replace(world, local_size=world.cached("hosts", lambda: world.gather(host)).count(host))

"""Record and replay."""

from zoo.graph.cuda import CudaReplay, Rehearse, bucket
from zoo.graph.pool import Pool
from zoo.graph.replay import CpuReplay, Function, Replay, launching_afterwards
from zoo.ops import Backend, Team
from zoo.ops.cpu import CpuBackend
from zoo.ops.cuda import CudaBackend

__all__ = ["Pool", "Replay", "can_record", "fills_batches", "launching_afterwards", "recorded_batch", "replayable"]


def can_record(backend: Backend) -> bool:
    return isinstance(backend, (CpuBackend, CudaBackend))


def fills_batches(backend: Backend) -> bool:
    """Whether a recording serves smaller batches too. Spare rows cost a GPU little, and a capture much."""
    return isinstance(backend, CudaBackend)


def recorded_batch(backend: Backend, batch: int) -> int:
    return bucket(batch) if fills_batches(backend) else batch


def replayable(
    function: Function, backend: Backend, rehearse: Rehearse, record: bool, team: Team | None = None
) -> Replay:
    if isinstance(backend, CudaBackend):
        return CudaReplay(function, backend, rehearse, record, team)
    return CpuReplay(function, backend) if record and isinstance(backend, CpuBackend) else Replay(function, backend)

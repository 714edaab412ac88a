"""`deepspeed.comm`: torch's collectives, whose names and arguments DeepSpeed repeats."""

import os
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import (
    ReduceOp,
    all_gather,
    all_gather_into_tensor,
    all_gather_object,
    all_reduce,
    all_to_all_single,
    barrier,
    broadcast,
    broadcast_object_list,
    destroy_process_group,
    gather,
    get_rank,
    get_world_size,
    is_available,
    is_initialized,
    new_group,
    recv,
    reduce,
    reduce_scatter_tensor,
    scatter,
    send,
)

from zoo.deepspeed import refusals
from zoo.errors import InputError, UnsupportedError
from zoo.parallel import join_world, startup

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "gather",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "is_available",
    "is_initialized",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]
__getattr__ = refusals.for_module(__name__)
DEFAULT_PORT = 29500


def get_local_rank() -> int:
    place = startup.find_place()
    return place.local_rank or 0 if place else 0


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = DEFAULT_PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch's default group, if there is none. A lone process gets one too, so that collectives work."""
    if dist_backend not in (None, "nccl", "gloo"):
        raise UnsupportedError(f"zoo runs on NCCL and gloo, not on {dist_backend!r}. Leave dist_backend out.")
    if timeout is not None:
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise InputError(f"timeout is {timeout!r}. Pass a positive datetime.timedelta.")
        os.environ["ZOO_TIMEOUT"] = str(timeout.total_seconds())  # which zoo's own groups follow too
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise InputError("dist_init_required is False, but there is no process group. Start one, or leave it out.")
    if init_method is not None or rank >= 0 or world_size >= 0:
        startup.claim_device(None, startup.find_place())
        backend = "cpu:gloo,cuda:nccl" if startup.gpu_backend() == "nccl" else "gloo"
        dist.init_process_group(backend, init_method, startup.timeout(), world_size, rank)
        return
    if (place := startup.find_place()) and place.size > 1:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if join_world().size == 1:
        startup.start_group(0, 1, dist.HashStore())

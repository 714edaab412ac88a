"""Which rows of a tensor a rank holds under FSDP2, and how to get the whole tensor back."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from zoo import ops
from zoo.errors import UnsupportedError
from zoo.parallel.split import Split


def local(tensor: Tensor) -> Tensor:
    """This rank's rows. Call it with gradients off."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """This rank's rows, in the tensor's own memory, and the index of the first."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), 0
    group = _shard_group(tensor)
    return tensor.to_local().detach(), _rows_per_rank(tensor, group) * group.rank()


def gather(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense copy of the whole tensor, on the device that it was gathered on. Collective for a DTensor."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    # `full_tensor` holds several copies at once, and expects the shards on the mesh's device.
    whole = torch.empty(tensor.shape, dtype=dtype, device=tensor.device_mesh.device_type)
    group = _shard_group(tensor)
    for rank, part in enumerate(whole.split(_rows_per_rank(tensor, group)) if whole.numel() else ()):
        if rank == group.rank():
            part.copy_(own_rows(tensor)[0])
        dist.broadcast(part.view(torch.uint8), group=group, group_src=rank)
    return whole


def gather_parts(part: Tensor, team: ops.Team, split: Split, dtype: torch.dtype) -> Tensor:
    """Collective. The whole of a tensor that tensor parallelism has split."""
    part = part.detach()
    whole = part.new_empty(split.whole_shape(part.shape), dtype=dtype)

    def send(rank: int, target: Tensor, source: Tensor | None) -> None:
        dense = target.contiguous()
        if source is not None:
            dense.copy_(source)
        dist.broadcast(dense.view(-1).view(torch.uint8), group=team.group, group_src=rank)
        target.copy_(dense)

    if split.dim is None:
        send(0, whole, None if team.rank else part)
        return whole
    for rank in range(team.size):
        for offset, (start, stop) in split.owned(rank):
            own = part.narrow(split.dim, offset, stop - start) if rank == team.rank else None
            send(rank, whole.narrow(split.dim, start, stop - start), own)
    return whole


def _shard_group(tensor: DTensor) -> dist.ProcessGroup:
    if tensor.placements not in ((Shard(0),), (Replicate(), Shard(0))):
        raise UnsupportedError(f"A weight is split as {tensor.placements}. Let zoo shard the model, which is by rows.")
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def _rows_per_rank(tensor: Tensor, group: dist.ProcessGroup) -> int:
    """As torch.chunk splits: the last ranks may hold fewer, or none."""
    return -(-tensor.shape[0] // group.size())

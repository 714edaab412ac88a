"""Which rows of a tensor a rank holds under FSDP2, and how to get the whole tensor back."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from zoo.errors import UnsupportedError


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


def _shard_group(tensor: DTensor) -> dist.ProcessGroup:
    if tensor.placements not in ((Shard(0),), (Replicate(), Shard(0))):
        raise UnsupportedError(f"A weight is split as {tensor.placements}. Let zoo shard the model, which is by rows.")
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def _rows_per_rank(tensor: Tensor, group: dist.ProcessGroup) -> int:
    """As torch.chunk splits: the last ranks may hold fewer, or none."""
    return -(-tensor.shape[0] // group.size())

"""Where zoo's own collectives take the place of FSDP2's: on CPU ranks that share a host, and for large tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from zoo.checkpoint.rows import local
from zoo.compat import fsdp
from zoo.ops.cpu.memory import on_huge_pages
from zoo.parallel.shared_memory import SharedMemory

PIECE_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}


@dataclass
class _Collective:
    memory: SharedMemory

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return on_huge_pages(torch.empty(size, dtype=dtype, device=device))


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self.memory.all_gather(output_tensor, input_tensor)


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        self.memory.reduce_scatter(output_tensor, input_tensor)
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()


class Collectives:
    def __init__(self, units: list[Any], mesh: DeviceMesh, dtype: torch.dtype) -> None:
        """Collective. `dtype` is the one that gradients are reduced in."""
        self._mesh, self._group, self._dtype = mesh, mesh.get_group("shard"), dtype
        self.piece = PIECE_ELEMENTS.get(mesh.device_type, PIECE_ELEMENTS["cpu"])
        self._memory = (
            SharedMemory.connect(self._group) if mesh.device_type == "cpu" and self._group.size() > 1 else None
        )
        if self._memory:
            for unit in units:
                unit.set_custom_all_gather(_AllGather(self._memory))
                unit.set_custom_reduce_scatter(_ReduceScatter(self._memory))

    @torch.no_grad()
    def reduce_in_pieces(self, master: Tensor, grad: Tensor) -> None:
        """Adds the ranks' mean of `grad` to the master's shard. FSDP2 would first copy all of it, in float32."""
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        size, mine = self._group.size(), local(master.grad)
        share = -(-len(grad) // size)
        step = max(1, self.piece // (size * grad[0].numel()))
        for first in range(0, share, step):
            count = min(step, share - first)
            piece = grad.new_zeros(size, count, *grad.shape[1:], dtype=self._dtype)
            for rank in range(size):
                rows = grad[rank * share + first :][:count]
                piece[rank, : len(rows)] = rows
            piece, total = piece.div_(self._mesh.size()).view(-1), torch.empty_like(piece[0])
            if self._memory:
                self._memory.reduce_scatter(total.view(-1), piece)
            else:
                fsdp.reduce_scatter(total.view(-1), piece, group=self._group)
            if self._mesh.ndim > 1:
                dist.all_reduce(total, group=self._mesh.get_group("replicate"))
            rows = mine[first : first + count]
            rows += total[: len(rows)].to(rows.device)

"""Adds up the gradients of what several tensor or pipeline ranks hold. ZeRO has reduced them over the rest."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zoo.checkpoint.rows import local, own_rows
from zoo.parallel.holdings import Holding, Holdings, Piece
from zoo.parallel.layout import Layout

BUCKET_ELEMENTS = 1 << 24


def complete(model: nn.Module, holdings: Holdings) -> None:
    """Collective. Call it once a step, on the masters and with gradients off."""
    layout, by_parameter = holdings.layout, holdings.by_parameter(model)
    held = {parameter: holding for parameter, holding in by_parameter.items() if not parameter.is_meta}
    if layout.tensor.size > 1:
        grads = {parameter.grad: holding for parameter, holding in held.items() if parameter.grad is not None}
        _sum([local(grad) for grad, holding in grads.items() if "tensor" not in holding.cuts], layout.tensor.group)
        for grad, holding in grads.items():
            if "tensor" in holding.cuts and holding.cuts["tensor"].has_copies:
                _sum_copied_heads(grad, holding, layout)
    shared = {parameter: holding for parameter, holding in by_parameter.items() if len(holding.stages) > 1}
    # What no stage has used keeps no gradient, or momentum and weight decay would move it.
    used = layout.pipeline.max([parameter.grad is not None for parameter in shared]) if shared else []
    for (parameter, holding), is_used in zip(shared.items(), used, strict=True):
        if is_used and parameter in held:
            _sum_over_stages(parameter, holding.stages, layout)


def counted(grad: Tensor, holding: Holding, layout: Layout) -> list[Tensor]:
    """Those parts of this rank's gradient that no earlier tensor or pipeline rank has."""
    rows, pieces = _pieces(grad, holding, layout)
    if all(piece.is_first for piece in pieces):
        return [rows]
    return [rows[piece.here].contiguous() for piece in pieces if piece.is_first]


def _pieces(grad: Tensor, holding: Holding, layout: Layout) -> tuple[Tensor, list[Piece]]:
    rows, first = own_rows(grad)
    return rows, list(holding.pieces(layout, (first, first + len(rows)) if rows.ndim else None))


def _sum(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(total.view(tensor.shape))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    buckets, sizes = defaultdict[torch.device, list[Tensor]](list), defaultdict[torch.device, int](int)
    for tensor in filter(Tensor.numel, tensors):
        buckets[tensor.device].append(tensor)
        sizes[tensor.device] += tensor.numel()
        if sizes[tensor.device] >= BUCKET_ELEMENTS:
            yield buckets.pop(tensor.device)
            sizes[tensor.device] = 0
    yield from buckets.values()


def _sum_copied_heads(grad: Tensor, holding: Holding, layout: Layout) -> None:
    """By way of the whole gradient, as the holders of a KV head may have it in different ZeRO shards."""
    rows, pieces = _pieces(grad, holding, layout)
    whole = rows.new_zeros(holding.shape)
    for piece in pieces:
        whole[piece.whole] = rows[piece.here]
    dist.all_reduce(whole, group=layout.tensor.group)
    if isinstance(grad, DTensor):
        dist.all_reduce(whole, group=grad.device_mesh.get_group("shard"))
    for piece in pieces:
        rows[piece.here] = whole[piece.whole]


def _sum_over_stages(parameter: Tensor, stages: tuple[int, ...], layout: Layout) -> None:
    """The first holder adds up, so that all get the same bits. A stage that did not use it sends zeros."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    rows, group, (first, *others) = local(parameter.grad), layout.pipeline.group, stages
    if not rows.numel():
        return
    if layout.pipeline.rank != first:
        dist.send(rows, group=group, group_dst=first)
        dist.recv(rows, group=group, group_src=first)
        return
    for other in others:
        dist.recv(theirs := torch.empty_like(rows), group=group, group_src=other)
        rows += theirs
    for other in others:
        dist.send(rows, group=group, group_dst=other)

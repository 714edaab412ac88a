"""Tells from an address whose weight an op reads. A fused block calls no module, so nothing else would."""

import bisect
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.compat.profiling import local_part
from zoo.ops.quantized import memory_of
from zoo.profiling.work import Work

Shares = tuple[tuple[str, float], ...]  # paths of modules, and the part of some work that goes to each


class _Weight(NamedTuple):
    start: int
    end: int
    parameter: "weakref.ref[Tensor]"
    owners: list[tuple[str, bool]]  # several if it is tied: a path, and whether that module is an embedding


def plain_memory(tensor: Tensor | None) -> Tensor | None:
    """The ordinary tensor that holds this one's values on this rank, if there is one."""
    if tensor is None:
        return None
    held = memory_of(local_part(tensor))
    is_plain = type(held) in (Tensor, nn.Parameter) and held.layout == torch.strided
    return held if is_plain and not (held.is_nested or held.is_meta) else None


def is_within(path: str, scope: str) -> bool:
    return not scope or path == scope or path.startswith(scope + ".")


class Owners:
    def __init__(self, paths: dict[nn.Module, str]) -> None:
        self._paths = paths
        self._weights: list[_Weight] = []
        self._starts: list[int] = []
        self._foreign: set[int] = set()  # addresses that no new index would explain
        self._index()

    def shares(self, work: Work, scope: str, are_weights: bool) -> Shares:
        """Among the modules in `scope`. If the operands `are_weights`, an unknown one may have been gathered anew."""
        sizes = Counter[str]()
        for address, size in work.weights:
            if are_weights and address not in self._foreign and not any(self._covering(address, 1)):
                self._index()
                if not any(self._covering(address, 1)):
                    self._foreign.add(address)
            for weight in self._covering(address, size):
                owners = [owner for owner in weight.owners if is_within(owner[0], scope)]
                if owners:
                    path, _ = max(owners, key=lambda owner: owner[1] == work.is_lookup)
                    sizes[path] += min(weight.end, address + size) - max(weight.start, address)
        return tuple((path, size / sizes.total()) for path, size in sizes.items())

    def is_weight(self, address: int) -> bool:
        return any(self._covering(address, 1))

    def _covering(self, address: int, size: int) -> Iterator[_Weight]:
        """One product may read several weights that lie end to end."""
        index, end = bisect.bisect_right(self._starts, address) - 1, address + size
        while 0 <= index < len(self._weights) and address < end:
            weight = self._weights[index]
            if not weight.start <= address < weight.end or _address(weight.parameter()) != weight.start:
                return
            yield weight
            index, address = index + 1, weight.end

    def _index(self) -> None:
        found: dict[int, _Weight] = {}
        for module, path in self._paths.items():
            for parameter in module.parameters(recurse=False):
                if (held := plain_memory(parameter)) is not None and (start := _address(parameter)):
                    weight = _Weight(start, start + held.nbytes, weakref.ref(parameter), [])
                    found.setdefault(start, weight).owners.append((path, isinstance(module, nn.Embedding)))
        if (starts := sorted(found)) != self._starts:
            self._foreign.clear()
        self._starts, self._weights = starts, [found[start] for start in starts]


def _address(parameter: Tensor | None) -> int:
    """0 for one that ZeRO has let go."""
    held = plain_memory(parameter)
    return held.data_ptr() if held is not None and held.numel() and held.untyped_storage().nbytes() else 0

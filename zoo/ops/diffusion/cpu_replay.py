"""A list of launches that runs again on another input. Results get fresh memory, so threads may share it."""

import ctypes
import itertools
from array import array
from collections.abc import Iterator, Sequence
from ctypes import Structure

import torch
from torch import Tensor

from zoo.ops.cpu import CpuBackend
from zoo.ops.cpu.memory import ALIGNMENT

INPUT, OUTPUT, SCRATCH = range(3)


class Replay:
    def __init__(self, launches: Sequence[Structure], x: Tensor, results: Sequence[Tensor]) -> None:
        """`results` has each launch's, and the last is shaped as `x`. Any other address must stay valid."""
        *offsets, self._scratch = itertools.accumulate(
            (each.nbytes + -each.nbytes % ALIGNMENT for each in results[:-1]), initial=0
        )
        places = [(x, INPUT, 0), (results[-1], OUTPUT, 0), *zip(results, itertools.repeat(SCRATCH), offsets)]
        self._words = array("q", b"".join(map(bytes, launches)))
        self._starts = list(itertools.accumulate(map(ctypes.sizeof, launches[:-1]), initial=0))
        self._moves = [
            (word, place, offset + self._words[word] - tensor.data_ptr())
            for launch, start in zip(launches, self._starts, strict=True)
            for word in _pointers(type(launch), start)
            for tensor, place, offset in places
            if 0 <= self._words[word] - tensor.data_ptr() < tensor.nbytes
        ]

    def __call__(self, backend: CpuBackend, x: Tensor) -> Tensor:
        """For a dense input of the recorded shape and type."""
        out, scratch, words = torch.empty_like(x), x.new_empty(self._scratch // x.itemsize), self._words[:]
        bases, first = (x.data_ptr(), out.data_ptr(), scratch.data_ptr()), words.buffer_info()[0]
        for word, place, offset in self._moves:
            words[word] = bases[place] + offset
        backend.run((ctypes.c_void_p * len(self._starts))(*[first + start for start in self._starts]))
        return out


def _pointers(struct: type[Structure], start: int) -> Iterator[int]:
    """The words that hold addresses, for a struct that lies `start` bytes in."""
    for name, kind, *_ in struct._fields_:
        at = start + getattr(struct, name).offset
        if kind is ctypes.c_void_p:
            yield at // 8
        elif issubclass(kind, Structure):
            yield from _pointers(kind, at)

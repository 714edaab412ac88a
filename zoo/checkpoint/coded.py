"""Gives a model quantized weights a few rows at a time, whole or a rank's part, and takes their codes out again."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from zoo import ops
from zoo.checkpoint.rows import gather_parts
from zoo.checkpoint.stored import PIECE, InMemory, Stored
from zoo.errors import UnsupportedError
from zoo.ops.cpu.memory import allocator, return_freed_memory
from zoo.ops.quantized import GROUP, Quantized, Rows
from zoo.ops.quantized.codes import count_groups
from zoo.ops.quantized.making import quantize_rows
from zoo.parallel.split import Span, Split


class Coding(Protocol):
    """How a weight is to be quantized."""

    @property
    def bits(self) -> int: ...

    @property
    def is_transposed(self) -> bool: ...


@dataclass(frozen=True)
class Coded(Stored):
    """A quantized matrix, its transpose, or a stack of matrices. Read like any other, it gives its float32 values."""

    bits: int
    is_transposed: bool

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return (self.shape[1], self.shape[0]) if self.is_transposed else (math.prod(self.shape[:-1]), self.shape[-1])

    @property
    def features(self) -> int:
        """The rows of one matrix of the stack."""
        return self.shape[-1 if self.is_transposed else -2]

    def codes(self, rows: Span, columns: Span) -> Iterator[Rows]:
        """Runs of those rows of the matrix, with the whole groups that hold those columns."""
        (start, stop), step = rows, max(1, PIECE // self.matrix_shape[1])
        while start < stop:
            end = min(stop, start + step, start - start % self.features + self.features)
            yield from self._codes(start, end, _groups_of(columns))
            start = end

    def _codes(self, start: int, stop: int, groups: Span) -> Iterator[Rows]:
        """The rows lie in one matrix of the stack."""
        raise NotImplementedError

    def whole(self) -> Rows:
        count, width = self.matrix_shape
        pieces = list(self.codes((0, count), (0, width)))
        return Rows(torch.cat([piece.words for piece in pieces]), torch.cat([piece.scales for piece in pieces]))

    def rows(self, start: int, stop: int, columns: Span | None) -> Tensor:
        count, width = self.matrix_shape
        each = count // self.shape[0]
        own, (a, b) = ((0, count), (start, stop)) if self.is_transposed else ((start * each, stop * each), (0, width))
        values = torch.cat([piece.values() for piece in self.codes(own, (a, b))]).narrow(1, a % GROUP, b - a)
        values = values.t() if self.is_transposed else values.reshape(-1, *self.shape[1:])
        return values[:, slice(*columns)] if columns else values

    def part(self, split: Split | None, rank: int) -> tuple[list[Span], Span]:
        """The rows and the columns of the matrix that a rank holds."""
        count, width = self.matrix_shape
        if split is None:
            return [(0, count)], (0, width)
        if _cuts_columns(split, self.shape, self.is_transposed):
            (columns,) = split.spans[rank]
            return [(0, count)], columns
        return [(at + a, at + b) for at in range(0, count, self.features) for a, b in split.spans[rank]], (0, width)


@dataclass(frozen=True)
class Rounded(Coded):
    """Plain weights, which are quantized as they are read."""

    plain: Stored

    @classmethod
    def of(cls, plain: Stored, coding: Coding) -> "Rounded":
        return cls(plain.path, plain.key, plain.shape, torch.float32, coding.bits, coding.is_transposed, plain)

    def _codes(self, start: int, stop: int, groups: Span) -> Iterator[Rows]:
        columns = groups[0] * GROUP, min(groups[1] * GROUP, self.matrix_shape[1])
        if self.is_transposed:
            matrix = self.plain.rows(*columns, (start, stop)).t()
        elif len(self.shape) == 2:
            matrix = self.plain.rows(start, stop, columns)
        else:
            index, first = divmod(start, self.features)
            matrix = self.plain.rows(index, index + 1, (first, first + stop - start))[0, :, slice(*columns)]
        return (rows for _, rows in quantize_rows(matrix, self.bits, self.key))


@dataclass(frozen=True)
class Held(Coded):
    """A weight that is quantized already."""

    weight: Quantized

    def _codes(self, start: int, stop: int, groups: Span) -> Iterator[Rows]:
        rows = self.weight.read_rows(torch.arange(start, stop))
        yield Rows(rows.words[:, slice(*groups)], rows.scales[:, slice(*groups)])


def coded_from(name: str, weight: Tensor, coding: Coding) -> Coded:
    """For a weight in memory. A quantized one is its own coding."""
    if isinstance(weight, Quantized):
        return Held("", name, tuple(weight.shape), torch.float32, weight.bits, weight.is_transposed, weight)
    if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided or not weight.is_floating_point():
        raise UnsupportedError(f"{name} is no ordinary float tensor, and cannot be quantized. Load the plain model.")
    return Rounded.of(InMemory("", name, tuple(weight.shape), weight.dtype, weight.detach()), coding)


@torch.inference_mode(False)
def give_codes(
    model: nn.Module,
    sources: Mapping[Tensor, Coded],
    device: torch.device,
    splits: Mapping[str, Split],
    rank: int = 0,
    progress: bool = False,
) -> None:
    """Puts a quantized parameter in the place of each one in `sources`. Ties stay."""
    old = {name: parameter for name, parameter in model.named_parameters() if parameter in sources}

    def allocate(name: str, empty: Callable[..., Tensor]) -> Quantized:
        source, split = sources[old[name]], splits.get(name)
        shape, step = split.part_shape(source.shape, rank) if split else source.shape, -1 if source.is_transposed else 1
        first_column = source.part(split, rank)[1][0] % GROUP
        return Quantized.allocate(shape[::step], source.bits, old[name].dtype, empty, first_column)

    outlines = (allocate(name, allocator(torch.device("meta"))) for name in old)
    empty, new = allocator(device, [t.nbytes for q in outlines for t in (q.words, q.scales)]), {}
    for name in tqdm(old, desc="Loading quantized weights") if progress and old else old:
        source, weight, first = sources[old[name]], allocate(name, empty), 0
        spans, columns = source.part(splits.get(name), rank)
        for rows in itertools.chain.from_iterable(source.codes(span, columns) for span in spans):
            weight.write_rows(first, rows)
            first += len(rows.scales)
        new[old[name]] = nn.Parameter(weight.t() if source.is_transposed else weight, requires_grad=False)
        return_freed_memory()  # or the heap's holes add up
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in new:
                setattr(module, name, new[parameter])


def gather_codes(weight: Quantized, team: ops.Team | None = None, split: Split | None = None) -> Rows:
    """Those of the whole matrix. Collective for a weight that is split."""
    rows, stack = weight.read_rows(torch.arange(weight.matrix_shape[0])), weight.shape[:-2]
    if team is None or split is None:
        return rows
    if _cuts_columns(split, weight.shape, weight.is_transposed):  # neighbours hold the same codes of a group they share
        split = Split(len(stack) + 1, tuple(tuple(map(_groups_of, own)) for own in split.spans))
    else:
        split = Split(len(stack), split.spans)
    parts = (tensor.unflatten(0, (*stack, -1)) for tensor in (rows.words, rows.scales))
    return Rows(*(gather_parts(part, team, split, part.dtype).flatten(0, len(stack)) for part in parts))


def _groups_of(columns: Span) -> Span:
    return columns[0] // GROUP, count_groups(columns[1])


def _cuts_columns(split: Split, shape: Sequence[int], is_transposed: bool) -> bool:
    return split.dim == (0 if is_transposed else len(shape) - 1)

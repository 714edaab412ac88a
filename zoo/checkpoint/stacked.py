"""Experts that are stored one matrix at a time, read as the single tensor that the model holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.checkpoint.stored import Stored
from zoo.compat.experts import stacked_keys
from zoo.errors import LoadError
from zoo.parallel.split import Span


def find_stacks(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[tuple[str, ...]]]:
    """By the model's name for the tensor: for each expert, the keys of matrices that lie one below another."""
    state, stacks = model.state_dict(), {}
    for name, lists in stacked_keys(model, shapes).items():
        count, rows, columns = state[name].shape
        shape = rows // len(lists), columns
        if any(len(keys) != count or any(tuple(shapes[key]) != shape for key in keys) for keys in lists):
            raise LoadError(
                f"The config implies {count * len(lists)} matrices of shape {shape} for {name}, but the files lack "
                "some or hold others. Copy the model again, with the config.json that was saved with these weights."
            )
        stacks[name] = list(zip(*lists, strict=True))
    return stacks


@dataclass(frozen=True)
class Stacked(Stored):
    experts: tuple[tuple[Stored, ...], ...]

    def rows(self, start: int, stop: int, columns: Span | None) -> Tensor:
        low, high = columns or (0, self.shape[1])
        rows = torch.empty(stop - start, high - low, self.shape[2], dtype=self.dtype, device="cpu")
        for target, matrices in zip(rows, self.experts[start:stop], strict=True):
            for index, matrix in enumerate(matrices):
                first = index * matrix.shape[0]
                if (a := max(low, first)) < (b := min(high, first + matrix.shape[0])):
                    matrix.copy_to(target[a - low : b - low], a - first)
        return rows


def with_stacks(model: Any, stored: dict[str, Stored]) -> dict[str, Stored]:
    """`stored`, with each stack in the place of its matrices."""
    stored, state = dict(stored), model.state_dict()
    for name, keys in find_stacks(model, {key: tensor.shape for key, tensor in stored.items()}).items():
        experts = tuple(tuple(map(stored.pop, own)) for own in keys)
        stored[name] = Stacked(experts[0][0].path, name, tuple(state[name].shape), experts[0][0].dtype, experts)
    return stored

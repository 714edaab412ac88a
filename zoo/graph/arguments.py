"""The arguments of a call, parted into the tensors and all the rest."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class _Opaque(Exception):
    """An argument may hide tensors or state."""


@dataclass(eq=False)
class Arguments:
    tree: tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs
    tensors: list[Tensor]
    form: Hashable  # all but the tensors' values

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> "Arguments | None":
        """None unless they are constants and dense tensors on `device`, within tuples, lists and dicts."""
        tensors: list[Tensor] = []
        try:
            return Arguments((args, kwargs), tensors, _form_of((args, kwargs), device, tensors))
        except _Opaque:
            return None

    def holding(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New lists and dicts, with other tensors in the places of its own."""
        others = iter(tensors)
        return compat.map_tensors(lambda _: next(others), self.tree)


def _form_of(value: Any, device: torch.device, tensors: list[Tensor]) -> Hashable:
    kind: Any = type(value)
    if kind in CONSTANTS:
        return kind, value
    if kind in (tuple, list):
        return kind, *(_form_of(item, device, tensors) for item in value)
    if kind is dict:
        return kind, *((name, _form_of(item, device, tensors)) for name, item in value.items())
    if kind in (Tensor, nn.Parameter) and value.device == device and value.layout == torch.strided:
        tensors.append(value)
        if not value.is_nested:
            return value.dtype, value.shape, value.stride()
    raise _Opaque


@functools.cache
def positional_names(method: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]


def by_name(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(positional_names(method), args, strict=False)) | kwargs

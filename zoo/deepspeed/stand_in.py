"""Makes one tensor object act as another for a while. A script keeps using the parameter that it asked to gather."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_shown: dict[int, Tensor] = {}  # by the id of the object that shows it
# These stay the object's own, so that freezing a gathered parameter lasts.
_FLAGS: list[Any] = [vars(torch._C.TensorBase)[name] for name in ("requires_grad", "grad")]
_OWN = [Tensor.requires_grad_, *(flag.__get__ for flag in _FLAGS), *(flag.__set__ for flag in _FLAGS)]


def _forward(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function not in _OWN:
        args, kwargs = tree_map(lambda value: _shown.get(id(value), value), (args, kwargs))
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs or {})


@functools.cache
def _forwarding(cls: type) -> type:
    members = {"__torch_function__": classmethod(_forward), "__repr__": lambda self: repr(_shown[id(self)])}
    return type(cls.__name__, (cls,), members | {"__slots__": ()})


@contextmanager
def showing(holder: Tensor, shown: Tensor) -> Iterator[None]:
    """A DTensor takes no plain `data`, so `holder` gets a subclass that hands each call of torch on to `shown`."""
    if holder is shown or id(holder) in _shown:
        yield
        return
    own_class = type(holder)
    _shown[id(holder)], holder.__class__ = shown, _forwarding(own_class)
    try:
        yield
    finally:
        holder.__class__ = own_class
        del _shown[id(holder)]

"""Overrides methods on one instance, by giving it a subclass that passes for its own class.

No global changes, and unlike a method stored on the instance, this reaches the places where
transformers looks a method up on `type(self)`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

# A method's name, and a function(original, self, ...) to run in its place.
Override = tuple[str, Callable[..., Any]]


def original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_zoo_original", type(module))


def defining_class(module: nn.Module, method: str) -> type:
    return next(cls for cls in original_class(module).__mro__ if method in vars(cls))


def swap(module: nn.Module, overrides: tuple[Override, ...]) -> None:
    module.__class__ = _subclass(original_class(module), overrides)


def unswap(module: nn.Module) -> None:
    module.__class__ = original_class(module)


@functools.cache
def _subclass(original: type, overrides: tuple[Override, ...]) -> type:
    members: dict[str, Any] = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "_zoo_original": original,
        # pickle cannot find this class by name, so copies are made through the original.
        "__reduce_ex__": lambda self, protocol: (_blank, (original, overrides), self.__getstate__()),
    }
    for name, override in overrides:
        members[name] = _method(members.get(name, getattr(original, name)), override)
    return type(original.__name__, (original,), members)


def _method(original: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)  # transformers reads signatures to decide what to pass
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return override(original, self, *args, **kwargs)

    return method


def _blank(original: type, overrides: tuple[Override, ...]) -> object:
    return object.__new__(_subclass(original, overrides))

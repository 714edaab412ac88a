"""Overrides methods on one instance, by giving it a subclass that passes for its own class.

No global changes, and unlike a method stored on the instance, this reaches the places where
transformers looks a method up on `type(self)`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from zoo import compat

# A method's name, and a function(original, self, ...) to run in its place.
Override = tuple[str, Callable[..., Any]]


def original_class(module: nn.Module) -> Any:
    cls = compat.class_before_sharding(module)
    return vars(cls).get("_zoo_original", cls)


def is_swapped(module: nn.Module) -> bool:
    return "_zoo_original" in vars(type(module))


def swap(module: nn.Module, overrides: tuple[Override, ...]) -> None:
    module.__class__ = _subclass(original_class(module), overrides)


def extend(module: nn.Module, overrides: tuple[Override, ...]) -> None:
    """Adds overrides around those that the module has."""
    swap(module, (*vars(type(module)).get("_zoo_overrides", ()), *overrides))


def unswap(module: nn.Module) -> None:
    module.__class__ = original_class(module)


class _EqualToOriginal(type):
    """diffusers' `from_pipe` takes a component only if its very type is in a list."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("_zoo_original", cls)

    __hash__ = type.__hash__  # caches of classes, such as FSDP's, must still tell the two apart


@functools.cache
def _subclass(original: Any, overrides: tuple[Override, ...]) -> type:
    def reduce(self: nn.Module, protocol: int) -> Any:
        # pickle cannot find this class by name, so copies are made through the original.
        if type(self) is not subclass:
            return original.__reduce_ex__(self, protocol)
        return _blank, (original, overrides), self.__getstate__()

    members: dict[str, Any] = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"_zoo_original": original, "_zoo_overrides": overrides, "__reduce_ex__": reduce}
    for name, override in overrides:
        members[name] = _method(members.get(name) or _late_bound(original, name), override)
    is_component = type(original) is type and compat.is_from_diffusers(original, "ModelMixin")
    subclass = (_EqualToOriginal if is_component else type)(original.__name__, (original,), members)
    return subclass


def _late_bound(cls: type, name: str) -> Callable[..., Any]:
    """Looks the method up at each call, so that a later patch of the class is not passed over."""

    @functools.wraps(getattr(cls, name))  # transformers reads signatures to decide what to pass
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(cls, name)(self, *args, **kwargs)

    return method


def _method(original: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return override(original, self, *args, **kwargs)

    return method


def _blank(original: Any, overrides: tuple[Override, ...]) -> object:
    return object.__new__(_subclass(original, overrides))

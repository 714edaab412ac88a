"""Whether a container may do a module's work, or something needs that module to be called."""

import functools
import inspect
from typing import Any

from torch import nn

from zoo import compat
from zoo.inject.origin import LIBRARIES, comes_from, package_of
from zoo.inject.swap import original_class
from zoo.inject.watch import find_patch
from zoo.parallel.layers import has_idle_hooks

PACKAGES = LIBRARIES | {"diffusers"}


def kind_of(part: Any) -> str:
    """The name of the class of a module, a processor or a function. Anything unusual about it is added."""
    if part is None or inspect.isfunction(part):
        return type(part).__name__ if comes_from(part, PACKAGES) else "function from elsewhere"
    kind = class_kind(part)
    if not isinstance(part, nn.Module):
        return kind
    if compat.is_sharded(part) or compat.is_observed(part) or (compat.has_own_hooks(part) and not has_idle_hooks(part)):
        return f"{kind} with a hook"
    if not vars(part).keys().isdisjoint(_methods(original_class(part))) and find_patch(part, ""):
        return f"{kind} with a replaced method"
    return kind


def class_kind(part: Any) -> str:
    cls = original_class(part)
    return _kind_of_code(cls, *(getattr(cls, method, None) for method in _methods(cls)))


@functools.cache
def _methods(cls: type) -> tuple[str, ...]:
    """Those that a call may run."""
    defined = [name for name, value in vars(cls).items() if inspect.isfunction(value) and not name.startswith("__")]
    return tuple({"forward" if issubclass(cls, nn.Module) else "__call__", *defined})


@functools.lru_cache(maxsize=1024)
def _kind_of_code(cls: type, *methods: Any) -> str:
    if (package := package_of(cls.__module__)) not in PACKAGES:
        return f"{package}.{cls.__name__}"
    return cls.__name__ if all(comes_from(method, PACKAGES) for method in methods) else f"patched {cls.__name__}"

"""All that a call of a module depends on besides its arguments, if zoo can know that."""

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from enum import Enum
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo import compat
from zoo.compat import settings
from zoo.graph.arguments import CONSTANTS
from zoo.inject.blocks.kinds import PACKAGES
from zoo.inject.origin import comes_from, package_of
from zoo.inject.swap import original_class
from zoo.inject.watch import Snapshot, find_patch
from zoo.ops.quantized import Quantized

RECORDINGS = "_zoo_recordings"  # on an entry
TRUSTED = PACKAGES | {"peft", "zoo"}
MODELING_FILES = ("diffusers.models.", "transformers.models.", "peft.tuners.lora.layer")

_obstacles: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # the path within each entry


class Unwatchable(Exception):
    """The model's own Python has to run at each call."""


class EntrySnapshot(Snapshot):
    """A replay skips all Python, so this also has buffers, all methods, and what lies within attributes."""

    def __init__(self, entry: nn.Module) -> None:
        """Raises Unwatchable."""
        super().__init__(entry, _Inventory(entry).containers, with_buffers=True)
        self._attributes = _attributes(entry)
        self.device = self.parameters()[0].device

    def is_current(self, entry: nn.Module) -> bool:
        try:
            return _attributes(entry) == self._attributes and self.same_code(entry) and self.same_memory()
        except (RuntimeError, ValueError):  # an attribute became an array
            return False


class _Inventory:
    """The dicts, lists and sets in which adapters, processors, configs and classes keep their state."""

    def __init__(self, entry: nn.Module) -> None:
        self.containers: list[Any] = [vars(F)]
        self._seen: set[int] = set()
        self._device = next(entry.parameters(), torch.empty(0, device="meta")).device
        _require(not entry.training and self._device.type != "meta")
        if hasattr(config := vars(entry).get("config"), "_attn_implementation"):
            _require(comes_from(compat.attention_function(config), TRUSTED))
        for path, module in chain(_last_obstacle(entry), entry.named_modules()):
            try:
                self._add_module(module, is_entry=not path)
            except Unwatchable:
                _obstacles[entry] = path
                raise
        _obstacles.pop(entry, None)

    def _add_module(self, module: nn.Module, is_entry: bool) -> None:
        _require(is_entry or not (compat.has_user_hooks(module) or settings.is_compiled(module)))
        attributes = _attributes(module)
        _require(not (module.training and any(map(_drops, attributes.items()))))
        # The entry's hooks run outside of a graph. But what wraps its forward may offload, and graphs keep memory.
        _require(not (any(map(callable, attributes.values())) and find_patch(module, "")))
        for x in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            is_dense = type(x) in (Tensor, nn.Parameter, Quantized) and x.layout == torch.strided
            _require(is_dense and x.device == self._device)
        self._add_class(original_class(module))
        self._add(attributes.values())

    def _add(self, values: Any) -> None:
        for value in values:
            if isinstance(value, (*CONSTANTS, Enum, nn.Module)) or not self._is_new(value):
                continue
            if inspect.isbuiltin(value):
                _require(package_of(value.__module__ or "") in TRUSTED)
            elif inspect.isroutine(value):
                _require(comes_from(getattr(value, "__func__", value), TRUSTED))
            elif isinstance(value, (dict, list, set, tuple, frozenset)):
                self.containers += [value] * isinstance(value, (dict, list, set))
                self._add(value.values() if isinstance(value, dict) else value)
                self._add([getattr(value, "__dict__", None)])  # a diffusers config has each entry twice
            elif isinstance(value, functools.partial):
                self._add([value.func, value.args, value.keywords])
            elif package_of(type(value).__module__) != "zoo" and not isinstance(value, type):
                _require(not isinstance(value, Tensor) and hasattr(value, "__dict__"))
                self._add_class(type(value))
                self._add([vars(value)])

    def _add_class(self, cls: type) -> None:
        if not self._is_new(cls.__mro__):
            return
        # The attention processors of pipelines hand what they see to those.
        _require(package_of(cls.__module__) in TRUSTED and not cls.__module__.startswith("diffusers.pipelines."))
        namespaces: list[Any] = [vars(base) for base in cls.__mro__[:-1] if self._is_new(base)]
        if cls.__module__.startswith(MODELING_FILES) and self._is_new(file := sys.modules[cls.__module__]):
            namespaces.append(vars(file))
        _require(all(comes_from(function, TRUSTED) for function in _functions(namespaces)))
        self.containers += namespaces

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _last_obstacle(entry: nn.Module) -> list[tuple[str, nn.Module]]:
    """It is most likely still there, and each call would search the whole model for it."""
    try:
        return [(_obstacles[entry], entry.get_submodule(_obstacles[entry]))]
    except (KeyError, AttributeError):
        return []


def _attributes(module: nn.Module) -> dict[str, Any]:
    attributes = settings.attributes(module)
    attributes.pop(RECORDINGS, None)
    return attributes


def _functions(namespaces: list[Any]) -> Iterator[Any]:
    return (value for names in namespaces for value in list(names.values()) if inspect.isfunction(value))


def _drops(attribute: tuple[str, object]) -> bool:
    """An adapter's layers are left in training mode when they are loaded, which matters only to dropout."""
    name, value = attribute
    return (name == "p" or "drop" in name) and isinstance(value, float) and value > 0


def _require(condition: bool) -> None:
    if not condition:
        raise Unwatchable

"""Everything but tensors that a module's code can read. A trace holds for as long as none of it changes.

A fused call runs none of that code, so code that could do more than compute is refused before it is ever traced.
"""

import builtins
import dis
import functools
import inspect
import math
import operator
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from zoo.compat import tracing
from zoo.errors import UnsupportedError
from zoo.inject.swap import original_class

CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
LIBRARIES = (torch, torch.functional, nn, nn.functional, math)
PURE = (isinstance, super, float, int, bool, len, min, max, abs, torch.Tensor)
WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "DELETE_", "IMPORT_")
MODULE_METHODS = {name for name, x in vars(nn.Module).items() if callable(x) and not hasattr(torch.Tensor, name)}


class Sources:
    """It goes by all the names in the code, whichever object each is looked up on."""

    def __init__(self, module: nn.Module) -> None:
        self._names = {"forward"}
        self._owners: dict[int, Any] = {id(inner): inner for inner in module.modules()}
        self._functions: set[Any] = set()
        self._watched: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._spaces: dict[type, Any] = {}  # as a class gives a new view of its names each time
        self.refusal: str | None = None
        try:
            self._gather(module)
        except UnsupportedError as error:
            self.refusal = str(error)
        watched = self._watched.values()
        # Never the module's own dict, which holds this: a cycle would keep its weights until the next collection.
        own = [(name, value) for names, name, value in watched if names is vars(module)]
        others = [(names.get, name, value) for names, name, value in watched if names is not vars(module)]
        self._own_names, self._lookups = [name for name, _ in own], [(get, name) for get, name, _ in others]
        self._values = [entry[-1] for entry in (*own, *others)]
        self._layers = list(module.modules())[1:]
        self._tables = [table for inner in module.modules() for table in (inner._modules, inner._parameters)]
        self._outline = self._current_outline(module)
        del self._owners, self._functions, self._watched, self._spaces

    def are_unchanged(self, module: nn.Module) -> bool:
        found = [*map(vars(module).get, self._own_names), *[get(name) for get, name in self._lookups]]
        return all(map(operator.is_, found, self._values)) and self._current_outline(module) == self._outline

    def _current_outline(self, module: nn.Module) -> list[object]:
        return [type(module), *map(type, self._layers), *map(len, self._tables)]

    def _gather(self, module: nn.Module) -> None:
        for inner in module.modules():
            for name in ("_modules", "_parameters"):
                self._watch(vars(inner), name)
            for name in inner._modules:
                self._watch(inner._modules, name)
            if isinstance(inner, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
                raise UnsupportedError("it holds a list of layers")
            if original_class(inner).__call__ is not nn.Module.__call__:
                raise UnsupportedError(f"a {type(inner).__name__} has a __call__ of its own")
        seen = None
        while seen != (seen := (len(self._names), len(self._owners))):
            for owner in list(self._owners.values()):
                self._read_attributes(owner, module)

    def _read_attributes(self, owner: Any, module: nn.Module) -> None:
        cls = original_class(owner) if isinstance(owner, nn.Module) else type(owner)
        bases = () if inspect.ismodule(owner) else cls.__mro__
        own_bases = (base for base in bases if base not in (nn.Module, *PreTrainedConfig.__mro__))
        spaces = [self._spaces.setdefault(base, vars(base)) for base in own_bases]
        for name in sorted(self._names):
            if name in vars(owner).get("_buffers", ()):
                raise UnsupportedError(f"it reads the buffer {name}")
            if name in getattr(cls, "attribute_map", ()):
                self._names.add(cls.attribute_map[name])
            holders = [index for index, names in enumerate(spaces) if name in names]
            for names in spaces[: holders[-1] + 1] if holders else ():
                self._read(names, name)
            # What wraps the module's own forward has run by the time that zoo's is called.
            if (holders or name in vars(owner)) and not (owner is module and name == "forward"):
                if name == "forward" and self._watch(vars(owner), name) is not None:
                    raise UnsupportedError(f"the forward of a {cls.__name__} was replaced")
                self._read(vars(owner), name)

    def _watch(self, names: Mapping[str, Any], name: str) -> Any:
        self._watched.setdefault((id(names), name), (names, name, names.get(name)))
        return names.get(name)

    def _read(self, names: Mapping[str, Any], name: str) -> None:
        if not self._admit(self._watch(names, name)):
            raise UnsupportedError(f"its code uses {name}, which zoo cannot follow")

    def _admit(self, value: Any) -> bool:
        if isinstance(value, CONSTANTS) or id(value) in self._owners or any(value is each for each in PURE):
            return True
        if isinstance(value, tuple):
            return all(map(self._admit, value))
        if isinstance(value, PreTrainedConfig) or any(value is library for library in LIBRARIES):
            self._owners[id(value)] = value
            return True
        if isinstance(value, type):
            return issubclass(value, (Exception, torch.dtype))
        if isinstance(value, functools.partial):
            return self._admit((value.func, value.args, *value.keywords.values()))
        if isinstance(value, (staticmethod, property)):
            return self._admit(value.fget if isinstance(value, property) else value.__func__)
        if inspect.ismethod(value):
            return self._admit((value.__self__, value.__func__))
        if tracing.is_tensor_op(value) or getattr(value, "__self__", None) is math:
            return True
        return inspect.isfunction(value) and self._admit_function(value)

    def _admit_function(self, function: Any) -> bool:
        if function in self._functions:
            return True
        self._functions.add(function)
        names, outer_names, writes = _read_code(function.__code__)
        if writes or names & MODULE_METHODS - {"forward"}:
            raise UnsupportedError("its code may have side effects")
        self._names |= names
        for name in outer_names:
            self._read(function.__globals__ if name in function.__globals__ else vars(builtins), name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._read(_Cell(cell), name)  # type: ignore[arg-type]
        return self._admit((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))


class _Cell:
    """A variable of a closure, as a table of one name."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def get(self, name: str) -> Any:
        return self._cell.cell_contents


@functools.lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> tuple[frozenset[str], tuple[str, ...], bool]:
    """The attributes that it reads, the globals, and whether it writes to anything but its own variables."""
    steps = list(dis.get_instructions(code))
    outer = tuple(dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"))
    names = frozenset(step.argval for step in steps if step.opcode in dis.hasname and step.opname != "LOAD_GLOBAL")
    is_opaque = any(isinstance(x, CodeType) for x in code.co_consts) or any(name[:2] == "__" for name in names)
    return names, outer, is_opaque or any(step.opname.startswith(WRITES) for step in steps)

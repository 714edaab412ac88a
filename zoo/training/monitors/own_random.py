"""Keeps a package from drawing from Python's global generator, even while it is being imported."""

import functools
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


@functools.cache
def give_own_generators(package: str) -> None:
    """To the modules of `package`: those that are there, and those to come."""
    sys.meta_path.insert(0, _Finder(package))  # for good: taking it out could make another thread skip a finder
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}."):
            _replace_generator(module)


def _replace_generator(module: ModuleType) -> None:
    if getattr(module, "__dict__", {}).get("random") is random:
        vars(module)["random"] = random.Random()


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _replace_generator(module)


@dataclass(frozen=True)
class _Finder:
    package: str

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{self.package}.") else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec

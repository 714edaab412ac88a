"""zoo makes a Hugging Face model fast with one call: `zoo.init_inference(model)` or `zoo.init_training(model)`.

torch and transformers take seconds to import, so each name here is imported when it is first used.
"""

import importlib
import importlib.util
import random
import sys
import threading
from types import ModuleType
from typing import TYPE_CHECKING

from zoo import errors as errors
from zoo.errors import ZooError

__version__ = "0.1.0"  # a test holds it to pyproject.toml

# Without `deepspeed`, or `from zoo import *` would hide the real one.
__all__ = [
    "Seq2SeqTrainer",
    "Trainer",
    "ZooError",
    "init_inference",
    "init_training",
    "launch",
    "profile",
    "register_policy",
    "report",
    "revert",
]

_HOMES = {
    "Seq2SeqTrainer": "zoo.trainer",
    "Trainer": "zoo.trainer",
    "init_inference": "zoo.inference",
    "init_training": "zoo.training.api",
    "launch": "zoo.parallel.launch",
    "profile": "zoo.profiling",
    "register_policy": "zoo.policies.registry",
    "report": "zoo.inject.report",
    "revert": "zoo.inject.install",
}
# What to import so that a package has its modules, as in `zoo.training.engine.Engine`.
_PACKAGES = {
    "deepspeed": "zoo.deepspeed",
    "inject": "zoo.inference",
    "policies": "zoo.policies.registry",
    "training": "zoo.training.api",
}
_importing = threading.RLock()  # two threads that import transformers at once may each see half of it

# Its default arguments hold on to the process group of the time, which `destroy_process_group` then cannot end.
# The first use of zoo would import it, and by then a script may have made a group.
if "torch" in sys.modules and importlib.import_module("torch.distributed").is_available():
    importlib.import_module("torch.distributed.nn")


def _load(module: str) -> ModuleType:
    with _importing:
        if module in sys.modules:
            return importlib.import_module(module)
        seeded = random.getstate()  # some libraries draw numbers as they are imported
        try:
            return importlib.import_module(module)
        finally:
            random.setstate(seeded)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "deepspeed", "policies"})


if TYPE_CHECKING:
    from zoo import deepspeed as deepspeed
    from zoo import policies as policies
    from zoo.inference import init_inference
    from zoo.inject.install import revert
    from zoo.inject.report import report
    from zoo.parallel.launch import launch
    from zoo.policies.registry import register_policy
    from zoo.profiling import profile
    from zoo.trainer import Seq2SeqTrainer, Trainer
    from zoo.training.api import init_training
else:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return globals().setdefault(name, getattr(_load(_HOMES[name]), name))
        if name in _PACKAGES:
            _load(_PACKAGES[name])
        elif name.startswith("_") or not name.isidentifier() or not importlib.util.find_spec(f"zoo.{name}"):
            raise AttributeError(f"module 'zoo' has no attribute {name!r}")
        # Takes no lock: `from zoo import ops` comes here while Python holds the lock of the module that says it.
        return importlib.import_module(f"zoo.{name}")

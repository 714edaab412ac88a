"""Notices what a user does to a model after injection."""

import inspect
import sys
from collections.abc import Iterable
from itertools import chain, compress
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from zoo import compat
from zoo.compat.lora import is_adapter
from zoo.errors import UnsupportedError
from zoo.inject.offload.weight import Offloaded
from zoo.inject.swap import original_class
from zoo.ops.quantized import Quantized


class Snapshot:
    """A backbone's modules, settings, hooks and parameter memory, in a form that is quick to compare."""

    def __init__(self, backbone: nn.Module, containers: Iterable[Any] = (), with_buffers: bool = False) -> None:
        """`containers` are further dicts, lists and sets to watch."""
        # Never the backbone itself, which owns this: a cycle would keep its weights until the next collection.
        self._children = backbone._modules
        self._modules = list(backbone.modules())[1:]
        self._config = getattr(backbone, "config", None)
        self._is_from_transformers = isinstance(self._config, PreTrainedConfig)
        self._dicts = [self._children, getattr(self._config, "__dict__", {}), *containers]
        self._dicts += chain(*map(compat.module_state, self._modules))
        self._classes: list[Any] = list({original_class(backbone), *map(type, self._modules)})
        # The architecture's own files, for functions such as apply_rotary_pos_emb.
        files = {cls.__module__ for cls in self._classes}
        self._dicts += [vars(sys.modules[name]) for name in files if name.startswith("transformers.models.")]
        self._helpers = [(cls, name) for cls in self._classes for name in helper_methods(cls)]
        self._code = self._current_code(backbone)
        # Most are empty tables of hooks, which are far quicker to test than to compare.
        self._empty = [each for each in self._dicts if not each]
        self._dicts = list({id(each): each for each in self._dicts if each}.values())
        self._copies = [each.copy() if isinstance(each, (list, set)) else dict(each) for each in self._dicts]
        self._slots: list[Any] = [module._parameters for module in backbone.modules() if module._parameters]
        self._slots += [module._buffers for module in backbone.modules() if with_buffers and module._buffers]
        self._views = [parameter.detach() for parameter in self.parameters()]
        self.bits = [view.bits if isinstance(view, Quantized) else None for view in self._views]
        self._are_plain = [not isinstance(view, (Quantized, Offloaded)) for view in self._views]
        self._plain_views = list(compress(self._views, self._are_plain))
        self._address: Any = Tensor.data_ptr if all(self._are_plain) else address_of
        self._addresses = list(map(self._address, self._views))

    def parameters(self) -> list[Tensor]:
        return [parameter for slots in self._slots for parameter in slots.values() if parameter is not None]

    def same_code(self, backbone: nn.Module) -> bool:
        try:
            same_objects = backbone._modules is self._children and getattr(backbone, "config", None) is self._config
            same_contents = same_objects and not any(self._empty) and self._dicts == self._copies
            return same_contents and self._code == self._current_code(backbone)
        except (RuntimeError, ValueError):  # an attribute that holds an array was replaced
            return False

    def _current_code(self, backbone: nn.Module) -> list[object]:
        forwards = [cls.forward for cls in self._classes] + [getattr(*helper, None) for helper in self._helpers]
        attention = self._is_from_transformers and compat.attention_function(self._config)
        return [*map(type, self._modules), *forwards, attention, find_patch(backbone, "")]

    def same_memory(self) -> bool:
        parameters = self.parameters()
        try:
            same_addresses = list(map(self._address, parameters)) == self._addresses
            plain = compress(parameters, self._are_plain)
            return same_addresses and all(map(Tensor.is_set_to, plain, self._plain_views))
        except RuntimeError:  # a tensor without storage
            return False


def address_of(weight: Tensor) -> object:
    """For a quantized or offloaded one, all else that says which matrix it is, too."""
    if isinstance(weight, Offloaded):
        return weight.identity
    if not isinstance(weight, Quantized):
        return weight.data_ptr()
    window = weight.shape, weight.first_row, weight.first_column, weight.is_transposed
    return weight.words.data_ptr(), weight.scales.data_ptr(), weight.dtype, window


def helper_methods(cls: type) -> list[str]:
    """Those that an architecture's layer defines for its `forward` to call, such as T5's `compute_bias`."""
    if not cls.__module__.startswith("transformers.models.") or issubclass(cls, PreTrainedModel):
        return []
    kinds = FunctionType, staticmethod
    return [name for name, value in vars(cls).items() if isinstance(value, kinds) and not name.startswith("__")]


def find_obstacle(modules: Iterable[tuple[str, nn.Module]]) -> str | None:
    """Something that the user has attached or switched on, which needs these modules to be called."""
    for path, module in modules:
        name = path or "the model"
        if module.training:
            return "the model is in training mode; call eval()"
        if compat.has_user_hooks(module):
            return f"a hook is set on {name}"
        if is_adapter(module):
            return f"an adapter wraps {name}; call merge_and_unload()"
        if patch := find_patch(module, name):
            return patch
    return None


def find_patch(module: nn.Module, name: str) -> str | None:
    """A method of the module's own class, such as `forward`, that was replaced on the instance."""
    methods = vars(original_class(module))
    for method in vars(module).keys() & {"forward", *methods}:
        if inspect.isfunction(getattr(type(module), method)) and is_patched(module, method):
            return f"the {method} of {name} was replaced"
    return None


def require_own_forward(backbone: nn.Module) -> None:
    if is_patched(backbone, "forward"):
        raise UnsupportedError("its forward was replaced on the instance, as a device_map does")


def is_patched(module: nn.Module, method: str) -> bool:
    """Libraries that patch a method undo it by storing the old one on the instance, which is no patch."""
    found = vars(module).get(method)
    if found is None:
        return False
    return getattr(found, "__self__", None) is not module or found.__func__ is not getattr(type(module), method)

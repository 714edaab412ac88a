"""Notices what a user does to a model after injection."""

from collections.abc import Iterable
from itertools import chain

from torch import Tensor, nn

from zoo import compat


class Snapshot:
    """A backbone's modules, settings, hooks and parameter memory, in a form that is quick to compare."""

    def __init__(self, backbone: nn.Module) -> None:
        # Never the backbone itself, which owns this: a cycle would keep its weights until the next collection.
        self._children = backbone._modules
        self._modules = list(backbone.modules())[1:]
        self._types = list(map(type, self._modules))
        self._config = backbone.config
        self._dicts = [self._children, vars(self._config), *chain(*map(compat.module_state, self._modules))]
        self._copies = [dict(contents) for contents in self._dicts]
        self._slots = [module._parameters for module in backbone.modules() if module._parameters]
        self._views = [parameter.detach() for parameter in self.parameters()]
        self._addresses = list(map(Tensor.data_ptr, self._views))

    def parameters(self) -> list[Tensor]:
        return [parameter for slots in self._slots for parameter in slots.values() if parameter is not None]

    def same_code(self, backbone: nn.Module) -> bool:
        try:
            same_objects = backbone._modules is self._children and backbone.config is self._config
            return same_objects and self._dicts == self._copies and self._types == list(map(type, self._modules))
        except (RuntimeError, ValueError):  # an attribute that holds an array was replaced
            return False

    def same_memory(self) -> bool:
        parameters = self.parameters()
        try:
            same_addresses = list(map(Tensor.data_ptr, parameters)) == self._addresses
            return same_addresses and all(map(Tensor.is_set_to, parameters, self._views))
        except RuntimeError:  # a tensor without storage
            return False


def find_obstacle(modules: Iterable[tuple[str, nn.Module]]) -> str | None:
    """Something that the user has attached or switched on, which needs these modules to be called."""
    for path, module in modules:
        name = path or "the model"
        if module.training:
            return "the model is in training mode; call eval()"
        if compat.has_user_hooks(module):
            return f"a hook is set on {name}"
        if "base_layer" in module._modules:
            return f"an adapter wraps {name}; call merge_and_unload()"
        if is_patched(module, "forward"):
            return f"the forward of {name} was replaced"
    return None


def is_patched(module: nn.Module, method: str) -> bool:
    """Libraries that patch a method undo it by storing the old one on the instance, which is no patch."""
    found = vars(module).get(method)
    if found is None:
        return False
    return getattr(found, "__self__", None) is not module or found.__func__ is not getattr(type(module), method)

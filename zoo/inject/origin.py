"""Whose code a model runs. A probe can miss what someone else's does, such as a clamp that few inputs reach."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from zoo import compat
from zoo.errors import UnsupportedError
from zoo.inject.swap import original_class
from zoo.policies import DecoderPolicy
from zoo.policies.registry import policy_for

# With the packages whose decorators transformers puts on its own methods.
LIBRARIES = frozenset({"torch", "transformers", "huggingface_hub", "kernels", "typing_extensions"})


def own_packages(policy: DecoderPolicy) -> frozenset[str]:
    """Those that the architecture comes from. zoo's own policies describe only transformers' code."""
    classes = [type(policy)] if _is_built_in(type(policy)) else [type(policy), type(policy.config)]
    return LIBRARIES | {package_of(cls.__module__) for cls in classes}


def policy_of(module: nn.Module) -> type[DecoderPolicy] | None:
    """None also for remote code that only shares its model type with one of transformers' architectures."""
    policy = policy_for(module.config.model_type) if isinstance(module, PreTrainedModel) else None
    if policy is None or not _is_built_in(policy):
        return policy
    is_remote = LIBRARIES.isdisjoint(package_of(type(each).__module__) for each in (module, module.config))
    return None if is_remote else policy


def _is_built_in(policy: type) -> bool:
    return package_of(policy.__module__) == "zoo"


def comes_from(function: Callable[..., Any] | None, packages: frozenset[str]) -> bool:
    """Goes by where the code was written, as `functools.wraps` copies the name of the module."""
    while function is not None:
        package = package_of(getattr(function, "__globals__", {}).get("__name__", ""))
        if package not in packages and package not in sys.stdlib_module_names:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def has_method_from(module: nn.Module, method: str, packages: frozenset[str] = LIBRARIES) -> bool:
    return comes_from(getattr(original_class(module), method), packages)


def require_own_code(policy: DecoderPolicy, backbone: nn.Module, called: Iterable[nn.Module] = ()) -> None:
    """The modules that are `called` as they are may hold any code."""
    packages = own_packages(policy)
    for path, module in backbone.named_modules(memo=set(called)):
        cls = original_class(module)
        if path and package_of(cls.__module__) not in packages:
            raise UnsupportedError(f"{path} is a {cls.__name__}, which the policy does not know")
        if not has_method_from(module, "forward", packages):
            raise UnsupportedError(f"the forward of {cls.__name__} is not the architecture's own")
    if not comes_from(compat.attention_function(policy.config), packages):
        raise UnsupportedError("the attention function was replaced")


def package_of(module_name: str) -> str:
    return module_name.partition(".")[0]

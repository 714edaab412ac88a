"""Which policy serves which `model_type`."""

import functools
import importlib
import pkgutil

import zoo.policies
from zoo.errors import ArgumentError
from zoo.policies.decoder import DecoderPolicy

REQUIRED = ("model_types", "container", "blocks", "weights", "stack")

_registered: dict[str, type[DecoderPolicy]] = {}


@functools.cache
def built_in_policies() -> dict[str, type[DecoderPolicy]]:
    """Every policy in this package, so that a new file needs no entry anywhere."""
    modules = [
        importlib.import_module(f"zoo.policies.{info.name}") for info in pkgutil.iter_modules(zoo.policies.__path__)
    ]
    found = (value for module in modules for value in vars(module).values() if _is_policy(value))
    return {model_type: policy for policy in found for model_type in getattr(policy, "model_types", ())}


def register_policy(policy: type[DecoderPolicy]) -> type[DecoderPolicy]:
    """Makes `init_inference` use `policy` for its `model_types`, in place of any other. Works as a decorator too."""
    if not _is_policy(policy):
        raise ArgumentError(f"register_policy() takes a subclass of zoo.policies.DecoderPolicy, not {policy!r}.")
    if missing := [name for name in REQUIRED if not getattr(policy, name, None)]:
        raise ArgumentError(f"{policy.__name__} must set {', '.join(missing)}.")
    if isinstance(policy.model_types, str):
        raise ArgumentError(f"{policy.__name__}.model_types must be a tuple: ({policy.model_types!r},).")
    _registered.update(dict.fromkeys(policy.model_types, policy))
    return policy


def policy_for(model_type: str) -> type[DecoderPolicy] | None:
    return _registered.get(model_type) or built_in_policies().get(model_type)


def _is_policy(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, DecoderPolicy)

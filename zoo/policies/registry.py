"""Which policy serves which model."""

import functools
import importlib
import pkgutil
from typing import Any

import zoo.policies
from zoo.errors import ArgumentError
from zoo.policies.blocks.form import BlockPolicy
from zoo.policies.decoder import DecoderPolicy

REQUIRED = ("model_types", "container", "blocks", "weights", "stack")

_registered: dict[str, type[DecoderPolicy]] = {}


@functools.cache
def _subclasses(base: type) -> list[Any]:
    """Every policy in this package, so that a new file needs no entry anywhere."""
    modules = [
        importlib.import_module(f"zoo.policies.{info.name}") for info in pkgutil.iter_modules(zoo.policies.__path__)
    ]
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, type) and issubclass(value, base)]


@functools.cache
def built_in_policies() -> dict[str, type[DecoderPolicy]]:
    return {name: policy for policy in _subclasses(DecoderPolicy) for name in getattr(policy, "model_types", ())}


@functools.cache
def block_policies() -> dict[str, type[BlockPolicy]]:
    """By the name of the model's class."""
    return {name: policy for policy in _subclasses(BlockPolicy) for name in getattr(policy, "classes", ())}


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


def block_policy_for(model: object) -> type[BlockPolicy] | None:
    """It serves subclasses too, since the model's own `forward` still runs."""
    own = (cls for cls in type(model).__mro__ if cls.__module__.startswith(("diffusers.", "transformers.")))
    return next(filter(None, (block_policies().get(cls.__name__) for cls in own)), None)


def _is_policy(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, DecoderPolicy)

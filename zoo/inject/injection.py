"""The state that an injected backbone carries."""

import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from zoo import compat, ops
from zoo.containers import Stack
from zoo.errors import UnsupportedError, ZooWarning
from zoo.graph import Pool
from zoo.inject.placement import place
from zoo.inject.swap import defining_class, original_class
from zoo.inject.verify import probe
from zoo.inject.watch import Snapshot, find_obstacle
from zoo.policies.decoder import DecoderPolicy, build_stack

ATTRIBUTE = "_zoo_injection"


class Fallback(Exception):
    """This call needs the original code. The message is the reason, as the report counts it."""


@dataclass
class Binding:
    """The fused form of a backbone as it stands. It is replaced when the backbone changes."""

    policy: DecoderPolicy
    stack: Stack
    backend: ops.Backend
    graph: bool
    snapshot: Snapshot
    steps: Pool = field(default_factory=Pool)
    plain_heads: dict[type, bool] = field(default_factory=dict)  # what `head_is_plain` found, by model class

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.snapshot.parameters())


class Injection:
    def __init__(self, policy: type[DecoderPolicy], graph: bool, verify: bool) -> None:
        self.policy, self.graph, self.verify = policy, graph, verify
        self.fallbacks: Counter[str] = Counter()
        self.lock = threading.RLock()
        self.binding: Binding | None = None
        self._refusal: tuple[Snapshot, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model has other memory, so it binds anew.
        return Injection, (self.policy, self.graph, self.verify)

    def count(self, reason: str) -> None:
        with self.lock:
            self.fallbacks[reason] += 1

    def drop_stale_memory(self) -> None:
        with self.lock:
            self._refusal = None
            if self.binding and not self.binding.snapshot.same_memory():
                self.binding = None

    def for_call(self, backbone: nn.Module) -> Binding:
        """The binding on which to run a call now, or Fallback."""
        try:
            binding = self.bind(backbone)
        except UnsupportedError as error:
            raise Fallback(str(error)) from None
        if reason := compat.ambient_mode(binding.stack.layout.device):
            raise Fallback(reason)
        if binding.needs_gradients():
            raise Fallback("gradients are needed")
        return binding

    def bind(self, backbone: nn.Module, warn: bool = True) -> Binding:
        """Raises Fallback for something that the user can switch off again, else UnsupportedError."""
        if binding := self._current(backbone):
            return binding
        with self.lock:
            if binding := self._current(backbone):
                return binding
            if self._refusal and self._refusal[0].same_code(backbone) and self._refusal[0].same_memory():
                raise UnsupportedError(self._refusal[1])
            # The old binding is kept meanwhile: it is right again once the hook is gone.
            if reason := find_obstacle(list(backbone.named_modules())[1:]):
                raise Fallback(reason)
            previous, self.binding, self._refusal = self.binding, None, None
            try:
                self.binding = self._build(backbone, previous)
            except UnsupportedError as error:
                self._refusal = Snapshot(backbone), str(error)
                if warn:
                    warnings.warn(f"The model now runs its original code: {error}.", ZooWarning, stacklevel=2)
                raise
            return self.binding

    def _current(self, backbone: nn.Module) -> Binding | None:
        binding = self.binding
        return binding if binding and binding.snapshot.same_code(backbone) and binding.snapshot.same_memory() else None

    def _build(self, backbone: nn.Module, previous: Binding | None) -> Binding:
        policy = self.policy(backbone.config)
        _check_classes(policy, backbone)
        layout = build_stack(policy, backbone).layout
        backend = ops.select_backend(layout.device)
        # Memory that the user has just assigned stays where it is, as they may go on writing to it.
        place(backbone, huge_pages=previous is None)
        stack = build_stack(policy, backbone)
        proven = previous and previous.snapshot.same_code(backbone) and previous.stack.layout == layout
        if self.verify and not proven:
            probe(policy, backbone, stack, backend)
        return Binding(policy, stack, backend, self.graph, Snapshot(backbone))


def injection_of(module: nn.Module) -> Injection | None:
    return vars(module).get(ATTRIBUTE)


def is_own_code(cls: type, policy: type[DecoderPolicy], config: Any) -> bool:
    """Whether a class comes with the architecture. A probe can miss what another does, such as a rare clamp."""
    packages = {"torch", "transformers", *(own.__module__.split(".")[0] for own in (policy, type(config)))}
    return cls.__module__.split(".")[0] in packages


def _check_classes(policy: DecoderPolicy, backbone: nn.Module) -> None:
    for path, module in backbone.named_modules():
        cls = original_class(module) if path else defining_class(backbone, "forward")
        if not is_own_code(cls, type(policy), policy.config):
            raise UnsupportedError(f"{path or 'the backbone'} is a {cls.__name__}, which the policy does not know")

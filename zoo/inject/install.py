"""Injects a whole model, all or nothing, and reverts it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from zoo import compat, ops
from zoo.errors import ArgumentError, InputError, UnsupportedError, ZooWarning
from zoo.inject.blocks.entry import forget_recordings
from zoo.inject.blocks.padding import note_holder
from zoo.inject.blocks.plan import BlockPlan, conv_weights
from zoo.inject.blocks.state import BLOCK, FUSION, Fusion
from zoo.inject.casting import cast_and_move, needs_conversion
from zoo.inject.injection import ATTRIBUTE, Fallback, Injection, injection_of
from zoo.inject.match import Match, find_block_models, find_matches, is_served, join, parts_of, unfused_messages
from zoo.inject.offload.weight import load_back
from zoo.inject.placement import place, unplace
from zoo.inject.quantizing import (
    guard_loading,
    parse_scheme,
    quantized,
    require_kernel_types,
    require_quantizable,
    schemes_in,
)
from zoo.inject.record import RECORD, Record
from zoo.inject.swap import Override, is_swapped, swap, unswap
from zoo.inject.traced.plan import TracedPlan
from zoo.inject.traced.site import SITE, Sites
from zoo.inject.watch import require_own_forward
from zoo.ops.cpu.memory import return_freed_memory
from zoo.parallel.holdings import holdings_of
from zoo.parallel.layers import part_of

Model = TypeVar("Model")
Overrides = Callable[[Match], dict[nn.Module, tuple[Override, ...]]]
BACKBONE_PATH = "_zoo_backbone_path"  # on each root
SHARED_INJECTION = "_zoo_shared_injection"  # on each swapped module
TRAINING = "_zoo_training"  # on the module that an engine trains, and on each that it swapped
STRICT_ADVICE = " Pass strict=False to run it on its original code."  # cut off where zoo itself asked for strict


@dataclass
class _Prepared:
    """A model, or a component of a pipeline, that is converted and probed, but not yet changed otherwise."""

    record: Record
    injections: list[tuple[Match, Injection]] = field(default_factory=list)
    plans: list[BlockPlan] = field(default_factory=list)
    traced: TracedPlan | None = None
    unknown: set[str] = field(default_factory=set)  # the paths that no policy knows
    waiting: dict[str, str] = field(default_factory=dict)  # unfused as it stands now; `report` looks again

    def note_unquantized(self, model: nn.Module) -> None:
        for path in self.record.skipped:
            is_partly = schemes_in(model.get_submodule(path))
            which = "Only the models with a policy inside it are" if is_partly else "It is not"
            self.record.skipped[path] += f". {which} quantized"

    def install(self, model: nn.Module, overrides: Overrides) -> None:
        _remove(model)
        if self.traced:
            self.traced.install()
            self.record.skipped |= self.traced.found.skipped
        for match, injection in self.injections:
            vars(match.backbone)[ATTRIBUTE], vars(match.root)[BACKBONE_PATH] = injection, match.backbone_path
            for module, methods in overrides(match).items():
                swap(module, methods)
                vars(module)[SHARED_INJECTION] = injection
        for plan in self.plans:
            plan.install()
        vars(model)[RECORD] = self.record
        note_holder(model)
        guard_loading(model)


def inject(
    model: Any,
    overrides: Overrides,
    *,
    dtype: torch.dtype | None,
    device: torch.device,
    graph: bool,
    verify: bool,
    strict: bool,
    allows_unknown: bool = False,
    quantize: str | None = None,
) -> None:
    """`model` is a module or a pipeline. With `allows_unknown`, `strict` applies only to models that have a policy."""
    parts, prepared = parts_of(model), {}
    if offloaded := [name for name, part in parts.items() if name and compat.is_offloaded(part)]:
        raise InputError(f"The pipeline's {offloaded[0]} is offloaded. Call init_inference first, and then offload.")
    if scheme := parse_scheme(quantize):
        require_quantizable(model, scheme)
    with ExitStack() as undo:
        for name, part in parts.items():
            now, record = Record.of(part), Record.before_injection(part)
            record.backend = ops.select_backend(device).name
            undo.enter_context(_restored_on_error(part, now, converts=needs_conversion(part, dtype, device)))
            if scheme:  # before the cast, which would round the weights a first time
                undo.enter_context(quantized(part, scheme, device, name))
            cast_and_move(part, dtype, device)
            require_kernel_types(part, name)
            part.eval().requires_grad_(False)
            prepared[name] = _prepare(part, record, device, graph, verify)
        skipped: dict[str, str] = {}
        for name, ready in prepared.items():
            if schemes_in(model):
                ready.note_unquantized(parts[name])
            skipped |= {join(name, path): reason for path, reason in (ready.record.skipped | ready.waiting).items()}
        unknown = {join(name, path) for name, ready in prepared.items() for path in ready.unknown}
        for path, message in unfused_messages(model, skipped).items():
            if strict and not (allows_unknown and path in unknown):
                raise UnsupportedError(message + STRICT_ADVICE)
            warnings.warn(message, ZooWarning, stacklevel=3)
        for name, ready in prepared.items():
            ready.install(parts[name], overrides)
    if scheme:
        return_freed_memory()


def revert(model: Model) -> Model:
    """Makes `model` or a pipeline plain again, in place, and returns it. A cast or a move stays."""
    parts = require_parts(model, "revert").values()
    for part in parts:
        require_unsharded(part)
        require_unquantized(part, "reverted")
    for part in parts:
        load_back(part)
        uninject(part)
    return model


def uninject(model: nn.Module) -> None:
    record = Record.before_injection(model)
    unplace(model, conv_weights(model))
    _remove(model)
    record.restore(model)


def backbone_of(root: nn.Module) -> nn.Module:
    return root.get_submodule(vars(root).get(BACKBONE_PATH, ""))


def require_parts(model: object, function: str) -> dict[str, nn.Module]:
    if not (parts := parts_of(model)):
        raise ArgumentError(f"{function}() takes a torch module or a pipeline, not a {type(model).__name__}.")
    return parts


def require_unsharded(model: nn.Module) -> None:
    if any(holdings_of(m) or (vars(m).get(TRAINING) and compat.is_sharded(m)) for m in model.modules()):
        raise InputError("This model is sharded for training. Export it with engine.save_pretrained, and load that.")
    if any(map(part_of, model.modules())):
        raise InputError("This model is sharded over ranks. Call save_pretrained on all of them, and load that.")


def require_unquantized(model: nn.Module, purpose: str) -> None:
    if schemes := schemes_in(model):
        raise UnsupportedError(
            f"This model is quantized to {schemes[0]}, and cannot be {purpose}, as its original weights are gone. "
            "Load the original model again."
        )


def _cannot_quantize(model: nn.Module, reason: object) -> UnsupportedError:
    return UnsupportedError(f"zoo cannot run {type(model).__name__} quantized: {reason}. Use it without quantize.")


def _prepare(model: nn.Module, record: Record, device: torch.device, graph: bool, verify: bool) -> _Prepared:
    ready, matches = _Prepared(record), list(find_matches(model, record.skipped))
    for path, found, policy in find_block_models(model):
        ready.plans.append(BlockPlan(found, Fusion(policy, graph, verify)))
        skipped = ready.plans[-1].survey(None, device).skipped
        if (failure := ready.plans[-1].fusion.failed_probe()) and schemes_in(found):
            raise _cannot_quantize(found, failure)
        ready.waiting |= {join(path, inner): reason for inner, reason in skipped.items()}
    if not (matches or ready.plans or record.skipped):
        record.skipped[""] = f"{type(model).__name__} holds no transformers model"
    ready.unknown = {path for path in record.skipped if not is_served(model.get_submodule(path))}
    unserved = {path: reason for path, reason in record.skipped.items() if path in ready.unknown}
    for match in matches:
        injection, path = Injection(match.policy, graph, verify), join(match.root_path, match.backbone_path)
        try:
            _bind(match, injection)
        except UnsupportedError as error:
            if schemes_in(match.backbone):  # the original code would widen every weight for every call
                raise _cannot_quantize(match.root, error) from error
            record.skipped[path] = str(error)
            unserved |= {path: str(error)} if match.holders else {}  # the larger model may have set it up otherwise
            unplace(match.root)
            continue
        except Fallback as obstacle:
            ready.waiting[path] = f"{obstacle}. It will be fused once that has changed"
        ready.injections.append((match, injection))
    ready.traced = TracedPlan(model, unserved, Sites(verify), device)
    record.skipped |= ready.traced.reasons
    return ready


def _bind(match: Match, injection: Injection) -> None:
    require_own_forward(match.backbone)
    injection.bind(match.backbone, warn=False)
    place(match.root, huge_pages=True)  # the head


def _remove(model: nn.Module) -> None:
    forget_recordings(model)
    for module in model.modules():
        if is_swapped(module):
            unswap(module)
        for name in (ATTRIBUTE, BACKBONE_PATH, BLOCK, FUSION, RECORD, SHARED_INJECTION, SITE, TRAINING):
            vars(module).pop(name, None)


@contextmanager
def _restored_on_error(model: nn.Module, flags: Record, converts: bool) -> Iterator[None]:
    # A cast loses digits, so the old tensors are held until it is known to stay.
    parameters = [(parameter, parameter.data) for parameter in model.parameters()] if converts else []
    buffers = [(module, dict(module._buffers)) for module in model.modules()] if converts else []
    try:
        yield
    except BaseException:
        for parameter, data in parameters:
            parameter.data = data
        for module, saved in buffers:
            module._buffers.update(saved)
        if not any(map(injection_of, model.modules())):
            unplace(model)
        flags.restore(model)
        raise

"""Adds up what was watched, into plain data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from zoo.observe.meter import Traffic
from zoo.profiling.tensors import KINDS, Allocation, Tensors
from zoo.profiling.watching import Watch

PHASES = ("forward", "backward", "optimizer", "generate", "evaluate", "other")
LARGEST, CURVE_POINTS = 10, 300


@dataclass
class ModuleCost:
    """With all that is inside of the module."""

    parameters: int = 0
    flops: int = 0
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    allocated_bytes: int = 0  # all that it made, but for model state
    kept_bytes: int = 0  # of the activations that it made, those that were alive at the activations' peak


@dataclass
class PhaseCost:
    seconds: float = 0.0
    flops: int = 0


@dataclass
class Summary:
    name: str
    device: torch.device
    dtype: torch.dtype  # of most of the FLOPs
    bytes_read: int
    phases: dict[str, PhaseCost]
    modules: dict[str, ModuleCost]
    collectives: dict[tuple[str, str], Traffic]
    uncounted: dict[str, int]  # operators that may have done FLOPs, and their calls
    peak: dict[str, int]  # bytes by kind, when their sum was highest
    most: dict[str, int]  # each kind at its own peak
    largest: list[Allocation]
    curve: list[tuple[float, dict[str, int]]]  # the fullest moment of each slice of time


def summarize(watch: Watch, collectives: dict[tuple[str, str], Traffic]) -> Summary:
    subject, ledger = watch.subject, watch.ledger
    modules, phases = _with_parameters(watch), {name: PhaseCost() for name in PHASES}
    for (phase, shares), seconds in ledger.seconds().items():
        phases.setdefault(phase, PhaseCost()).seconds += seconds
        for path, share in shares if phase not in ("optimizer", "other") else ():
            for cost in _upwards(modules, path):
                cost.backward_seconds += seconds * share * (phase == "backward")
                cost.forward_seconds += seconds * share * (phase != "backward")
    for (phase, shares), flops in ledger.flops.items():
        phases.setdefault(phase, PhaseCost()).flops += flops
        for path, share in shares:
            for cost in _upwards(modules, path):
                cost.flops += round(flops * share)
    for allocation in watch.tensors.allocations():
        for cost in _upwards(modules, allocation.where) if allocation.kind in KINDS[3:] else ():
            cost.allocated_bytes += allocation.bytes

    history = [(when, dict(sizes)) for when, sizes, _ in watch.tensors.history()]
    fullest = max(range(len(history)), key=lambda index: sum(history[index][1].values()))
    busiest = max(range(len(history)), key=lambda index: history[index][1].get("activations", 0))
    for allocation in _alive(watch.tensors, busiest):
        for cost in _upwards(modules, allocation.where) if allocation.kind == "activations" else ():
            cost.kept_bytes += allocation.bytes
    dtype = next((dtype for dtype, _ in ledger.flops_by_dtype.most_common() if dtype and dtype.is_floating_point), None)
    return Summary(
        name=subject.name,
        device=subject.device,
        dtype=dtype or torch.float32,
        bytes_read=ledger.bytes_read,
        phases={name: cost for name, cost in phases.items() if cost.seconds or cost.flops},
        modules=modules,
        collectives=collectives,
        uncounted=dict(watch.uncounted),
        peak={kind: history[fullest][1].get(kind, 0) for kind in KINDS},
        most={kind: max(sizes.get(kind, 0) for _, sizes in history) for kind in KINDS},
        largest=sorted(_alive(watch.tensors, fullest), key=lambda each: -each.bytes)[:LARGEST],
        curve=_thinned(history),
    )


def _with_parameters(watch: Watch) -> dict[str, ModuleCost]:
    paths = watch.subject.paths
    modules = {"": ModuleCost()} | {path: ModuleCost() for path in paths.values()}
    counted = set[tuple[int, int]]()  # a tied weight counts once in each module that holds it
    for module, path in paths.items():
        for parameter in module.parameters(recurse=False):
            for cost in _upwards(modules, path):
                if (key := (id(cost), id(parameter))) not in counted:
                    counted.add(key)
                    cost.parameters += 0 if torch.nn.parameter.is_lazy(parameter) else parameter.numel()
    return modules


def _upwards(modules: dict[str, ModuleCost], path: str) -> Iterator[ModuleCost]:
    while path:
        yield modules[path]
        path = path.rpartition(".")[0]
    yield modules[""]


def _alive(tensors: Tensors, moment: int) -> list[Allocation]:
    live = next(live for index, (_, _, live) in enumerate(tensors.history()) if index == moment)
    return [replace(allocation, bytes=size) for allocation, size in live.items()]


def _thinned(history: list[tuple[float, dict[str, int]]]) -> list[tuple[float, dict[str, int]]]:
    length, slices, totals = max(when for when, _ in history) or 1.0, {}, Counter[int]()
    for when, sizes in history:
        index, total = int(when / length * CURVE_POINTS), sum(sizes.values())
        if total >= totals[index]:
            slices[index], totals[index] = (when, sizes), total
    return [slices[index] for index in sorted(slices)]

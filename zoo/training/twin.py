"""A second instance of the model in training, which inference can be injected into.

Its modules have the classes and settings of the trained ones, less adapters, hooks and sharding. Its weights are its
own, in the compute type, and have memory only during a call. So nothing that training uses is ever written to.
It is split over the tensor ranks as the trained model is, but has the blocks of all stages, and all experts.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from zoo import ops
from zoo.checkpoint.held import Held, held_parameters
from zoo.compat import lora, pretrained
from zoo.compat.copies import settings_of
from zoo.errors import UnsupportedError
from zoo.inference.seq2seq_split import keep_local, seq2seq_chains
from zoo.inject.match import join
from zoo.inject.swap import original_class
from zoo.observe.memory import fits
from zoo.ops.cpu.memory import HAS_HUGE_PAGES, Arena
from zoo.parallel import layers
from zoo.policies.blocks.sharding import Chain
from zoo.training.zero import Replicas


@dataclass(frozen=True)
class Part:
    """A module of the trained model."""

    path: str
    outer: nn.Module  # as its parent holds it
    module: nn.Module  # inside any adapters
    adapters: tuple[Any, ...]


@dataclass(frozen=True)
class Weight:
    shape: torch.Size
    dtype: torch.dtype
    is_transposed: bool  # as inference lays it out


class Outline:
    """The trained model as it stands. A twin serves for as long as `key` stays the same."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, zero: Replicas) -> None:
        """`model` is the engine's, or lies within PEFT's wrapper."""
        sizes = zero.layout.sizes
        # For weights that only other pipeline or expert ranks may have.
        self.spread = held_parameters(zero.model) if sizes.pp * sizes.ep > 1 else {}
        self.parts, self.weights = list(_parts(model, "")), list[Weight]()
        self.indices: list[dict[str, int]] = []  # for each part, of its parameters among the weights
        seen: dict[tuple[int, ...], int] = {}
        for part in self.parts:
            self.indices.append({})
            for name, parameter in part.module.named_parameters(recurse=False, remove_duplicate=False):
                identity = id(parameter), *map(id, lora.adapting(part.adapters, name))  # an adapter unties it
                if identity not in seen:
                    seen[identity] = len(self.weights)
                    is_wide = dtype != torch.float32 and pretrained.stays_float32(model, join(part.path, name), dtype)
                    own = (torch.float32 if is_wide else dtype) if parameter.is_floating_point() else parameter.dtype
                    is_transposed = isinstance(part.module, Conv1D) and name == "weight"
                    self.weights.append(Weight(self._shape_of(parameter), own, is_transposed))
                self.indices[-1][name] = seen[identity]
        self.key = [(part.path, original_class(part.module)) for part in self.parts], self.indices, self.weights

    def require_room(self, device: torch.device) -> None:
        if not fits(sum(self.sizes()), device):
            raise UnsupportedError("there is no memory for a copy of the weights")

    def sizes(self) -> list[int]:
        return [weight.shape.numel() * weight.dtype.itemsize for weight in self.weights]

    def _shape_of(self, parameter: Tensor) -> torch.Size:
        cut = self.spread[parameter].holding.cuts.get("expert") if parameter in self.spread else None
        return torch.Size(cut.whole_shape(parameter.shape)) if cut else parameter.shape


class Twin:
    def __init__(self, outline: Outline, device: torch.device, team: ops.Team | None) -> None:
        self.key, self.team = outline.key, team
        self._arena = Arena.holding(outline.sizes()) if device.type == "cpu" and HAS_HUGE_PAGES else None
        self._weights = [self._allocate(weight, device) for weight in outline.weights]
        self._emptied: list[tuple[torch.UntypedStorage, int]] = []
        self._modules: dict[str, nn.Module] = {}
        for part, indices in zip(outline.parts, outline.indices, strict=True):
            module = self._modules[part.path] = object.__new__(original_class(part.module))
            nn.Module.__init__(module)
            module.training = False
            module._modules.update(dict.fromkeys(part.module._modules))
            module._parameters.update(dict.fromkeys(part.module._parameters))
            module._parameters.update({name: self._weights[index] for name, index in indices.items()})
            if part.path:
                parent, _, name = part.path.rpartition(".")
                self._modules[parent]._modules[name] = module
        self.model: Any = self._modules[""]
        self._chains: list[Chain] = []
        if team is not None:
            self._take_settings(outline)
            self._chains = seq2seq_chains(self.model)
            for part in outline.parts:
                if trained := layers.part_of(part.module):
                    layers.attach(self._modules[part.path], layers.Part(team, trained.role, trained.split))

    @contextmanager
    def holding_memory(self) -> Iterator[None]:
        """On Linux a CPU's pages go back to the system while their addresses stay, and so do the recordings."""
        try:
            for storage, size in self._emptied:
                storage.resize_(size)
            self._emptied = []
            yield
        finally:
            for storage in (weight.untyped_storage() for weight in self._weights):
                if storage.resizable() and (size := storage.nbytes()):
                    self._emptied.append((storage, size))
                    storage.resize_(0)
            if self._arena is not None:
                _give_pages_back(self._arena)

    @torch.no_grad()
    def refresh(self, outline: Outline, zero: Replicas) -> None:
        """Takes all settings and weights anew: no edit of those can be relied on to show.

        Collective under stage 3, and over all ranks if stages or experts are spread.
        """
        self._take_settings(outline)
        keep_local(self._chains)  # which an adapter keeps training from
        waiting: dict[nn.Module, list[tuple[Part, str, int]]] = defaultdict(list)
        done = set[int]()
        for part, indices in zip(outline.parts, outline.indices, strict=True):
            waiting[part.outer] += [(part, name, index) for name, index in indices.items() if index not in done]
            done.update(indices.values())

        def copy_from(unit: nn.Module) -> None:
            for job in (job for module in unit.modules() for job in waiting.pop(module, ())):
                self._copy(*job)

        if not outline.spread:
            return zero.visit_whole(copy_from)
        for part, name, index in (job for jobs in waiting.values() for job in jobs):
            dtype = torch.float32 if part.adapters else self._weights[index].dtype
            with _gathered(part, name, outline.spread, dtype):
                self._copy(part, name, index)
        return None

    def _take_settings(self, outline: Outline) -> None:
        for part in outline.parts:
            own = self._modules[part.path]
            vars(own).update({k: v for k, v in settings_of(part.module).items() if not _is_method_of(part.module, v)})
            own._buffers.update(part.module._buffers)

    def _copy(self, part: Part, name: str, index: int) -> None:
        target, split = self._weights[index], layers.part_of(part.module)
        if part.adapters and any(isinstance(weight, DTensor) for _, _, weight in _sources(part, name)):
            raise UnsupportedError("a leaf_module lies inside an adapter")
        if split and split.role == "inputs" and name == "bias" and split.team.rank:
            target.zero_()  # inference adds it before the sum, so only once
        else:
            adapters = lora.adapting(part.adapters, name)
            lora.merge_into(target, getattr(part.module, name), name, adapters, partial(_cut, split))

    def _allocate(self, weight: Weight, device: torch.device) -> nn.Parameter:
        shape = torch.Size(reversed(weight.shape)) if weight.is_transposed else weight.shape
        if self._arena is not None and shape.numel():
            rows: Tensor = self._arena.empty(shape, weight.dtype)
        else:
            rows = torch.empty(shape, dtype=weight.dtype, device=device)
        return nn.Parameter(rows.t() if weight.is_transposed else rows, requires_grad=False)


def _cut(part: layers.Part | None, whole: Tensor, dim: int) -> Tensor:
    if part is None or dim != int(part.role == "inputs"):
        return whole
    return replace(part.split, dim=dim).take(whole, part.team.rank)


def _sources(part: Part, name: str) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """A parameter and those of the adapters around it, each with its module and its name there."""
    around = [module for module in part.outer.modules() if module is not part.module] if part.adapters else []
    slots = [(part.module, name), *((module, key) for module in around for key in module._parameters)]
    return [(module, key, weight) for module, key in slots if (weight := module._parameters[key]) is not None]


@contextmanager
def _gathered(part: Part, name: str, spread: dict[Tensor, Held], dtype: torch.dtype) -> Iterator[None]:
    """Collective. Meanwhile the modules show the values of all stages and experts, where merging reads them."""
    sources = [source for source in _sources(part, name) if source[2] in spread]
    try:
        for module, key, weight in sources:
            held = spread[weight]
            whole, cut = held.gather(weight, dtype), held.holding.cuts.get("tensor")
            module._parameters[key] = nn.Parameter(cut.take(whole, held.layout.tensor.rank) if cut else whole, False)
        yield
    finally:
        for module, key, weight in sources:
            module._parameters[key] = weight


def _give_pages_back(arena: Arena) -> None:
    """With memory to spare, the system takes them only when it needs them: new ones cost several times the copy."""
    if hasattr(mmap, "MADV_FREE") and fits(len(arena), torch.device("cpu")):
        with suppress(OSError):  # a kernel without that
            return arena.madvise(mmap.MADV_FREE)
    return arena.madvise(mmap.MADV_DONTNEED)


def _parts(outer: nn.Module, path: str) -> Iterator[Part]:
    module, adapters = lora.unwrap(outer)
    yield Part(path, outer, module, adapters)
    for name, child in module._modules.items():
        if child is not None:
            yield from _parts(child, join(path, name))


def _is_method_of(module: nn.Module, value: object) -> bool:
    """A library that undoes a patch leaves one on the instance. The twin's class has its own."""
    return getattr(value, "__self__", None) is module

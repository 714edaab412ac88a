"""Follows the memory of tensors from their making to their end."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zoo.compat.profiling import sharded_weights
from zoo.ops.quantized import Quantized
from zoo.profiling.owners import plain_memory

KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries")


@dataclass(eq=False)
class Allocation:
    """The memory of a tensor and of its views."""

    kind: str
    where: str  # the name of a parameter, or the path of the module that made it
    shape: tuple[int, ...]
    dtype: torch.dtype
    bytes: int = 0


class Tensors:
    def __init__(self, device: torch.device, host_time: Callable[[], float]) -> None:
        self._device, self._host_time = device, host_time
        self._live: dict[int, tuple[Allocation, Any]] = {}  # by the id of the storage, with a weak reference to it
        self._there_before: list[Allocation] = []
        self._changes: list[tuple[float, Allocation, int]] = []  # when, what, and its size from then on
        self._gathered: dict[int, tuple[torch.UntypedStorage, int]] = {}  # which ZeRO frees and fills again
        self._files = _mapped_files() if device.type == "cpu" else []

    def made(self, tensor: Tensor, kind: str, where: str) -> None:
        if (allocation := self._new(tensor, kind, where)) is not None:
            self._changes.append((self._host_time(), allocation, allocation.bytes))

    def is_known(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._live

    def note_state(self, parts: dict[str, nn.Module], optimizers: list[Any]) -> None:
        """Names the model's state. What was not seen being made was there from the start."""
        names: dict[Tensor, str] = {}
        for prefix, model in parts.items():
            for name, master, whole, gradient in sharded_weights(model):
                names[master] = name
                self._note(gradient, "gradients", name)
                self._note(whole, "weights", name, is_gathered=True)
            names |= {x: name for name, x in model.named_parameters(prefix)}
            for name, buffer in model.named_buffers(prefix):
                self._note(buffer, "weights", name)
        for optimizer in optimizers:
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                name, state = names.setdefault(parameter, "outside the model"), optimizer.state.get(parameter, {})
                for key, value in state.items():
                    self._note(value, "optimizer", f"{name} ({key})")
        for parameter, name in names.items():
            self._note(parameter, "weights", name)
            self._note(parameter.scales if isinstance(parameter, Quantized) else None, "weights", f"{name} (scales)")
            self._note(parameter.grad if parameter.is_leaf else None, "gradients", name)

    def look_at_gathered(self) -> None:
        for key, (storage, known) in self._gathered.items():
            if (size := storage.nbytes()) != known:
                self._gathered[key], allocation = (storage, size), self._live[key][0]
                self._changes.append((self._host_time(), allocation, size))

    def stop(self) -> None:
        self._live.clear()
        self._gathered.clear()

    def history(self) -> Iterator[tuple[float, Counter[str], dict[Allocation, int]]]:
        """At the start and after each change: the time, the bytes of each kind, and all that is alive."""
        sizes, live = Counter[str](), dict[Allocation, int]()
        for allocation in self._there_before:
            sizes[allocation.kind] += live.setdefault(allocation, allocation.bytes)
        yield 0.0, sizes, live
        for when, allocation, size in self._changes:
            sizes[allocation.kind] += size - live.pop(allocation, 0)
            if size:
                live[allocation] = size
            yield when, sizes, live

    def allocations(self) -> set[Allocation]:
        return {allocation for _, allocation, _ in self._changes}

    def _note(self, value: object, kind: str, where: str, is_gathered: bool = False) -> None:
        if not isinstance(value, Tensor) or (tensor := plain_memory(value)) is None:
            return
        storage = tensor.untyped_storage()
        if known := self._live.get(id(storage)):
            if known[0].kind in KINDS[3:]:
                known[0].kind, known[0].where = kind, where
        elif (allocation := self._new(tensor, kind, where)) is not None:
            self._there_before.append(allocation)
        if is_gathered and id(storage) in self._live:
            self._gathered.setdefault(id(storage), (storage, self._live[id(storage)][0].bytes))

    def _new(self, tensor: Tensor, kind: str, where: str) -> Allocation | None:
        storage = tensor.untyped_storage()
        if tensor.device != self._device or id(storage) in self._live:
            return None
        if any(storage.data_ptr() in addresses for addresses in self._files):
            return None
        key, allocation = id(storage), Allocation(kind, where, tuple(tensor.shape), tensor.dtype, storage.nbytes())
        self._live[key] = allocation, weakref.ref(storage, lambda _: self._freed(key))
        return allocation

    def _freed(self, key: int) -> None:
        if known := self._live.pop(key, None):
            self._changes.append((self._host_time(), known[0], 0))


def _mapped_files() -> list[range]:
    """State that is offloaded to disk is a view of a file, and takes no memory."""
    found = []
    with suppress(OSError):  # only Linux tells
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            addresses, rights, *_ = line.split()
            if rights == "rw-s" and "/zoo-" in line and "/dev/shm/" not in line:
                found.append(range(*(int(address, 16) for address in addresses.split("-"))))
    return found

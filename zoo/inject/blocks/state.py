"""What a model and its blocks carry."""

import threading
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo import ops
from zoo.errors import UnsupportedError, ZooWarning
from zoo.inject.blocks.kinds import class_kind, kind_of
from zoo.inject.blocks.probe import Read, probe
from zoo.ops.diffusion import DiffusionOps, diffusion_ops
from zoo.ops.training import kernels_for
from zoo.policies.blocks.form import BlockPolicy, Form
from zoo.policies.blocks.reader import BlockReader

FUSION = "_zoo_fusion"  # on the model and on its entries
BLOCK = "_zoo_block"  # on each block


class Fusion:
    """What the blocks of one model share."""

    def __init__(
        self, policy: type[BlockPolicy], graph: bool, verify: bool, trains: bool = False, team: ops.Team | None = None
    ) -> None:
        self.policy, self.graph, self.verify, self.trains = policy, graph, verify, trains
        self.team = team  # the ranks that the model is split over
        self.is_offloaded = False  # as of its last move. A VAE's halves cannot see the hook on the whole
        self.masks_outputs = False  # what holds the model is known to ignore the padded positions of its results
        self.fallbacks: Counter[str] = Counter()
        self.lock = threading.RLock()
        self.backends: dict[torch.device, ops.Backend] = {}
        self._refusals: dict[tuple[object, ...], str | None] = {}  # by kind of block, type and device

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.policy, self.graph, self.verify, self.trains, self.team
        return Fusion, arguments, {"masks_outputs": self.masks_outputs}

    def count(self, reason: str) -> None:
        with self.lock:
            self.fallbacks[reason] += 1

    def failed_probe(self) -> str | None:
        return next(filter(None, self._refusals.values()), None)

    def backend_on(self, device: torch.device) -> ops.Backend:
        if device not in self.backends:
            self.backends[device] = ops.select_backend(device)
        return self.backends[device]

    def ops_on(self, device: torch.device) -> DiffusionOps:
        return diffusion_ops(kernels_for(self.backend_on(device)))

    def prove(
        self, block: "Block", module: nn.Module, dtype: torch.dtype, device: torch.device, read: Read = Tensor.detach
    ) -> None:
        """Probes one block of each kind, once for each type and device. Raises UnsupportedError if it differs."""
        key = block.kind, dtype, device
        if self.verify and key not in self._refusals:
            with self.lock:
                if key not in self._refusals:
                    self._refusals[key] = self._refusal(block, module, dtype, device, read)
        if refusal := self._refusals.get(key):
            raise UnsupportedError(refusal)

    def _refusal(
        self, block: "Block", module: nn.Module, dtype: torch.dtype, device: torch.device, read: Read
    ) -> str | None:
        def attempt(chosen: DiffusionOps) -> str | None:
            return probe(block.form, module, chosen, dtype, device, read, gradients=self.trains)

        refusal = attempt(self.ops_on(device))
        is_cuda = self.backend_on(device).name == "cuda"
        if refusal and is_cuda and not attempt(diffusion_ops(kernels_for(ops.REFERENCE))):
            warnings.warn(f"Running on the slower reference back end: {refusal}.", ZooWarning, stacklevel=4)
            self.backends[device] = ops.REFERENCE  # the kernels are at fault, and not the form
            return None
        return refusal


@dataclass(eq=False)
class Block:
    fusion: Fusion
    form: type[Form]
    kind: int  # the same for blocks of a model that have the same settings and shapes
    within: "Block | None" = None  # whose container does this one's work, so that its probe has covered this one

    def read(self, module: nn.Module) -> tuple[Form, BlockReader]:
        """Raises UnsupportedError if the block has no fused form as it stands."""
        if (kind := class_kind(module)) != self.form.block:
            raise UnsupportedError(f"the block is a {kind}")
        if replaced := [name for name, value in vars(module).items() if _overrides(module, name, value)]:
            raise UnsupportedError(f"the {replaced[0]} of a {kind} was replaced")
        reader = BlockReader(module, kind_of)
        return self.form(reader), reader


def _overrides(module: nn.Module, name: str, value: object) -> bool:
    """A replaced `forward` does not count: whatever wraps it has run by the time that the block is read."""
    return callable(value) and name != "forward" and callable(getattr(type(module), name, None))


def fusion_of(module: nn.Module) -> Fusion | None:
    return vars(module).get(FUSION)


def block_of(module: nn.Module) -> Block | None:
    return vars(module).get(BLOCK)

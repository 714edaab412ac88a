"""Finds the model in what is to be profiled."""

from typing import Any

import torch
from torch import nn

from zoo.errors import ArgumentError, UnsupportedError
from zoo.inject.match import parts_of

MAX_WRAPPERS = 4


class Subject:
    """Takes a model, a diffusers pipeline, or anything that has one as its `module`, such as an engine."""

    def __init__(self, given: Any) -> None:
        model, self.optimizers = given, list[Any]()
        for _ in range(MAX_WRAPPERS):
            if parts_of(model):
                break
            if isinstance(optimizer := getattr(model, "optimizer", None), torch.optim.Optimizer):
                self.optimizers = [optimizer]
            model = getattr(model, "module", None)
        self.parts, self.name = parts_of(model), type(model).__name__.removeprefix("FSDP")
        if not self.parts:
            raise ArgumentError(
                f"profile() takes a model, a diffusers pipeline or an engine, not {type(given).__name__}. "
                "Pass what init_inference or init_training returned, a zoo.Trainer's engine, or any torch.nn.Module."
            )
        self.paths: dict[nn.Module, str] = {}  # a module that is there twice goes by its first
        for prefix, part in self.parts.items():
            for path, module in part.named_modules(prefix=prefix):
                self.paths.setdefault(module, path)
        self.device = self._device(given)

    def _device(self, given: Any) -> torch.device:
        """An engine's parameters may rest on the CPU while it computes on a GPU."""
        devices = {x.device for part in self.parts.values() for x in part.parameters() if not x.is_meta}
        if self.optimizers and isinstance(getattr(given, "device", None), torch.device):
            devices = {given.device}
        found = [device for device in devices if device.type != "cpu"]
        if len(found) > 1 or (found and found[0].type != "cuda"):
            raise UnsupportedError(
                f"profile() measures a CPU or one CUDA GPU, but this model is on {', '.join(map(str, found))}. "
                "Move it, or profile each of its parts alone."
            )
        return found[0] if found else torch.device("cpu")

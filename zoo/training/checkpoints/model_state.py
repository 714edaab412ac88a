"""A model's parameters and persistent buffers, under names that do not depend on how it is wrapped or sharded."""

import json
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn

from zoo.checkpoint.held import Held, held_parameters
from zoo.training.checkpoints.codec import add_tensor
from zoo.training.checkpoints.reader import Reader

WRAPPERS = {"", "_orig_mod", "_checkpoint_wrapped_module"}  # the root, torch.compile, activation checkpointing


def difference(saved: Collection[str], here: Collection[str]) -> str:
    """Says which names only one side has; "" if none."""
    parts = []
    for side, names in (("the checkpoint", set(saved) - set(here)), ("this run", set(here) - set(saved))):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            parts.append(f"only {side} has {', '.join(sorted(names)[:3])}{more}")
    return "; ".join(parts)


def origin(module: nn.Module) -> dict[str, Any] | None:
    """What `zoo convert` needs to make a Hugging Face folder of a transformers model's checkpoint."""
    model = getattr(module, "_orig_mod", module)
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    # Sharding and fusing add subclasses.
    classes = [kind.__name__ for kind in type(model).__mro__ if getattr(transformers, kind.__name__, None) is kind]
    try:
        config = json.loads(model.config.to_json_string()) | {"architectures": classes[:1]}
        generation = json.loads(model.generation_config.to_json_string()) if model.can_generate() else None
    except (TypeError, ValueError, AttributeError):  # a setting that JSON cannot hold must not stop a run
        return None
    return {"name": str(model.name_or_path), "config": config, "generation_config": generation}


class ModelState:
    """The live tensors. They are not taken from `state_dict`, whose hooks may return copies."""

    def __init__(self, module: nn.Module, skips_frozen: bool = False) -> None:
        self.module, self.held = module, held_parameters(module)
        self.with_extra_state: dict[str, nn.Module] = {}
        names: dict[torch.Tensor, set[str]] = {}
        for path, part in module.named_modules(remove_duplicate=False):
            steps = [step for step in path.split(".") if step not in WRAPPERS]
            for key, tensor in (*part._parameters.items(), *part._buffers.items()):
                if tensor is None or key in part._non_persistent_buffers_set:
                    continue
                if not (skips_frozen and key in part._parameters and not tensor.requires_grad):
                    names.setdefault(tensor, set()).add(".".join([*steps, key]))
            if type(part).get_extra_state is not nn.Module.get_extra_state:
                self.with_extra_state[".".join(steps)] = part
        self.names = {tensor: min(aliases) for tensor, aliases in names.items()}
        self.ties = {alias: self.names[t] for t in names for alias in sorted(names[t]) if alias != self.names[t]}

    def is_here(self, tensor: torch.Tensor) -> bool:
        """And not in another pipeline stage."""
        return tensor not in self.held or self.held[tensor].is_here

    def describe(self, tensors: dict[str, torch.Tensor], places: dict[str, Held]) -> dict[str, Any]:
        stored = {name: f"model/{name}" for name in self.names.values()}
        for tensor in filter(self.is_here, self.names):
            key = add_tensor(tensor, ("model", self.names[tensor]), tensors)
            if tensor in self.held:
                places[key] = self.held[tensor]
        return {"tensors": stored, "ties": self.ties, "origin": origin(self.module)}

    def check(self, reader: Reader) -> None:
        saved = reader.index["model"]
        if unlike := difference([*saved["tensors"], *saved["ties"]], [*self.names.values(), *self.ties]):
            raise reader.foreign(unlike)
        ties = ([f"{a} tied to {b}" for a, b in side.items()] for side in (saved["ties"], self.ties))
        if unlike := difference(*ties):
            raise reader.foreign(unlike)
        for tensor, name in self.names.items():
            dtype, shape = reader.describe(saved["tensors"][name])
            if shape != (own := self.held.get(tensor, tensor).shape):
                raise reader.foreign(f"{name} has the shape {list(shape)} there and {list(own)} here")
            if dtype != tensor.dtype and not (dtype.is_floating_point and tensor.is_floating_point()):
                raise reader.foreign(f"{name} is {dtype} there and {tensor.dtype} here")
            if tensor.is_meta and self.is_here(tensor):
                raise reader.foreign(f"{name} is on the meta device here, so it cannot take values")
            reader.check_share(saved["tensors"][name], tensor, self.held.get(tensor))

    def load(self, reader: Reader) -> None:
        for tensor, name in self.names.items():
            reader.fill(reader.index["model"]["tensors"][name], tensor, self.held.get(tensor))

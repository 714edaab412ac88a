"""Loads a model in two steps, so that it can be sharded in between and no rank ever holds all of it."""

import json
import math
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.logging import tqdm

from zoo import compat
from zoo.checkpoint.load import find_model, load_model, loading, refuse_missing
from zoo.checkpoint.rows import own_rows
from zoo.errors import InputError, LoadError, UnsupportedError, ZooWarning
from zoo.parallel.split import Span, Split

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
PIECE = 1 << 22  # elements read at a time


@dataclass(frozen=True)
class Stored:
    """One tensor in a safetensors file."""

    path: str
    key: str
    shape: tuple[int, ...]
    dtype: str

    def pieces(self, start: int = 0, stop: int | None = None, columns: Span | None = None) -> Iterator[Tensor]:
        """Runs of rows. The file is mapped anew for each, since pages that were read stay resident until unmapped."""
        rows = self.shape[0] if self.shape else 1
        stop, step = rows if stop is None else stop, max(1, PIECE // max(1, math.prod(self.shape[1:])))
        for first in range(start, stop, step):
            with safe_open(self.path, "pt") as file:
                if self.shape:
                    part = slice(first, min(first + step, stop)), *([slice(*columns)] if columns else [])
                    yield file.get_slice(self.key)[part]
                else:
                    yield file.get_tensor(self.key)[None]

    def copy_to(self, target: Tensor, start: int = 0, columns: Span | None = None) -> None:
        """Fills `target` with the rows from `start` on."""
        rest = torch.atleast_1d(target)
        for piece in self.pieces(start, start + len(rest), columns):
            rest[: len(piece)].copy_(piece)
            rest = rest[len(piece) :]

    def copy_part_to(self, target: Tensor, split: Split, rank: int) -> None:
        if split.dim is None:
            return self.copy_to(target) if rank == 0 else target.zero_()  # type: ignore[return-value]
        spans = split.spans[rank]
        for (start, stop), part in zip(spans, target.split([b - a for a, b in spans], split.dim), strict=True):
            self.copy_to(part, 0, (start, stop)) if split.dim else self.copy_to(part, start)
        return None


@dataclass(frozen=True)
class StoredWeights:
    """Where each entry of a model's state dict lies."""

    name: str
    tensors: dict[str, Stored]

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        with loading(self.name):
            return torch.cat([piece.clone() for piece in stored.pieces()]).view(stored.shape)

    def fill(
        self,
        model: nn.Module,
        device: torch.device,
        splits: dict[str, Split] | None = None,
        rank: int = 0,
        progress: bool = False,
    ) -> None:
        """Gives the parameters memory on `device` and reads this rank's rows, or its part by `splits`."""
        state = {id(tensor): (name, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
        for name, tensor in state.values():
            if tensor.is_meta and (name not in self.tensors or self.tensors[name].shape != tensor.shape):
                raise InputError(f"{name} was added or resized after {self.name} was opened. Do that after filling.")
        for parameter in model.parameters():
            if parameter.is_meta:
                compat.give_memory(parameter, torch.empty_like(parameter, device=device))
        for buffer in model.buffers():
            if buffer.is_cpu:  # under offload `device` is the CPU, and FSDP2 has put the buffers on the GPU
                buffer.data = buffer.to(device)
        nn.Module.to(model)  # moves nothing, but has FSDP2 pad and pin the new shards
        with loading(self.name):
            wanted = [(name, tensor) for name, tensor in state.values() if name in self.tensors and tensor.numel()]
            for name, tensor in tqdm(wanted, desc="Loading weights") if progress else wanted:
                if splits and name in splits:
                    self.tensors[name].copy_part_to(tensor.detach(), splits[name], rank)
                else:
                    self.tensors[name].copy_to(*own_rows(tensor))


def open_model(
    source: str | os.PathLike[str], revision: str | None, trust_remote_code: bool
) -> tuple[PreTrainedModel, StoredWeights]:
    """The model with parameters on the meta device, and its weights. UnsupportedError means: use `load_model`."""
    name, config, loader = find_model(source, revision, trust_remote_code)
    if getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", None):
        raise _unsupported(name, "it is quantized")
    with loading(name):
        stored = _read_headers(name, config, revision)
        dtype = config.dtype or next((FLOATS[s.dtype] for s in stored.values() if s.dtype in FLOATS), torch.float32)
        model = _build(loader, config, dtype, revision, trust_remote_code)
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and compat.stays_float32(model, key):
                tensor.data = tensor.data.float()
        if model.can_generate():
            model.generation_config = _generation_config(name, revision)
        return model.eval(), StoredWeights(name, _match(name, model, stored))


def open_or_load(
    source: str | os.PathLike[str], revision: str | None, trust_remote_code: bool
) -> tuple[PreTrainedModel, StoredWeights | None]:
    try:
        return open_model(source, revision, trust_remote_code)
    except UnsupportedError as reason:
        loaded = load_model(source, None, revision, trust_remote_code)
        warnings.warn(f"{reason} Each rank has loaded it whole.", ZooWarning, stacklevel=4)
        return loaded, None


def _unsupported(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{name} cannot be loaded shard by shard: {reason}.")


def _find_file(name: str, filename: str, revision: str | None) -> str | None:
    try:
        return cached_file(name, filename, revision=revision)
    except OSError:
        return None


def _read_headers(name: str, config: Any, revision: str | None) -> dict[str, Stored]:
    if _find_file(name, ADAPTER_CONFIG_NAME, revision):
        raise _unsupported(name, "it comes with an adapter")
    if getattr(config, "transformers_weights", None) or getattr(config, "extra_files", None):
        raise _unsupported(name, "its config names the weight files")
    if single := _find_file(name, SAFE_WEIGHTS_NAME, revision):
        paths = [single]
    elif index := _find_file(name, SAFE_WEIGHTS_INDEX_NAME, revision):
        shards = sorted(set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()))
        paths = [cached_file(name, shard, revision=revision) for shard in shards]
    else:
        raise _unsupported(name, "no safetensors files were found")
    stored = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(key)
                stored[key] = Stored(os.path.abspath(path), key, tuple(header.get_shape()), header.get_dtype())
    return stored


def _build(loader: Any, config: Any, dtype: torch.dtype, revision: str | None, trust_remote_code: bool) -> Any:
    """Only parameters go to the meta device, each before it is initialized. Buffers are computed as usual."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        if issubclass(loader, PreTrainedModel):
            return compat.build_model(loader, config, dtype)
        is_remote = trust_remote_code and loader.__name__ in getattr(config, "auto_map", ())
        options = {"code_revision": revision} if is_remote else {}
        return loader.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code, **options)


def _generation_config(name: str, revision: str | None) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(name, revision=revision)
    except OSError:
        return compat.legacy_generation_config(name, revision)


def _match(name: str, model: PreTrainedModel, stored: dict[str, Stored]) -> dict[str, Stored]:
    """The stored tensor for each name of the model. Tied names share one."""
    state = model.state_dict(keep_vars=True)
    sources: dict[int, list[Stored]] = defaultdict(list)
    for key, target in compat.loaded_names(model, stored).items():
        if target is None:
            raise _unsupported(name, f"transformers converts {key} as it loads")
        if stored[key].shape != state[target].shape:
            raise LoadError(
                f"{key} has shape {stored[key].shape} in {stored[key].path}, but config.json implies "
                f"{tuple(state[target].shape)}. Use the config.json that was saved with these weights."
            )
        sources[id(state[target])].append(stored[key])
    missing = [key for key, tensor in state.items() if id(tensor) not in sources]
    refuse_missing(name, (key for key in missing if not compat.may_be_missing(model, key)))
    if unstored := [key for key in missing if state[key].is_meta]:
        raise _unsupported(name, f"transformers initializes {unstored[0]} as it loads")
    for first, *others in sources.values():
        for other in others:  # from_pretrained unties weights that are stored with different values
            if not all(map(torch.equal, first.pieces(), other.pieces())):
                raise _unsupported(name, f"{first.key} and {other.key} are tied, yet stored with different values")
    return {key: sources[id(tensor)][0] for key, tensor in state.items() if id(tensor) in sources}

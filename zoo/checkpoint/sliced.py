"""Loads a model in two steps, so that it can be sharded in between and no rank ever holds all of it."""

import os
import statistics
import warnings
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME
from transformers.utils.logging import tqdm

from zoo import compat
from zoo.checkpoint.coded import Coded, Coding, Rounded, give_codes
from zoo.checkpoint.diffusion import FromDiffusersError, load_diffusers
from zoo.checkpoint.empty import build_empty, parameters_on_meta
from zoo.checkpoint.files import find_file, find_weights, refuse_missing
from zoo.checkpoint.held import held_parameters
from zoo.checkpoint.load import find_model, load_model, loading
from zoo.checkpoint.quantized_files import MARK, holds_quantized, read_quantized
from zoo.checkpoint.rows import own_rows
from zoo.checkpoint.stacked import with_stacks
from zoo.checkpoint.stored import Stored
from zoo.compat import pretrained
from zoo.compat.seq2seq import untie_head
from zoo.errors import InputError, LoadError, UnsupportedError, ZooWarning
from zoo.ops.quantized import Quantized
from zoo.parallel.split import Split

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
NO_FILES = "no weight files were found"


@dataclass(frozen=True)
class StoredWeights:
    """Where each entry of a model's state dict lies."""

    name: str
    tensors: dict[str, Stored]
    scheme: str | None = None  # of those that are quantized

    def quantized(self, scheme: str, plan: Mapping[str, Coding]) -> "StoredWeights":
        """Those in `plan` are then quantized as they are read."""
        rounded = {name: Rounded.of(self.tensors[name], coding) for name, coding in plan.items()}
        return StoredWeights(self.name, {**self.tensors, **rounded}, scheme)

    def codes(self, model: nn.Module) -> dict[Tensor, Coded]:
        """For the parameters that are still to get them."""
        empty = ((weight, self.tensors.get(name)) for name, weight in model.named_parameters() if weight.is_meta)
        return {weight: source for weight, source in empty if isinstance(source, Coded)}

    def read(self, name: str) -> Tensor:
        with loading(self.name):
            return self.tensors[name].read()

    def fill(
        self,
        model: nn.Module,
        device: torch.device,
        splits: dict[str, Split] | None = None,
        rank: int = 0,
        progress: bool = False,
    ) -> None:
        """Gives the parameters memory on `device` and reads this rank's pieces, or its part by `splits`.

        Those of other pipeline stages stay on the meta device.
        """
        with loading(self.name):
            give_codes(model, self.codes(model), device, splits or {}, rank, progress)
        entries = model.state_dict(keep_vars=True).items()
        state = {id(tensor): (name, tensor) for name, tensor in entries if not isinstance(tensor, Quantized)}
        held = held_parameters(model)
        for name, tensor in state.values():
            shape = held.get(tensor, tensor).shape
            if tensor.is_meta and (name not in self.tensors or self.tensors[name].shape != shape):
                raise InputError(f"{name} was added or resized after {self.name} was opened. Do that after filling.")
        for parameter in model.parameters():
            if parameter.is_meta and (parameter not in held or held[parameter].is_here):
                compat.give_memory(parameter, torch.empty_like(parameter, device=device))
        for buffer in model.buffers():
            if buffer.is_cpu:  # under offload `device` is the CPU, and FSDP2 has put the buffers on the GPU
                buffer.data = buffer.to(device)
        if not self.scheme:
            nn.Module.to(model)  # moves nothing, but has FSDP2 pad and pin the new shards
        with loading(self.name):
            wanted = [(name, tensor) for name, tensor in state.values() if name in self.tensors and tensor.numel()]
            for name, tensor in tqdm(wanted, desc="Loading weights") if progress else wanted:
                if splits and name in splits:
                    self.tensors[name].copy_part_to(tensor.detach(), splits[name], rank)
                elif tensor in held:
                    for view, piece in held[tensor].pieces(tensor):
                        self.tensors[name].copy_box_to(view, piece.whole)
                else:
                    self.tensors[name].copy_to(*own_rows(tensor))


def open_model(
    source: str | os.PathLike[str],
    revision: str | None,
    trust_remote_code: bool,
    dtype: torch.dtype | None = None,
    cls: type[PreTrainedModel] | None = None,
) -> tuple[PreTrainedModel, StoredWeights]:
    """The model with parameters on the meta device, and its weights. UnsupportedError means: use `load_model`."""
    name, config, loader = find_model(source, revision, trust_remote_code)
    if is_ours := holds_quantized(name, getattr(config, MARK, None)):
        vars(config).pop(MARK, None)
        if find_file(name, ADAPTER_CONFIG_NAME, revision):
            raise LoadError(f"{name} is quantized, and holds an adapter too. Move that out, and call load_adapter.")
    elif is_quantized(config):
        raise _unsupported(name, "it is quantized")
    with loading(name):
        scheme, stored = read_quantized(name, revision) if is_ours else (None, _read_headers(name, config, revision))
        dtype = dtype or config.dtype or next((s.dtype for s in stored.values() if s.dtype in FLOATS), torch.float32)
        model = build_empty(cls or loader, config, dtype, revision, trust_remote_code)
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and pretrained.stays_float32(model, key):
                tensor.data = tensor.data.float()
        if model.can_generate():
            model.generation_config = read_generation_config(name, revision)
        if is_ours:
            return model.eval(), StoredWeights(name, _match_quantized(name, model, stored), scheme)
        stored = with_stacks(model, stored)
        untie_head(model, lambda a, b: a in stored and b in stored and not _are_equal(stored[a], stored[b]))
        return model.eval(), StoredWeights(name, _match(name, model, stored, pretrained.loaded_names(model, stored)))


def load_quantized_part(
    cls: Any, name: str, config: dict[str, Any], dtype: torch.dtype | None, revision: str | None
) -> nn.Module:
    """A diffusers model, or a component of a pipeline."""
    if issubclass(cls, PreTrainedModel):
        part, weights = open_model(name, revision, False, dtype, cls)
        weights.fill(part, torch.device("cpu"))
        return part
    scheme, stored = read_quantized(name, revision)
    with parameters_on_meta():
        model = cls.from_config({key: value for key, value in config.items() if key != MARK})
    state, plain = model.state_dict(keep_vars=True), {k: t for k, t in stored.items() if not isinstance(t, Coded)}
    refuse_missing(name, state.keys() - stored.keys())
    _refuse_spare(name, stored, state.keys())
    usual = dtype or statistics.mode(tensor.dtype for tensor in plain.values() if tensor.dtype in FLOATS)
    for key, tensor in state.items():
        _require_shape(key, stored[key], tensor)
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(plain[key].dtype if key in plain and not dtype else usual)
    StoredWeights(name, stored, scheme).fill(model, torch.device("cpu"))
    return model.eval()


def open_or_load(
    source: str | os.PathLike[str], revision: str | None, trust_remote_code: bool, takes_pipeline: bool = True
) -> tuple[Any, StoredWeights | None]:
    try:
        return open_model(source, revision, trust_remote_code)
    except FromDiffusersError as found:
        if found.is_pipeline and not takes_pipeline:
            raise InputError(f"{source} is a pipeline. Load it, and pass a part such as pipe.unet.") from None
        with loading(name := os.path.expanduser(source)):
            return load_diffusers(name, found.is_pipeline, None, revision, trust_remote_code), None
    except UnsupportedError as reason:
        loaded = load_model(source, None, revision, trust_remote_code)
        warnings.warn(f"{reason} Each rank has loaded it whole.", ZooWarning, stacklevel=4)
        return loaded, None


def is_quantized(config: Any) -> bool:
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))


def _unsupported(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{name} cannot be loaded shard by shard: {reason}.")


def _read_headers(name: str, config: Any, revision: str | None) -> dict[str, Stored]:
    if find_file(name, ADAPTER_CONFIG_NAME, revision):
        raise _unsupported(name, "it comes with an adapter")
    if getattr(config, "transformers_weights", None) or getattr(config, "extra_files", None):
        raise _unsupported(name, "its config names the weight files")
    if not (stored := find_weights(name, revision)):
        raise _unsupported(name, NO_FILES)
    return stored


def read_generation_config(name: str, revision: str | None) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(name, revision=revision)
    except OSError:
        return pretrained.legacy_generation_config(name, revision)


def _are_equal(first: Stored, second: Stored) -> bool:
    return all(map(torch.equal, first.pieces(), second.pieces()))


def _require_shape(key: str, stored: Stored, tensor: Tensor) -> None:
    if stored.shape != tensor.shape:
        raise LoadError(
            f"{key} has shape {stored.shape} in {stored.path}, but config.json implies "
            f"{tuple(tensor.shape)}. Use the config.json that was saved with these weights."
        )


def _refuse_spare(name: str, stored: dict[str, Stored], used: Container[str]) -> None:
    if spare := [key for key, tensor in stored.items() if isinstance(tensor, Coded) and key not in used]:
        raise LoadError(
            f"The config of {name} has no place for {spare[0]}. Use the config.json that was saved with these weights."
        )


def _match_quantized(name: str, model: PreTrainedModel, stored: dict[str, Stored]) -> dict[str, Stored]:
    """The files have the model's own names, but another release of transformers may have changed those."""
    state = model.state_dict(keep_vars=True)
    names = {key: key for key in stored} if stored.keys() <= state.keys() else pretrained.loaded_names(model, stored)
    _refuse_spare(name, stored, names)
    for tied, other in list(model.all_tied_weights_keys.items()):
        if {tied, other} <= set(names.values()):  # a tied weight is stored once
            path, _, own = tied.rpartition(".")
            setattr(model.get_submodule(path), own, nn.Parameter(state[tied].detach().clone()))
            del model.all_tied_weights_keys[tied]
    return _match(name, model, stored, names)


def _match(
    name: str, model: PreTrainedModel, stored: dict[str, Stored], names: Mapping[str, str | None]
) -> dict[str, Stored]:
    """The stored tensor for each name of the model. Tied names share one. `names` has the model's for each key."""
    state = model.state_dict(keep_vars=True)
    sources: dict[int, list[Stored]] = defaultdict(list)
    for key, target in names.items():
        if target is None:
            raise _unsupported(name, f"transformers converts {key} as it loads")
        _require_shape(key, stored[key], state[target])
        sources[id(state[target])].append(stored[key])
    missing = [key for key, tensor in state.items() if id(tensor) not in sources]
    refuse_missing(name, (key for key in missing if not pretrained.may_be_missing(model, key)))
    if unstored := [key for key in missing if state[key].is_meta]:
        raise _unsupported(name, f"transformers initializes {unstored[0]} as it loads")
    for first, *others in sources.values():
        for other in others:  # from_pretrained unties weights that are stored with different values
            if not _are_equal(first, other):
                raise _unsupported(name, f"{first.key} and {other.key} are tied, yet stored with different values")
    return {key: sources[id(tensor)][0] for key, tensor in state.items() if id(tensor) in sources}

"""What an export holds: the names and layout that transformers, diffusers or PEFT expects, and the config files."""

import copy
import dataclasses
import functools
import json
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from zoo import compat
from zoo.checkpoint import staging
from zoo.compat import pretrained
from zoo.compat.lora import is_adapter
from zoo.errors import UnsupportedError, ZooWarning

Tensors = dict[str, Tensor]


class Unit(NamedTuple):
    """Entries of the state dict that are gathered together, and what is stored for them."""

    names: list[str]
    convert: Callable[[Tensors], Tensors]


@contextmanager
def original_classes(module: nn.Module) -> Iterator[None]:
    """Undoes FSDP2's and zoo's subclasses for a while: the libraries go by a model's class name and module."""
    models = (part for part in module.modules() if isinstance(part, PreTrainedModel) or _is_diffusers_model(part))
    swapped: dict[Any, type] = {part: type(part) for part in models}
    try:
        for part, found in swapped.items():
            first, *rest = (base for base in found.__mro__ if not issubclass(base, FSDPModule))
            part.__class__ = next((base for base in reversed(rest) if repr(base) == repr(first)), first)
        yield
    finally:
        for part, found in swapped.items():
            part.__class__ = found


def _is_diffusers_model(module: nn.Module) -> bool:
    return compat.is_from_diffusers(module, "ModelMixin") and compat.is_from_diffusers(module, "ConfigMixin")


def _has_diffusers_adapter(module: Any) -> bool:
    """From `add_adapter` or `load_lora_weights`. One that was unloaded may have left its config behind."""
    return _is_diffusers_model(module) and any(map(is_adapter, module.modules()))


def _has_adapter(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")  # an extra, which a PeftModel's maker has imported
    return (peft is not None and isinstance(module, peft.PeftModel)) or compat.has_loaded_adapter(module)


def files_of(module: nn.Module) -> staging.Files:
    if _has_adapter(module):
        return staging.PEFT
    if _has_diffusers_adapter(module):
        _, config = _active_lora(module)
        settings = {f"{_component(module)}.{name}": value for name, value in config.to_dict().items()}
        # Without these, diffusers would guess the settings from the shapes, and take the rank for alpha.
        metadata = {"lora_adapter_metadata": json.dumps(settings, default=sorted, sort_keys=True)}
        return staging.Files("pytorch_lora_weights", metadata=metadata)
    if _is_diffusers_model(module):
        return staging.DIFFUSERS
    return dataclasses.replace(staging.TRANSFORMERS, has_index=isinstance(module, PreTrainedModel))


def plan(module: Any, outline: Tensors, folder: Path) -> list[Unit]:
    """Writes the config files. `outline` is the state dict on the meta device, in the dtypes to store."""
    if _has_adapter(module):
        return _plan_adapter(module, outline, folder)
    if _has_diffusers_adapter(module):
        return _plan_lora(module, outline)
    if isinstance(module, PreTrainedModel):
        return _plan_model(module, outline, folder)
    if _is_diffusers_model(module):
        module.save_config(folder)
    return [_renamed(name, name) for name in outline]


def _renamed(name: str, key: str) -> Unit:
    return Unit([name], lambda tensors: {key: tensors[name]})


def _trace(outline: Tensors, stored: Tensors) -> tuple[list[Unit], Tensors]:
    """Splits what a library made of the outline into entries that it only renamed, and the rest."""
    names = {id(tensor): name for name, tensor in outline.items()}
    units = [_renamed(names[id(tensor)], key) for key, tensor in stored.items() if id(tensor) in names]
    return units, {key: tensor for key, tensor in stored.items() if id(tensor) not in names}


def plan_quantized(module: Any, outline: Tensors, folder: Path) -> list[Unit]:
    """Like `plan`. No library reads the result, so all stays as the model names and holds it."""
    if wrapped := [name for name, part in module.named_modules() if is_adapter(part)]:
        raise UnsupportedError(
            f"An adapter wraps {wrapped[0]}, and quantized files hold none. Save it with PEFT, and unload it."
        )
    if not isinstance(module, PreTrainedModel):
        return plan(module, outline, folder)
    tied = _tied_names(module)
    outline = {name: tensor for name, tensor in outline.items() if name not in tied}
    write_configs(module, outline, folder)
    return [_renamed(name, name) for name in outline]


def _tied_names(model: PreTrainedModel) -> set[str]:
    """Those that get their weight from another as the model loads."""
    state, ties = model.state_dict(keep_vars=True), model.get_expanded_tied_weights_keys(all_submodels=True)
    return {name for name in ties if state.get(name) is state.get(ties[name])}


def _plan_model(model: PreTrainedModel, outline: Tensors, folder: Path) -> list[Unit]:
    unsaved = pretrained.unsaved_names(model) | _tied_names(model)
    outline = {name: tensor for name, tensor in outline.items() if name not in unsaved}
    write_configs(model, outline, folder)

    convert = functools.partial(pretrained.to_stored_layout, model)
    units, expected = _trace(outline, convert(outline))
    renamed = {unit.names[0] for unit in units}
    # A conversion may join several weights. Take the smallest groups that give what the whole gives.
    for group_of in (str, _block_of):
        groups = defaultdict(list)
        for name in outline:
            if name not in renamed:
                groups[group_of(name)].append(name)
        try:
            found = [item for names in groups.values() for item in convert({n: outline[n] for n in names}).items()]
        except Exception:  # a conversion that lacks some of its inputs may fail in any way
            continue
        if sorted((key, t.shape) for key, t in found) == sorted((key, t.shape) for key, t in expected.items()):
            return units + [Unit(names, convert) for names in groups.values()]
    return [Unit(list(outline), convert)]


def _block_of(name: str) -> str:
    """The part of a name up to its first index, such as `model.layers.3`."""
    parts = name.split(".")
    return ".".join(parts[: len(list(takewhile(lambda part: not part.isdigit(), parts))) + 1])


def write_configs(model: PreTrainedModel, outline: Tensors, folder: Path) -> None:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in outline.values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = max(sizes, key=sizes.__getitem__)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():  # its save_pretrained refuses settings that load and generate well
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def _plan_adapter(model: Any, outline: Tensors, folder: Path) -> list[Unit]:
    is_loaded = compat.has_loaded_adapter(model)
    active, base = (model.active_adapters(), model) if is_loaded else (model.active_adapters, model.get_base_model())
    config = copy.deepcopy(model.peft_config[_only(active)])
    if config.is_prompt_learning and any(isinstance(p, DTensor) for p in model.prompt_encoder.parameters()):
        raise UnsupportedError("A sharded prompt encoder cannot be exported. Train it with zero_stage=0.")
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    base_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=base_class if config.task_type is None else None)
    return _adapter_units(model, outline, active[0], "base_model.model." if is_loaded else "")


def _plan_lora(model: nn.Module, outline: Tensors) -> list[Unit]:
    units = _adapter_units(model, outline, _active_lora(model)[0], f"{_component(model)}.")
    stored = {name for unit in units for name in unit.names}
    if left := [name for name, weight in model.named_parameters() if weight.requires_grad and name not in stored]:
        message = f"The export holds the adapter alone, and not {left[0]}, which trains too. See full_state_dict."
        warnings.warn(message, ZooWarning, stacklevel=5)
    return units


def _component(model: nn.Module) -> str:
    """A pipeline's name for the model, which it expects before each key of a LoRA."""
    return "unet" if "UNet" in type(model).__name__ else "transformer"


def _active_lora(model: Any) -> tuple[str, Any]:
    name = _only(model.active_adapters())
    if (config := model.peft_config[name]).peft_type != "LORA":
        raise UnsupportedError(f"diffusers cannot load a {type(config).__name__}. Add it with peft.get_peft_model.")
    return name, config


def _only(active: list[str]) -> str:
    if len(active) != 1:
        raise UnsupportedError(f"An export holds one adapter, and {active} are active. Choose one with set_adapter.")
    return active[0]


def _adapter_units(model: nn.Module, outline: Tensors, adapter: str, prefix: str) -> list[Unit]:
    from peft import get_peft_model_state_dict

    stored = get_peft_model_state_dict(model, dict(outline), adapter)
    units, computed = _trace(outline, {prefix + key: tensor for key, tensor in stored.items()})
    if any(tensor.is_meta for tensor in computed.values()):
        raise UnsupportedError(
            f"PEFT transforms this adapter's {next(iter(computed))} as it saves. "
            "Pass full_state_dict() to the model's own save_pretrained as `state_dict`."
        )
    return [*units, Unit([], lambda _: {key: tensor.detach().clone() for key, tensor in computed.items()})]

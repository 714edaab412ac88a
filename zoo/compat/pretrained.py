"""What `from_pretrained` and `save_pretrained` do to a model's names and types."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, conversion_mapping, core_model_loading


def build_model(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    return model_class._from_config(config, dtype=dtype)


def stays_float32(model: Any, name: str, dtype: torch.dtype | None = None) -> bool:
    """Whether from_pretrained exempts this weight from the model's dtype."""
    return any(re.search(glob.replace("*", ".*"), name) for glob in model._get_dtype_plan(dtype or model.config.dtype))


def may_be_missing(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def transforms_of(model: Any) -> tuple[list[Any], list[Any]]:
    """What from_pretrained does to a file's keys: those that only rename, and those that convert values."""
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [found for found in transforms if isinstance(found, core_model_loading.WeightRenaming)]
    return renamings, [found for found in transforms if isinstance(found, core_model_loading.WeightConverter)]


def loaded_names(model: Any, keys: Iterable[str]) -> dict[str, str | None]:
    """For the keys of a file that from_pretrained uses: the model's name, or None if the values are converted."""
    renamings, converters = transforms_of(model)
    state, rename = model.state_dict(), core_model_loading.rename_source_key
    names = {}
    for key in sorted(keys, key=core_model_loading.dot_natural_key):  # some renamings depend on earlier keys
        name, converter = rename(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, converter = key, None
        if name in state:
            names[key] = name if converter is None else None
    return names


def to_stored_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the renamings and conversions of from_pretrained, as save_pretrained does."""
    return core_model_loading.revert_weight_conversion(model, dict(tensors))


def unsaved_names(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def legacy_generation_config(name: str, revision: str | None) -> GenerationConfig:
    """For a model that keeps its generation settings in config.json."""
    return GenerationConfig.from_pretrained(name, "config.json", revision=revision, _from_model_config=True)

"""Loads diffusers' models and pipelines. Left alone, diffusers widens to float32 and lets missing weights pass."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from zoo.checkpoint.files import find_weights, read_config, refuse_missing, weight_files
from zoo.checkpoint.quantized_files import MARK, holds_quantized
from zoo.checkpoint.staging import DIFFUSERS
from zoo.errors import LoadError

PIPELINE_INDEX, CONFIG = "model_index.json", "config.json"


class FromDiffusersError(LoadError):
    """A name was taken for that of a transformers model."""

    is_pipeline = False


def refuse_diffusers(name: str, revision: str | None) -> None:
    is_pipeline = read_config(name, PIPELINE_INDEX, revision) is not None
    if is_pipeline or (read_config(name, CONFIG, revision) or {}).keys() & {"_class_name", "_diffusers_version"}:
        error = FromDiffusersError(
            f"{name} is a diffusers {'pipeline' if is_pipeline else 'model'}, and this takes a transformers model. "
            "Pass it to zoo.init_inference in Python."
        )
        error.is_pipeline = is_pipeline
        raise error


def load_diffusers(
    name: str,
    is_pipeline: bool,
    dtype: torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
    shrink: Callable[[Any], None] | None = None,
) -> Any:
    try:
        import diffusers
    except ImportError as error:
        raise LoadError(f"{name} needs diffusers. Install it with: pip install 'zoo-engine[diffusers]'") from error
    if not is_pipeline:
        return _load_weights(_model_class(diffusers, name, revision, trust_remote_code), name, dtype, revision)
    loader, trust = diffusers.DiffusionPipeline, {"trust_remote_code": trust_remote_code}
    folder = name if os.path.isdir(name) else str(loader.download(name, revision=revision, **trust))
    parts = {}
    for part, entry in loader.load_config(folder).items():
        if part.isidentifier() and (cls := _component_class(diffusers, entry)):
            inner = os.path.join(folder, part)  # early pipelines have their one model beside the index
            parts[part] = _load_weights(cls, inner if os.path.isdir(inner) else folder, dtype, None)
            if shrink:
                shrink(parts[part])
    pipeline = loader.from_pretrained(folder, dtype=dtype, **trust, **parts)
    for part, module in pipeline.components.items():
        if isinstance(module, nn.Module):  # those with code of their own, which diffusers has loaded
            refuse_missing(name, (key for key, weight in module.named_parameters(part) if weight.is_meta))
    return pipeline


def _model_class(diffusers: Any, name: str, revision: str | None, trust_remote_code: bool) -> Any:
    config = read_config(name, CONFIG, revision) or {}
    if remote := config.get("auto_map", {}).get("AutoModel"):
        from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

        module, class_name = remote.split(".")
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        return get_class_from_dynamic_module(name, module_file=f"{module}.py", class_name=class_name, **options)
    if cls := _component_class(diffusers, ["diffusers", config.get("_class_name")]):
        return cls
    raise LoadError(f"diffusers has no model {config.get('_class_name')}. Load {name} yourself, and pass the model.")


def _component_class(diffusers: Any, entry: Any) -> Any:
    """For an entry of a pipeline's index, if it names a model of either library. Imports no other."""
    if not (isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry)):
        return None
    home = {"diffusers": diffusers, "transformers": transformers}.get(entry[0])
    cls = getattr(home or getattr(diffusers.pipelines, entry[0], None), entry[1], None)
    return cls if isinstance(cls, type) and issubclass(cls, (diffusers.ModelMixin, PreTrainedModel)) else None


def _load_weights(cls: Any, name: str, dtype: torch.dtype | None, revision: str | None) -> nn.Module:
    config = read_config(name, CONFIG, revision) or {}
    if holds_quantized(name, config.get(MARK)):
        from zoo.checkpoint.sliced import load_quantized_part  # it imports this module

        return load_quantized_part(cls, name, config, dtype, revision)
    if issubclass(cls, PreTrainedModel):
        weight_files(name, revision)  # refuses a bad index
        model, info = cls.from_pretrained(name, dtype=dtype or "auto", output_loading_info=True)
        refuse_missing(name, info["missing_keys"])
        return model
    if not (stored := find_weights(name, revision, DIFFUSERS.entries)):
        raise LoadError(f"{name} has no {DIFFUSERS.single}. Copy it again, or load it yourself and pass the result.")
    sizes = Counter[torch.dtype]()
    for tensor in stored.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype] += torch.Size(tensor.shape).numel()
    dtype, default = dtype or max(sizes, key=sizes.__getitem__, default=None), torch.get_default_dtype()
    try:
        model, info = cls.from_pretrained(name, dtype=dtype, revision=revision, output_loading_info=True)
    finally:
        torch.set_default_dtype(default)  # diffusers leaves it changed if the config is refused
    is_sharded = len({tensor.path for tensor in stored.values()}) > 1  # diffusers then takes the index's word
    refuse_missing(name, model.state_dict().keys() - stored.keys() if is_sharded else info["missing_keys"])
    return model

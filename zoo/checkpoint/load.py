"""Loads a model by hub name or from a folder, and refuses one whose weights are not all there."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from zoo.checkpoint.diffusion import FromDiffusersError, load_diffusers, refuse_diffusers
from zoo.checkpoint.files import has_rank_shards, refuse_missing, weight_files
from zoo.checkpoint.quantized_files import MARK, holds_quantized
from zoo.errors import LoadError, ZooError


def load_model(
    source: str | os.PathLike[str],
    dtype: torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
    shrink: Callable[[Any], None] | None = None,
) -> Any:
    """A model of transformers or diffusers, or a pipeline. `shrink` gets each component before the next is loaded."""
    try:
        name, config, loader = find_model(source, revision, trust_remote_code)
    except FromDiffusersError as found:
        with loading(name := os.path.expanduser(source)):
            return load_diffusers(name, found.is_pipeline, dtype, revision, trust_remote_code, shrink)
    if has_rank_shards(name) or holds_quantized(name, getattr(config, MARK, None)):  # transformers reads neither
        from zoo.checkpoint.sliced import open_model  # it imports this module

        model, stored = open_model(name, revision, trust_remote_code, dtype)
        stored.fill(model, torch.device("cpu"))
        return model
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    with loading(name):
        weight_files(name, revision, getattr(config, "transformers_weights", None))  # refuses a bad index
        model, info = loader.from_pretrained(name, dtype=dtype or "auto", output_loading_info=True, **options)
    refuse_missing(name, info["missing_keys"])
    return model


def find_model(source: str | os.PathLike[str], revision: str | None, trust_remote_code: bool) -> tuple[str, Any, Any]:
    """A transformers model's name, its config, and the class or auto class that loads it."""
    name = os.path.expanduser(source)
    is_path = not isinstance(source, str) or os.path.isabs(name) or name.startswith(".")
    try:
        if is_path or os.path.exists(name):
            _check_folder(Path(name))
        with loading(name):
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
            return name, config, model_class(config, trust_remote_code)
    except LoadError as error:
        refuse_diffusers(name, revision)  # only now, so that a transformers model costs no further request
        if isinstance(error.__cause__, OSError) and not os.path.exists(name):
            raise LoadError(f"{error}\nThere is no folder {name!r} here, so it was taken for a hub name.") from error
        raise


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError, ZooError):
        raise
    except Exception as error:
        raise LoadError(f"Could not load {name}: {error}") from error


def _check_folder(folder: Path) -> None:
    if folder.is_file():
        raise LoadError(f"{folder} is a file. Pass a hub name, or a folder from save_pretrained or `zoo convert`.")
    if not (folder / "config.json").is_file():
        if (folder / ADAPTER_CONFIG_NAME).is_file():
            raise LoadError(f"{folder} holds only a PEFT adapter. Load it onto its base model with PEFT, and pass it.")
        raise LoadError(f"There is no {folder / 'config.json'}. Pass a hub name, or a folder from save_pretrained.")
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "pt"):
                pass
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error


def model_class(config: Any, trust_remote_code: bool) -> Any:
    """The class that saved the weights, so that a task head is neither dropped nor made up."""
    remote = getattr(config, "auto_map", None) if trust_remote_code else None
    if remote:
        return AutoModelForCausalLM if "AutoModelForCausalLM" in remote else AutoModel
    for architecture in config.architectures or ():
        found = getattr(transformers, architecture, None)
        if isinstance(found, type) and issubclass(found, PreTrainedModel):
            return found
    return AutoModelForCausalLM if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel

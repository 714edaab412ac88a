"""What the commands that load a model share."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationMixin

from zoo.checkpoint.load import load_model, loading
from zoo.cli.options import require_peft
from zoo.errors import InputError, LoadError, UnsupportedError

TOKENIZER_FILES = ("*token*", "*vocab*", "*.model", "*.spm", "tekken.json")


def parse_device(name: str | None) -> torch.device | None:
    try:
        device = None if name is None else torch.device(name)
    except RuntimeError:
        raise InputError(f"--device cannot be {name!r}. Use cpu or cuda.") from None
    if device and device.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"--device is {name}, but torch {torch.__version__} sees no GPU. Use --device cpu.")
    return device


def require_generation(model: Any, name: str) -> None:
    if not isinstance(model, GenerationMixin):
        raise InputError(f"{name} is a {type(model).__name__}, which cannot generate. Pass a causal language model.")


def load_tokenizer(name: str, source: dict[str, Any]) -> Any:
    advice, path = "Save the tokenizer beside the model.", os.path.expanduser(name)
    missing = LoadError(f"{name} has no tokenizer files. {advice}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, **source)
    except (OSError, ValueError, TypeError) as error:
        if os.path.isdir(path) and not any(any(Path(path).glob(pattern)) for pattern in TOKENIZER_FILES):
            raise missing from error  # transformers would tell the user to install sentencepiece
        raise LoadError(f"Could not load the tokenizer of {name}: {error} {advice}") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes up an empty one
        raise missing
    return tokenizer


def is_adapter(name: str) -> bool:
    folder = os.path.expanduser(name)
    return os.path.isfile(f"{folder}/adapter_config.json") and not os.path.exists(f"{folder}/config.json")


def load_merged(name: str, dtype: torch.dtype | None, source: dict[str, Any]) -> Any:
    """The base model that an adapter's folder names, with the adapter added to its weights."""
    require_peft(f"The adapter in {name}")
    import peft

    with loading(folder := os.path.expanduser(name)):
        config: Any = peft.PeftConfig.from_pretrained(folder)
        if not isinstance(config, peft.LoraConfig):
            raise UnsupportedError(f"{name} holds an adapter that is not LoRA. Run it from Python, with peft.")
        base_name, revision = config.base_model_name_or_path or "", source["revision"] or config.revision
        try:
            base = load_model(base_name, dtype, revision, source["trust_remote_code"])
        except LoadError as error:
            advice = "Correct base_model_name_or_path in its adapter_config.json."
            raise LoadError(f"{name} is an adapter for {base_name!r}, which did not load. {advice} {error}") from error
        return peft.PeftModel.from_pretrained(base, folder).merge_and_unload(safe_merge=True)

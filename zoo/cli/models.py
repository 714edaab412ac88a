"""What the commands that load a model share."""

import os
from typing import Any

from transformers import AutoTokenizer, GenerationMixin

from zoo.errors import InputError, LoadError


def require_generation(model: Any, name: str) -> None:
    if not isinstance(model, GenerationMixin):
        raise InputError(f"{name} is a {type(model).__name__}, which cannot generate. Pass a causal language model.")


def load_tokenizer(name: str, source: dict[str, Any]) -> Any:
    advice = "Save the tokenizer beside the model."
    try:
        tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), **source)
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"Could not load the tokenizer of {name}: {error} {advice}") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes up an empty one
        raise LoadError(f"{name} has no tokenizer files. {advice}")
    return tokenizer

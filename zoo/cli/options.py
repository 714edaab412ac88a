"""What the commands share."""

import os
from typing import Annotated, Any

import typer
from transformers import AutoTokenizer, GenerationMixin

from zoo.errors import InputError, LoadError

Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default the model's own.")]
Quantize = Annotated[str | None, typer.Option(help="Store the weights as int8 or int4.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:0. By default a GPU if there is one.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")]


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

"""What the commands share."""

from typing import Annotated, Any

import typer
from transformers import GenerationMixin

from zoo.errors import InputError

Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default the model's own.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:0. By default a GPU if there is one.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")]


def require_generation(model: Any, name: str) -> None:
    if not isinstance(model, GenerationMixin):
        raise InputError(f"{name} is a {type(model).__name__}, which cannot generate. Pass a causal language model.")

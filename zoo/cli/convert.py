from pathlib import Path
from typing import Annotated

import typer

from zoo.cli.options import Quantize
from zoo.convert import conversion
from zoo.inference.api import parse_dtype


def convert(
    source: Annotated[
        str, typer.Argument(help="A checkpoint of zoo, DeepSpeed or Megatron-LM, a model, or a hub name.")
    ],
    destination: Annotated[Path, typer.Argument(help="The folder to make.")],
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default the source's.")] = None,
    max_shard_size: Annotated[str | None, typer.Option(help="Such as 500MB. By default 2GB.")] = None,
    config: Annotated[str | None, typer.Option(help="A hub name or folder with the config and tokenizer.")] = None,
    tp: Annotated[int | None, typer.Option(min=2, help="Write one file for each of this many ranks.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model folder, with all it holds.")] = False,
    quantize: Quantize = None,
) -> None:
    """Turn weights into a Hugging Face safetensors folder, a quantized folder, or shards for tensor parallelism."""
    print(conversion.convert(source, destination, parse_dtype(dtype), max_shard_size, config, tp, overwrite, quantize))

"""The part of a conversion that writes a quantized folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from zoo.checkpoint.coded import coded_from
from zoo.checkpoint.quantized_files import QUANTIZED, Manifest
from zoo.convert.writer import Entry, refuse_overflow, write_shards
from zoo.errors import UnsupportedError
from zoo.inject.quantizing import Planned, plan, require_quantizable


def choose_codings(model: Any, scheme: str, keys: dict[str, str]) -> dict[str, Planned]:
    """`keys` has the source's key for each of the model's names that it holds as they are."""
    require_quantizable(model, scheme)
    if others := [name for name, _ in model.named_parameters() if name not in keys]:
        raise UnsupportedError(
            f"transformers assembles {others[0]} as it loads. Convert without --quantize, pass the result to "
            "zoo.init_inference with quantize, and call save_pretrained."
        )
    return plan(model, scheme)


def write_quantized(
    folder: Path,
    entries: Iterable[Entry],
    shapes: dict[str, tuple[int, ...]],
    limit: int,
    codings: dict[str, Planned],
    manifest: Manifest,
) -> int:
    """Returns the bytes written."""

    def coded() -> Iterator[Entry]:
        for name, tensor, dtype in entries:
            if coding := codings.get(name):
                rows = coded_from(name, tensor, coding).whole()
                stored = manifest.add_matrix(name, rows, tensor.shape, coding.is_transposed)
            else:
                refuse_overflow(name, tensor, cast := tensor.to(dtype))
                stored = manifest.add(name, cast)
            del tensor  # before the next is read
            yield from ((key, value, value.dtype) for key, value in stored.items())

    # The header needs room for these. A weight's own shape takes about as many digits as those of its codes.
    room = {f"{name}.{part}": (*shapes[name], 8, 4) for name in codings.keys() & shapes for part in ("words", "scales")}
    return write_shards(folder, coded(), shapes | room, limit, QUANTIZED)

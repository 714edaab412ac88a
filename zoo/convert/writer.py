"""Writes safetensors as the tensors come, where the library would want a whole file's in memory."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.checkpoint.staging import TRANSFORMERS, Files, name_shards
from zoo.errors import InputError
from zoo.training.checkpoints.tensor_file import DTYPE_NAMES, chunks, raw

Entry = tuple[str, Tensor, torch.dtype]  # a key, its values, and the type to store them as


class Writer:
    """One file. Its header comes last, into room that is left for any of the keys in `shapes`."""

    def __init__(self, path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
        self.path, self.keys, self.nbytes = path, list[str](), 0
        self._header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._room = 8 * ((len(json.dumps(shapes)) + 80 * len(shapes)) // 8 + 8)
        self._odd: list[Entry] = []
        self._end = 0
        path.write_bytes(self._room.to_bytes(8, "little") + b" " * self._room)

    def add(self, key: str, tensor: Tensor, dtype: torch.dtype) -> None:
        self.keys.append(key)
        self.nbytes += (size := tensor.numel() * dtype.itemsize)
        if size % 8:  # it would leave those after it unaligned, and the format allows no gaps
            self._odd.append((key, tensor, dtype))
        else:
            self._append(key, tensor, dtype)

    def finish(self) -> None:
        for entry in sorted(self._odd, key=lambda entry: -entry[2].itemsize):
            self._append(*entry)
        self._odd.clear()
        with self.path.open("r+b") as file:
            file.seek(8)
            file.write(json.dumps(self._header, separators=(",", ":")).encode())

    def _append(self, key: str, tensor: Tensor, dtype: torch.dtype) -> None:
        start = self._end
        with self.path.open("ab") as file:
            for chunk in chunks(tensor.detach()):
                cast = torch.empty(chunk.shape, dtype=dtype, device="cpu").copy_(chunk)
                refuse_overflow(key, chunk, cast)
                self._end += file.write(raw(cast))
        self._header[key] = {"dtype": DTYPE_NAMES[dtype], "shape": tensor.shape, "data_offsets": [start, self._end]}


def write_shards(
    folder: Path, entries: Iterable[Entry], shapes: dict[str, tuple[int, ...]], limit: int, files: Files = TRANSFORMERS
) -> int:
    """Returns the bytes of all tensors."""
    writers = [Writer(folder / "0", shapes)]
    for key, tensor, dtype in entries:
        if writers[-1].keys and writers[-1].nbytes + tensor.numel() * dtype.itemsize > limit:
            writers[-1].finish()
            writers.append(Writer(folder / str(len(writers)), shapes))
        writers[-1].add(key, tensor, dtype)
        del tensor  # before the next is read
    writers[-1].finish()
    size = sum(writer.nbytes for writer in writers)
    name_shards(folder, [writer.keys for writer in writers], size, files)
    return size


def refuse_overflow(key: str, values: Tensor, cast: Tensor) -> None:
    if cast.dtype == values.dtype or cast.isfinite().all():
        return
    if (lost := values[values.double().isfinite() & ~cast.isfinite()]).numel():
        raise InputError(
            f"{key} holds {lost[0].item():g}, which overflows {cast.dtype}. Pass a wider --dtype, or none."
        )

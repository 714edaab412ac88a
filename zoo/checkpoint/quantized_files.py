"""The files of a quantized model. docs/quantized-files.md defines the format."""

import json
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.utils import CONFIG_NAME, cached_file

from zoo.checkpoint import rank_shards
from zoo.checkpoint.coded import Coded
from zoo.checkpoint.files import ENTRIES, find_file, weight_files
from zoo.checkpoint.staging import DIFFUSERS, Files
from zoo.checkpoint.stored import Stored, read_headers
from zoo.errors import LoadError, too_new
from zoo.ops.quantized import WIDTHS, Rows
from zoo.ops.quantized.codes import count_groups
from zoo.parallel.split import Span

FORMAT, VERSION, MANIFEST = "zoo-quantized", 1, "zoo_quantized.json"
MARK, METHOD = "quantization_config", {"quant_method": "zoo"}  # in config.json
BLOCK_BYTES = 1 << 18  # under one checksum, so that a rank can check its rows without reading the others
PLAIN_ENTRIES = (*ENTRIES, *DIFFUSERS.entries, rank_shards.MANIFEST)
# No library looks for these names, so none can take the codes for weights.
QUANTIZED = Files("zoo_quantized", has_index=True)
ADVICE = "Copy or download it again, or quantize the original again."


def holds_plain_weights(folder: str | Path) -> bool:
    return any(os.path.isfile(os.path.join(folder, entry)) for entry in PLAIN_ENTRIES)


def holds_quantized(name: str, mark: Any) -> bool:
    """`mark` is that of the config, which a later save of the config alone may have dropped."""
    if isinstance(mark, dict) and METHOD.items() <= mark.items():
        return True
    return os.path.isfile(os.path.join(name, MANIFEST)) and not holds_plain_weights(name)


class Manifest:
    """Notes all that goes into the weight files."""

    def __init__(self, scheme: str) -> None:
        self._scheme, self._matrices, self._checksums = scheme, dict[str, Any](), dict[str, list[int]]()

    def add(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Returns what to store."""
        tensor = tensor.detach().cpu().contiguous()
        self._checksums[key] = _checksums(torch.atleast_1d(tensor))
        return {key: tensor}

    def add_matrix(self, name: str, rows: Rows, shape: Sequence[int], is_transposed: bool) -> dict[str, Tensor]:
        self._matrices[name] = {"shape": list(shape), "transposed": is_transposed}
        return self.add(f"{name}.words", rows.words) | self.add(f"{name}.scales", rows.scales)

    def write(self, folder: Path) -> None:
        """Once the config is there."""
        fields = {"format": FORMAT, "version": VERSION, "scheme": self._scheme}
        (folder / MANIFEST).write_text(json.dumps(fields | {"matrices": self._matrices, "checksums": self._checksums}))
        config = json.loads((folder / CONFIG_NAME).read_bytes()) | {MARK: METHOD}
        config.pop("transformers_weights", None)  # it names a file of the original
        (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


@dataclass(frozen=True)
class Checked(Stored):
    """Reads whole blocks of rows, and compares their checksums."""

    checksums: tuple[int, ...]

    def rows(self, start: int, stop: int, columns: Span | None) -> Tensor:
        step = _block_rows(self.shape, self.dtype)
        first, last = start // step, -(-stop // step)
        rows = super().rows(first * step, min(last * step, (self.shape or (1,))[0]), None)
        if tuple(_checksums(rows)) != self.checksums[first:last]:
            raise LoadError(f"{self.path} is damaged: {self.key} does not match its checksum in {MANIFEST}. {ADVICE}")
        rows = rows[start - first * step : stop - first * step]
        return rows[:, slice(*columns)] if columns else rows

    def sample(self) -> Tensor:
        return torch.tensor(self.checksums)


@dataclass(frozen=True)
class Filed(Coded):
    words: Checked
    scales: Checked

    def _codes(self, start: int, stop: int, groups: Span) -> Iterator[Rows]:
        rows = Rows(self.words.rows(start, stop, groups), self.scales.rows(start, stop, groups))
        if not rows.scales.isfinite().all():
            raise LoadError(f"{self.scales.path} is damaged: {self.scales.key} holds NaN or infinity. {ADVICE}")
        yield rows

    def sample(self) -> Tensor:
        return self.words.sample()


def read_quantized(name: str, revision: str | None) -> tuple[str, dict[str, Stored]]:
    """The scheme, and the tensors by the model's names."""
    if (path := find_file(name, MANIFEST, revision)) is None:
        raise LoadError(f"{name} was quantized by zoo, but its {MANIFEST} is missing. {ADVICE}")
    try:
        fields = json.loads(Path(path).read_bytes())
        if fields["format"] != FORMAT or fields["version"] < 1:
            raise ValueError("it has another format")
        if fields["version"] > VERSION:
            raise LoadError(too_new(path, fields["version"], VERSION))
        if fields["scheme"] not in ("int8", "int4"):
            raise ValueError("it has an unknown scheme")
        found = _read_files(name, revision)
        if missing := fields["checksums"].keys() - found.keys():
            raise LoadError(f"The files of {name} lack {len(missing)} tensors, such as {min(missing)}. {ADVICE}")
        checked = {
            key: Checked(t.path, key, t.shape, t.dtype, (*fields["checksums"][key],)) for key, t in found.items()
        }
        matrices = {key: _matrix(key, entry, checked) for key, entry in fields["matrices"].items()}
        return fields["scheme"], {**checked, **matrices}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is damaged, or is for other files ({error!r}). {ADVICE}") from error


def _read_files(name: str, revision: str | None) -> dict[str, Stored]:
    if not (filenames := weight_files(name, revision, None, (QUANTIZED.single, QUANTIZED.index))):
        raise LoadError(f"{name} has neither {QUANTIZED.single} nor {QUANTIZED.index}. {ADVICE}")
    stored: dict[str, Stored] = {}
    for filename in filenames:
        try:
            stored |= read_headers([os.path.abspath(cached_file(name, filename, revision=revision))])
        except (OSError, SafetensorError) as error:
            raise LoadError(f"{filename} of {name} is missing, truncated or damaged ({error}). {ADVICE}") from error
    return stored


def _matrix(name: str, entry: dict[str, Any], checked: dict[str, Checked]) -> Filed:
    """Takes its words and scales out of `checked`."""
    words, scales, shape = checked.pop(f"{name}.words"), checked.pop(f"{name}.scales"), tuple(entry["shape"])
    matrix = Filed(words.path, name, shape, torch.float32, words.shape[2], bool(entry["transposed"]), words, scales)
    size = matrix.matrix_shape[0], count_groups(matrix.matrix_shape[1])
    has_shapes = len(shape) in ((2,) if matrix.is_transposed else (2, 3)) and scales.shape == size
    has_types = (words.dtype, scales.dtype) == (torch.uint8, torch.float16)
    if not (has_shapes and has_types and words.shape in [(*size, bits, 4) for bits in WIDTHS]):
        raise ValueError(f"the words and scales of {name} do not hold a weight of shape {shape}")
    return matrix


def _block_rows(shape: Sequence[int], dtype: torch.dtype) -> int:
    return max(1, BLOCK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def _checksums(rows: Tensor) -> list[int]:
    blocks = rows.contiguous().split(_block_rows(rows.shape, rows.dtype)) if rows.numel() else ()
    return [zlib.crc32(block.reshape(-1).view(torch.uint8).numpy().data) for block in blocks]

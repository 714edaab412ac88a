"""A model stored as one file for each tensor-parallel rank. docs/convert.md defines the format."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from zoo.checkpoint.stored import Stored, read_headers
from zoo.errors import LoadError, too_new
from zoo.parallel.split import Span, Split

FORMAT, VERSION, MANIFEST = "zoo-rank-shards", 1, "zoo_shards.json"


def rank_file(rank: int, size: int) -> str:
    return f"rank-{rank}-of-{size}.safetensors"


def write_manifest(folder: Path, size: int, splits: dict[str, Split]) -> None:
    entries = {name: {"dim": split.dim, "spans": split.spans} for name, split in splits.items()}
    fields = {"format": FORMAT, "version": VERSION, "ranks": size, "splits": entries}
    (folder / MANIFEST).write_text(json.dumps(fields) + "\n")


@dataclass(frozen=True)
class Joined(Stored):
    """Spread over the ranks' files. Only those that hold some of the wanted rows and columns are opened."""

    split: Split
    parts: tuple[Stored, ...]  # by rank

    def rows(self, start: int, stop: int, columns: Span | None) -> Tensor:
        box = [(start, stop), *((0, size) for size in self.shape[1:])]
        box[1:2] = [columns] if columns else box[1:2]
        rows = torch.empty([b - a for a, b in box], dtype=self.dtype, device="cpu")
        dim = self.split.dim or 0
        low, high = box[dim]
        for rank, part in enumerate(self.parts):
            for offset, (first, last) in self.split.owned(rank):
                if (a := max(first, low)) < (b := min(last, high)):
                    span = a - first + offset, b - first + offset
                    if dim == 2:
                        piece = part.rows(start, stop, columns)[:, :, slice(*span)]
                    else:
                        piece = part.rows(start, stop, span) if dim else part.rows(*span, columns)
                    rows.narrow(dim, a - low, b - a).copy_(piece)
        return rows

    def copy_part_to(self, target: Tensor, split: Split, rank: int) -> None:
        if split == self.split:
            self.parts[rank].copy_to(target)
        else:
            super().copy_part_to(target, split, rank)


def read_rank_shards(folder: Path) -> dict[str, Stored]:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise ValueError("it has another format")
        if fields["version"] > VERSION:
            raise LoadError(too_new(path, fields["version"], VERSION))
        files = [_read_rank(folder / rank_file(rank, fields["ranks"])) for rank in range(fields["ranks"])]
        stored = dict(files[0])
        for name, entry in fields["splits"].items():
            split = Split(entry["dim"], tuple(tuple((a, b) for a, b in own) for own in entry["spans"]))
            stored[name] = _join(split, tuple(file[name] for file in files))
        if unlisted := {name for file in files[1:] for name in file} - fields["splits"].keys():
            raise ValueError(f"it does not list {min(unlisted)}")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is damaged, or is for other files ({error!r}). Convert the model again.") from error
    return stored


def _read_rank(path: Path) -> dict[str, Stored]:
    try:
        return read_headers([str(path.absolute())])
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{path} is missing, truncated or damaged. Copy it again, or convert again.") from error


def _join(split: Split, parts: tuple[Stored, ...]) -> Joined:
    first, shape = parts[0], split.whole_shape(parts[0].shape)
    spans = sorted({span for own in split.spans for span in own})
    is_covered = [a for a, _ in spans] == [0, *(b for _, b in spans[:-1])] and len(split.spans) == len(parts)
    fits = all((p.shape, p.dtype) == (split.part_shape(shape, rank), first.dtype) for rank, p in enumerate(parts))
    if not (is_covered and fits and split.dim in range(len(shape))[:3]):
        raise ValueError(f"the parts of {first.key} do not make a whole")
    return Joined(first.path, first.key, shape, first.dtype, split, parts)

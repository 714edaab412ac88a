"""Writes sharded safetensors out of sight, and moves them into their folder once all are on the disk."""

import json
import math
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME


@dataclass(frozen=True)
class Files:
    """The weight files that a library looks for."""

    stem: str
    has_index: bool = False  # or all must be in one file
    replaced: tuple[str, ...] = ()  # others, which would be loaded with these
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def single(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"

    @property
    def entries(self) -> tuple[str, ...]:
        """What diffusers opens first, in its order."""
        return self.index, self.single, f"{self.stem}.bin"


# transformers would apply an earlier adapter on top of the new model.
TRANSFORMERS = Files("model", has_index=True, replaced=(ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME))
DIFFUSERS = Files("diffusion_pytorch_model", has_index=True)
PEFT = Files("adapter_model")


class Staging:
    def __init__(self, folder: Path, shard_bytes: int, files: Files) -> None:
        # One fixed name, so that the next export clears what a killed one left.
        self.folder, self.path = folder, folder / ".zoo-export"
        self._shard_bytes, self._files = shard_bytes if files.has_index else math.inf, files
        self._held: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self._held_bytes = self._total_bytes = 0
        self._is_complete = False

    def begin(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir(parents=True)

    def add(self, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            if self._held and self._held_bytes + tensor.nbytes > self._shard_bytes:
                self._write_shard()
            self._held[key] = tensor.cpu().contiguous()
            self._held_bytes += tensor.nbytes

    def commit(self) -> None:
        self._write_shard()
        entry = name_shards(self.path, self._shards, self._total_bytes, self._files)
        files = sorted(self.path.iterdir(), key=lambda file: file.name == entry)
        for file in files:
            with open(file, "rb+") as opened:
                os.fsync(opened.fileno())  # some file systems report a full disk only now
        self._is_complete = True
        # The file that a loader opens first goes first and comes back last: old and new never load as one model.
        for stale in self._stale_files():
            stale.unlink(missing_ok=True)
        for file in files:
            file.replace(self.folder / file.name)
        self.path.rmdir()

    def discard(self) -> None:
        if not self._is_complete:  # or it may be the only whole export
            shutil.rmtree(self.path, ignore_errors=True)

    def _write_shard(self) -> None:
        save_file(self._held, self.path / str(len(self._shards)), {"format": "pt", **self._files.metadata})
        self._shards.append(list(self._held))
        self._total_bytes += self._held_bytes
        self._held, self._held_bytes = {}, 0

    def _stale_files(self) -> list[Path]:
        """A model beside an adapter stays, as it may be its base."""
        files = self._files
        shard = re.compile(files.stem + r"-\d{5}-of-\d{5}\.safetensors")
        names = [files.index, files.single, *files.replaced, *filter(shard.fullmatch, os.listdir(self.folder))]
        return [self.folder / name for name in names]


def name_shards(folder: Path, shards: list[list[str]], total_bytes: int, files: Files = TRANSFORMERS) -> str:
    """Names the files 0, 1, ... that hold these keys. Returns the name of the file that a loader opens first."""
    if len(shards) == 1:
        return (folder / "0").rename(folder / files.single).name
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = f"{files.stem}-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / files.index).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return files.index

"""Writes sharded safetensors out of sight, and moves them into their folder once all are on the disk."""

import json
import os
import re
import shutil
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)

SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class Staging:
    def __init__(self, folder: Path, shard_bytes: float, is_adapter: bool) -> None:
        # One fixed name, so that the next export clears what a killed one left.
        self.folder, self.path = folder, folder / ".zoo-export"
        self._shard_bytes, self._is_adapter = shard_bytes, is_adapter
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
        entry = name_shards(self.path, self._shards, self._total_bytes, self._is_adapter)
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
        save_file(self._held, self.path / str(len(self._shards)), {"format": "pt"})
        self._shards.append(list(self._held))
        self._total_bytes += self._held_bytes
        self._held, self._held_bytes = {}, 0

    def _stale_files(self) -> list[Path]:
        if self._is_adapter:  # a model beside it may be its base
            return [self.folder / ADAPTER_SAFE_WEIGHTS_NAME]
        # transformers would apply an earlier adapter on top of the new model.
        names = [SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME]
        return [self.folder / name for name in (*names, *filter(SHARD.fullmatch, os.listdir(self.folder)))]


def name_shards(folder: Path, shards: list[list[str]], total_bytes: int, is_adapter: bool = False) -> str:
    """Names the files 0, 1, ... that hold these keys. Returns the name of the file that a loader opens first."""
    if len(shards) == 1:
        name = ADAPTER_SAFE_WEIGHTS_NAME if is_adapter else SAFE_WEIGHTS_NAME
        return (folder / "0").rename(folder / name).name
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return SAFE_WEIGHTS_INDEX_NAME

"""Finds the files that hold the weights of a folder or a hub model."""

import json
import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

from zoo.checkpoint.rank_shards import MANIFEST, read_rank_shards
from zoo.checkpoint.stored import Stored, read_headers
from zoo.errors import LoadError

ENTRIES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)  # in transformers' order


def find_file(name: str, filename: str, revision: str | None) -> str | None:
    try:
        return cached_file(name, filename, revision=revision)
    except OSError:
        return None


def read_config(name: str, filename: str, revision: str | None) -> dict[str, Any] | None:
    """None if there is no such file, and empty if it cannot be read."""
    if (path := find_file(name, filename, revision)) is None:
        return None
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def has_rank_shards(name: str) -> bool:
    return os.path.isfile(os.path.join(name, MANIFEST)) and not any(find_file(name, e, None) for e in ENTRIES)


def weight_files(
    name: str, revision: str | None, entry: str | None = None, entries: Iterable[str] = ENTRIES
) -> list[str]:
    """Their names. `entry` is the file or index that the config asks for, if any."""
    for filename in [entry] if entry else entries:
        if path := find_file(name, filename, revision):
            return _read_index(name, path) if filename.endswith(".json") else [filename]
    return []


def find_weights(name: str, revision: str | None, entries: Iterable[str] = ENTRIES) -> dict[str, Stored]:
    """By the key in the files. Empty if there are none."""
    if has_rank_shards(name):
        return read_rank_shards(Path(name))
    paths = [cached_file(name, filename, revision=revision) for filename in weight_files(name, revision, None, entries)]
    return read_headers([os.path.abspath(path) for path in paths])


def refuse_missing(name: str, keys: Iterable[str]) -> None:
    if missing := sorted(keys):
        raise LoadError(
            f"The files of {name} lack {len(missing)} weights, such as {missing[0]}, which would be left random. "
            "Copy or download the model again, or load it with its library and pass the model."
        )


def _read_index(name: str, path: str) -> list[str]:
    advice = "Copy or download the model again."
    try:
        # By name alone, since the hub's cache is made of links. Windows' rules know both kinds of slash.
        shards = {shard: PureWindowsPath(shard) for shard in json.loads(Path(path).read_bytes())["weight_map"].values()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is damaged ({error!r}). {advice}") from error
    for shard, parsed in shards.items():
        if parsed.anchor or ".." in parsed.parts:
            raise LoadError(f"{path} points to {shard}, outside its folder. Move that file in, and correct the index.")
        if os.path.isdir(name) and not os.path.isfile(os.path.join(name, shard)):
            raise LoadError(f"{path} lists {shard}, which is missing. {advice}")
    return sorted(shards)

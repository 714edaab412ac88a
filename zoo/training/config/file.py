"""Reads a config file."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import json5

from zoo.errors import InputError


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        data = Path(path).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the config {str(path)!r}: {cause}. Pass a JSON file's path or a dict.") from None
    # A legacy encoding must not fail for the sake of a comment.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.strip():
        raise InputError(f"{path} is empty. Write {{}} for DeepSpeed's defaults.")
    try:
        config = json5.loads(text, object_pairs_hook=_without_duplicates)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        where = str(error).replace("<string>:", "line ")
        raise InputError(f"{path} is not valid JSON: {where}. Check the commas, quotes and braces there.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} holds a {type(config).__name__}. A config is an object: {{...}}.")
    return config


def is_comment(key: str) -> bool:
    """Strict JSON has no comments, so people write them as keys."""
    return key.startswith(("_comment", "__comment", "//", "#", "$schema"))


def _without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section and not is_comment(key):
            raise InputError(f"the key {key!r} appears twice in one section. Keep one.")
        if isinstance(value, str):  # json5 leaves the two escapes of an emoji apart
            value = value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        section[key] = value
    return section

"""Reads the JSON values of a data file, each with the place that an error should name."""

import itertools
import json
import re
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from zoo.errors import InputError

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
# Training on these as text would work, and teach the model their syntax.
FOREIGN = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf", ".rtf", ".zip", ".gz", ".bz2", ".xz", ".zst")
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # surrogateescape maps undecodable bytes to this range


def read_values(path: Path) -> Iterator[tuple[str, Any]]:
    """A plain text file gives one {"text": ...}."""
    suffix = path.suffix.lower()
    if suffix in FOREIGN:
        raise InputError(f"{path} is a {suffix} file. Unpack or convert it to plain text or JSON Lines.")
    lines, head = _lines(path), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    else:
        raise InputError(f"{path} is empty. Pass a file of text or JSON Lines.")
    first, lines = head[-1].strip(), itertools.chain(head, lines)
    if suffix not in (".json", *JSON_LINES) and not re.match(r'(\[\s*)?\{\s*"|[\[{]$', first):
        yield str(path), {"text": "".join(lines)}
    elif first in ("[", "{") or (first[0] == "[" and suffix not in JSON_LINES):
        whole = _parse("".join(lines), path, 1, "Write one array of records, or one record on each line.")
        for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield f"{path}, record {number}", value
    else:
        advice = 'Write one whole record on each line, such as {"text": "..."}, with \\n for a line break.'
        for number, line in enumerate(lines, 1):
            if line := line.lstrip("\ufeff").rstrip():  # `cat` leaves byte-order marks in the middle
                yield f"{path}, line {number}", _parse(line, path, number, advice)


def _lines(path: Path) -> Iterator[str]:
    try:
        with open(path, "rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            for number, line in enumerate(TextIOWrapper(file, encoding, "surrogateescape"), 1):
                if bad := NOT_TEXT.search(line):
                    raise InputError(
                        f"{path}, line {number}: the byte 0x{ord(bad[0]) & 0xFF:02x} in column {bad.end()} is not "
                        "UTF-8 text. Save the file as UTF-8."
                    )
                yield line
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Pass a file of text or JSON Lines.") from None
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or is not text: {error}. Save the file as UTF-8.") from None


def _parse(text: str, path: Path, first_line: int, advice: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        line, cause = first_line, str(error)
    raise InputError(f"{path}, line {line}: not valid JSON ({cause}). {advice}")

"""A checkpoint's list of files, with their sizes and hashes."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zoo.errors import CheckpointError, too_new

FORMAT = "zoo-checkpoint"
VERSION = 2
MANIFEST = "zoo_checkpoint.json"
# The sequence number in each name lets a new checkpoint move in beside the one it replaces,
# and dates a checkpoint whose manifest is lost.
DATA_FILE = re.compile(r"zoo-([0-9]+)-(index\.json|rank[0-9]+\.safetensors)")
BLOCK_BYTES = 256 << 20  # hashed apart, so that many ranks can check one large file
READ_BYTES = 1 << 20
BLANK = "0" * 64


def index_name(sequence: int) -> str:
    return f"zoo-{sequence}-index.json"


def rank_name(sequence: int, rank: int) -> str:
    return f"zoo-{sequence}-rank{rank}.safetensors"


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} {how}. Restore it from a copy, or load another checkpoint.")


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Writes durably, and returns the file's entry in a manifest."""
    size, blocks = 0, []
    try:
        with path.open("xb") as file:
            for data in chunks:
                file.write(data)
                chunk = memoryview(data)
                while chunk:
                    if size % BLOCK_BYTES == 0:
                        blocks.append(hashlib.sha256())
                    part = chunk[: BLOCK_BYTES - size % BLOCK_BYTES]
                    blocks[-1].update(part)
                    size, chunk = size + len(part), chunk[len(part) :]
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise CheckpointError(
            f"{path} could not be written: {error}. Free some space or save elsewhere; earlier checkpoints are intact."
        ) from error
    return {"bytes": size, "block_bytes": BLOCK_BYTES, "sha256": [block.hexdigest() for block in blocks]}


@dataclass(frozen=True)
class Manifest:
    sequence: int
    tag: str
    ranks: int
    files: dict[str, dict[str, Any]]

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, "checksum": BLANK, **asdict(self)}, indent=1)
        checksum = hashlib.sha256(text.encode()).hexdigest()
        write_file(folder / MANIFEST, [text.replace(BLANK, checksum, 1).encode()])

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            text = path.read_bytes()
            fields = json.loads(text)
            if fields["format"] != FORMAT:
                raise damaged(path, "is not the manifest of a zoo checkpoint")
            if fields["version"] > VERSION:
                raise CheckpointError(too_new(path, fields["version"], VERSION))
            checksum = fields["checksum"]
            if hashlib.sha256(text.replace(checksum.encode(), BLANK.encode(), 1)).hexdigest() != checksum:
                raise damaged(path, "was altered: it does not match its checksum")
            manifest = cls(fields["sequence"], fields["tag"], fields["ranks"], fields["files"])
            if not manifest.is_well_formed():
                raise damaged(path, "does not list the files that a zoo checkpoint has")
        except CheckpointError:
            raise
        except OSError as error:
            raise damaged(path, f"cannot be read ({error.strerror})") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(path, f"is damaged ({type(error).__name__}: {error})") from error
        return manifest

    def is_well_formed(self) -> bool:
        """Names follow from two integers, so none can lead out of the folder; and hashes cover every byte."""
        return (
            type(self.sequence) is int
            and 0 < self.ranks == len(self.files) - 1
            and set(self.files)
            == {index_name(self.sequence), *(rank_name(self.sequence, r) for r in range(self.ranks))}
            and all(len(f["sha256"]) == len(range(0, f["bytes"], f["block_bytes"])) > 0 for f in self.files.values())
        )

    def check_sizes(self, folder: Path) -> None:
        for name, entry in self.files.items():
            if not (folder / name).is_file():
                raise damaged(folder / name, "is missing")
            if (size := (folder / name).stat().st_size) != entry["bytes"]:
                raise damaged(folder / name, f"has {size} bytes, but was written with {entry['bytes']}")

    def check_hashes(self, folder: Path, rank: int, size: int) -> None:
        """Checks the share of the blocks that falls to `rank` of `size`."""
        blocks = [(name, *block) for name, entry in self.files.items() for block in enumerate(entry["sha256"])]
        for name, number, expected in blocks[rank::size]:
            digest, left = hashlib.sha256(), self.files[name]["block_bytes"]
            with (folder / name).open("rb") as file:
                file.seek(number * left)
                while data := file.read(min(left, READ_BYTES)):
                    digest.update(data)
                    left -= len(data)
            if digest.hexdigest() != expected:
                raise damaged(folder / name, "was altered: it does not match its hash")

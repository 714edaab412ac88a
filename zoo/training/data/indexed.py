"""Megatron's indexed data sets: tokens end to end in PREFIX.bin, and where each document lies in PREFIX.idx."""

import contextlib
import hashlib
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import InputError
from zoo.training.data.rows import Indices

MAGIC, OLDER_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, the tokens' type, the number of sequences and of document marks
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# A set may have terabytes. This much of it is read at the start, and each row is checked again when it is used.
SAMPLES, SAMPLE_TOKENS = 256, 1 << 18
AGAIN = "Copy or preprocess the data set again."


@dataclass(frozen=True)
class IndexedCorpus:
    path: Path  # of the tokens
    tokens: NDArray[Any]  # mapped, in the file's type
    bounds: Indices  # document i is tokens[bounds[i] : bounds[i + 1]]
    vocabulary: int
    eod: int | None  # the token that ends a document
    masks_eod: bool  # what follows the end of a document carries no loss
    digest: str = ""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        tokens = self.tokens[start:stop]
        if tokens.min() < 0 or int(tokens.max()) >= self.vocabulary:
            wide = tokens.astype(np.int64)
            at = int(np.argmax((wide < 0) | (wide >= self.vocabulary)))
            raise InputError(
                f"{self.path} holds the id {wide[at]} at token {start + at:,}, and the model has only "
                f"{self.vocabulary} embeddings. Preprocess the data with the model's own tokenizer."
            )
        return tokens

    def hold_out(self, fraction: float) -> tuple["IndexedCorpus", "IndexedCorpus"]:
        """What to train on, and the last documents, as Megatron splits. If there are too few, the last tokens."""
        bounds, wanted = self.bounds, (len(self.bounds) - 1) * fraction
        cut = bounds[-1 - round(wanted)] if wanted >= 1 else bounds[-1] - max(2, round(bounds[-1] * fraction))
        if cut < 2:
            raise InputError("The held-out share leaves nothing to train on. Add data, or lower --eval-fraction.")
        parts = np.append(bounds[bounds < cut], cut), np.insert(bounds[bounds > cut], 0, cut)
        return replace(self, bounds=parts[0]), replace(self, bounds=parts[1])

    def describe(self) -> str:
        line = f"{len(self.bounds) - 1:,} documents, {self.bounds[-1]:,} tokens, mapped from {self.path}"
        if self.eod is None or (self.tokens[self.bounds[1:101] - 1] == self.eod).any():
            return line
        return f"{line}; its documents do not end in the tokenizer's EOS, {self.eod}: is it the right tokenizer?"


def find_prefix(path: Path) -> str | None:
    """The prefix, if `path` is that or either file of an indexed set."""
    if path.suffix in (".bin", ".idx"):
        return None if _is_lone_text(path) else str(path.with_suffix(""))
    is_prefix = not os.path.isfile(path) and any(os.path.exists(f"{path}{end}") for end in (".bin", ".idx"))
    return str(path) if is_prefix else None


def _is_lone_text(path: Path) -> bool:
    if not path.is_file() or all(path.with_suffix(end).exists() for end in (".bin", ".idx")):
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b"\0" not in file.read(4096)  # small ids and the index's header hold zeros
    return False


def open_indexed(prefix: str, vocabulary: int, eod: int | None, masks_eod: bool = True) -> IndexedCorpus:
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    dtype, bounds = _read_index(index)
    if bounds[-1] < 2:
        raise InputError(f"{index} lists no tokens to learn from. Preprocess some text.")
    raw, listed = _map(data), int(bounds[-1]) * dtype.itemsize
    if len(raw) != listed:
        cause = f"It {'is truncated, or ' * (len(raw) < listed)}belongs to another index."
        raise InputError(f"{data} has {len(raw):,} bytes, and {index.name} lists {listed:,}. {cause} {AGAIN}")
    corpus = IndexedCorpus(data, raw.view(dtype), bounds, vocabulary, eod, masks_eod)
    digest = hashlib.sha256(bounds.data)
    for start in range(0, int(bounds[-1]), max(SAMPLE_TOKENS, -(-int(bounds[-1]) // SAMPLES))):
        digest.update(corpus.read(start, start + SAMPLE_TOKENS).data)
    return replace(corpus, digest=digest.hexdigest())


def _read_index(path: Path) -> tuple[np.dtype[Any], Indices]:
    """The tokens' type, and the bounds of the documents that are not empty."""
    raw = _map(path)
    head = raw[: HEADER.size].tobytes()
    if head.startswith(OLDER_MAGIC):
        raise InputError(f"{path} is in Megatron's older lazy or cached form. Preprocess with --dataset-impl mmap.")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise InputError(f"{path} is not the index of a Megatron data set. Pass what its preprocess_data.py wrote.")
    if len(head) < HEADER.size:
        raise InputError(f"{path} is truncated: it has only {len(head)} bytes. {AGAIN}")
    _, version, code, sequences, marks = HEADER.unpack(head)
    if version != 1:
        raise InputError(f"{path} has the format version {version}, and zoo reads version 1. {AGAIN}")
    if code not in TOKEN_TYPES:
        raise InputError(f"{path} gives its tokens the type code {code}, which is no integer type. {AGAIN}")
    dtype, size = np.dtype(TOKEN_TYPES[code]), HEADER.size + 12 * sequences + 8 * marks
    if sequences and len(raw) == size + sequences:  # a mode for each
        raise InputError(f"{path} is the index of a multimodal data set. Pass one of text alone.")
    if len(raw) != size:
        raise InputError(f"{path} is truncated or damaged: it has {len(raw):,} bytes and should have {size:,}. {AGAIN}")

    lengths = np.frombuffer(raw, "<i4", sequences, HEADER.size)
    offsets = np.frombuffer(raw, "<i8", sequences, HEADER.size + 4 * sequences)
    documents = np.frombuffer(raw, "<i8", marks, HEADER.size + 12 * sequences)
    starts = np.zeros(sequences + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    if (wrong := (lengths < 0) | (offsets != starts[:-1] * dtype.itemsize)).any():
        raise InputError(f"{path} is damaged: its lengths and offsets disagree at sequence {wrong.argmax():,}. {AGAIN}")
    if not marks or documents[0] or documents[-1] > sequences or (documents[1:] < documents[:-1]).any():
        raise InputError(f"{path} is damaged: its documents are out of order or out of range. {AGAIN}")
    # A writer that never ends a document leaves sequences over. Megatron trains on each as on one.
    bounds = np.concatenate([starts[documents], starts[documents[-1] + 1 :]])
    return dtype, bounds[np.diff(bounds, prepend=-1) > 0]


def _map(path: Path) -> NDArray[np.uint8]:
    try:
        with open(path, "rb") as file:
            is_empty = not os.fstat(file.fileno()).st_size  # which cannot be mapped
            return np.empty(0, np.uint8) if is_empty else np.asarray(np.memmap(file, np.uint8, "r"))
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. An indexed data set is a .bin and an .idx file of one name."
        ) from None

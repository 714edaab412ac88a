"""Turns a data file into tokens, at five bytes each."""

import hashlib
import json
import re
from array import array
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import InputError
from zoo.training.data.chat import Span, Template
from zoo.training.data.files import read_values
from zoo.training.data.records import Chat, Text, parse_record

Encoded = tuple[NDArray[np.int32], NDArray[np.bool_]]
# A tokenizer needs hundreds of bytes for each character, so long text goes in blocks, cut where a token ends anyway.
BLOCK = re.compile(r".{100000}.*?\S(?= \w|\n\w)|.+", re.DOTALL)


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[np.int32]  # all documents, end to end
    labelled: NDArray[np.bool_]  # which of them carry loss
    bounds: NDArray[np.int64]  # document i is tokens[bounds[i] : bounds[i + 1]]
    digest: str = ""  # of the records, however the file spells them
    empty: int = 0  # records that had nothing to predict

    @property
    def labels(self) -> int:
        return int(np.count_nonzero(self.labelled) - np.count_nonzero(self.labelled[self.bounds[:-1]]))


def load_corpus(path: Path, tokenizer: Any) -> Corpus:
    encoder, digest, empty = Encoder(tokenizer), hashlib.sha256(), 0
    tokens, labelled, bounds = array("i"), bytearray(), array("q", [0])
    for place, value in read_values(path):
        try:
            record = parse_record(value)
            ids, mask = encoder.chat(record) if isinstance(record, Chat) else encoder.text(record)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if not mask[1:].any():  # nothing predicts a document's first token
            empty += 1
            continue
        digest.update(json.dumps(record, sort_keys=True).encode())
        tokens.frombytes(ids.tobytes())
        labelled += mask.tobytes()
        bounds.append(len(tokens))
    if not tokens:
        raise InputError(f"{path} has no text to learn from. Add some records.")
    return Corpus(np.asarray(tokens), np.frombuffer(labelled, np.bool_), np.asarray(bounds), digest.hexdigest(), empty)


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no end-of-text token. Set eos_token in its tokenizer_config.json.")
        self.tokenizer = tokenizer
        bare, dressed = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        self.opening = dressed[: dressed.index(bare[0])] if bare else []  # what it puts before a prompt, such as BOS

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    def text(self, record: Text) -> Encoded:
        text, start = record
        if not text.strip():
            return _arrays([], [])
        if start:  # in one piece, so that the tokens at the seam are those of running text
            parts = [self._encode(text, [(start, len(text))])]
        else:
            parts = [self._encode(block[0], None) for block in BLOCK.finditer(text)]
        if parts[0][0][: len(self.opening)].tolist() != self.opening:
            parts.insert(0, _arrays(self.opening, [False] * len(self.opening)))
        if parts[-1][0][-1:].tolist() != [self.tokenizer.eos_token_id]:
            parts.append(_arrays([self.tokenizer.eos_token_id], [True]))
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([mask for _, mask in parts])

    def chat(self, record: Chat) -> Encoded:
        marked = self.template.marked(record)
        ids, mask = _arrays(*marked) if marked else self._encode(*self.template.render(record))
        if not mask[1:].any():
            raise InputError("the chat template marks none of this as the assistant's. Check the turns and template.")
        return ids, mask

    def _encode(self, text: str, spans: list[Span] | None) -> Encoded:
        """A token carries loss if it overlaps a span. With no spans, all do."""
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=bool(spans), verbose=False)
        ids = np.array(found["input_ids"], np.int32)
        mask = np.full(len(ids), not spans)
        if spans:
            if "offset_mapping" not in found:
                raise InputError(
                    "the tokenizer cannot say where its tokens lie, which the loss mask needs. "
                    'Use one that has a tokenizer.json, or write {"text": ...} records.'
                )
            left, right = np.array(found["offset_mapping"]).reshape(-1, 2).T
            for start, end in spans:
                mask |= (right > start) & ((left < end) | (right == end))  # a space may be given no width
        return ids, mask


def _arrays(ids: list[int], mask: list[Any]) -> Encoded:
    return np.array(ids, np.int32), np.array(mask, np.bool_)

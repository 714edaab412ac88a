"""The decode loop that checks drafts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo import ops
from zoo.inference.decode import Picker
from zoo.inference.speculation.cursor import Cursor
from zoo.inference.speculation.drafts import Drafter
from zoo.inference.speculation.rejection import distribution, keep_or_replace


class SpeculativeLoop:
    """Picks the tokens in turn. A draft only supplies their logits early, for as long as it equals the picks.

    Each is picked as in the plain loop, unless a guess was drawn for it, which the rejection rule then judges.
    """

    def __init__(self, picker: Picker, cursor: Cursor, drafter: Drafter, streamer: Any) -> None:
        self._picker, self._cursor, self._drafter, self._streamer = picker, cursor, drafter, streamer
        self._needs_logits = bool(picker.rules.processors) or picker.transcript.keeps_scores
        self._picked: list[int] = []  # by the last step

    def run(self, logits: Tensor) -> None:
        """Goes on from the prompt's last `logits`."""
        self._picker.pick(logits)
        goes_on = self._accept(*self._last_pick())
        self._stream()
        while goes_on:
            goes_on = self._run_step()
            self._stream()

    def _run_step(self) -> bool:
        picker, cursor, last = self._picker, self._cursor, self._picked[-1]
        room = cursor.room()
        wanted = int(min(picker.rules.max_length - picker.transcript.length, room)) - 1
        draft = self._drafter.draft(wanted, room) if wanted > 0 else []
        self._picked = []
        if not (draft or self._needs_logits or self._drafter.proposal):
            picker.prepare(picker.transcript.length)
            pick = cursor.pick()
            cursor.move(1)
            return self._accept(*pick)
        logits = cursor.score([last, *draft])
        for row in range(len(draft) + 1):
            self._pick(logits[row : row + 1])
            cursor.move(1)
            if not self._accept(*self._last_pick()):
                return False
            if self._picked[row:] != draft[row : row + 1]:
                break
        return True

    def _pick(self, logits: Tensor) -> None:
        picker = self._picker
        if self._needs_logits:
            picker.pick(logits)
            return
        picker.prepare(picker.transcript.length)
        if (proposal := self._drafter.proposal) and (chances := distribution(logits, picker.state)):
            # The sampler is left no choice, and does its bookkeeping.
            logits = torch.full_like(logits, -torch.inf)
            logits[0, keep_or_replace(*proposal, chances)] = 0
        picker.binding.call(ops.sample, logits, picker.state)

    def _last_pick(self) -> tuple[list[int], list[int]]:
        return self._picker.state.tokens.tolist(), self._picker.state.status.tolist()

    def _accept(self, tokens: list[int], status: list[int]) -> bool:
        goes_on = self._picker.accept(tokens, status)
        self._picked += tokens
        self._drafter.add(tokens[0])
        return goes_on

    def _stream(self) -> None:
        """As transformers does here: all tokens of a step at once, as [1, tokens]."""
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(np.array([self._picked], dtype=np.int64)))

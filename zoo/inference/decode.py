"""The decode loops of greedy search and sampling."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from zoo import compat, ops
from zoo.cache import KVCache
from zoo.errors import NumericalError, OutOfRangeError
from zoo.inference.request import check_positions
from zoo.inference.rules import Rules
from zoo.inference.step import Step
from zoo.inject.injection import Binding
from zoo.ops.state import FINISHED, INVALID, RUNNING


class Transcript:
    """What `generate` hands back or streams."""

    def __init__(self, prompt: Tensor, config: GenerationConfig, streamer: Any) -> None:
        self._sequences, self.length, self._streamer = prompt, prompt.shape[1], streamer
        self._recent: list[list[int]] = []  # plain lists, as each call of torch costs 1% of a small model's step
        wanted = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if wanted and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if wanted and config.output_logits else None

    @property
    def keeps_scores(self) -> bool:
        return self.scores is not None or self.logits is not None

    def add_scores(self, logits: Tensor, scores: Tensor) -> None:
        self.logits = None if self.logits is None else (*self.logits, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)

    def add_tokens(self, tokens: list[int]) -> None:
        self._recent.append(tokens)
        self.length += 1
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(np.array(tokens, dtype=np.int64)))

    def sequences(self) -> Tensor:
        if self._recent:
            recent = torch.tensor(self._recent, device=self._sequences.device).t()
            self._sequences, self._recent = torch.cat([self._sequences, recent], 1), []
        return self._sequences


class Picker:
    """Picks each token and decides when to stop. The two loops differ in how they come by the logits."""

    def __init__(self, binding: Binding, state: ops.SampleState, rules: Rules, transcript: Transcript) -> None:
        self.binding, self.state, self.rules, self.transcript = binding, state, rules, transcript
        self._stopped_by_criteria = [False] * len(state.tokens)
        rules.load(state, transcript.sequences())

    def prepare(self, length: int) -> None:
        """For the pick that follows `length` tokens."""
        settings = self.state.settings
        if settings.ban_stops and length >= self.rules.min_length:
            self.state.configure(replace(settings, ban_stops=False))
        if not settings.greedy:
            self.state.draw()

    def pick(self, logits: Tensor) -> None:
        sequences = self.transcript.sequences()
        logits = logits.to(sequences.device, torch.float32, copy=True)
        scores = self.rules.processors(sequences, logits)
        self.transcript.add_scores(logits, scores)
        self.prepare(self.transcript.length)
        self.binding.call(ops.sample, scores.to(self.state.tokens.device, torch.float32).contiguous(), self.state)

    def accept(self, tokens: list[int], status: list[int]) -> bool:
        """Takes the picked tokens, and says whether to go on."""
        rules, transcript = self.rules, self.transcript
        if INVALID in status:
            raise NumericalError(
                f"No token can be picked for sequence {status.index(INVALID)}: its scores hold NaN, or none is finite. "
                "Check the weights and the logits processors; if the model is float16, try bfloat16."
            )
        transcript.add_tokens(tokens)
        if rules.criteria:
            stop = rules.criteria(transcript.sequences(), transcript.scores).tolist()
            self._stopped_by_criteria = [a or b for a, b in zip(self._stopped_by_criteria, stop, strict=True)]
            status = [FINISHED if stopped else s for stopped, s in zip(self._stopped_by_criteria, status, strict=True)]
            if any(stop) and rules.pad is not None:
                self.state.status.copy_(torch.tensor(status))
        if transcript.length >= rules.max_length or RUNNING not in status:
            return False
        if FINISHED in status and rules.pad not in (None, self.state.settings.pad):
            raise OutOfRangeError(f"pad_token_id is {rules.pad}, outside the vocabulary. Pass one that lies in it.")
        return True


def decode_by_forward(picker: Picker, logits: Tensor, steps: compat.ForwardSteps) -> None:
    """For when Python must see the logits, or runs a user's code, which may change the model, the tokens or the cache.

    Each step is a call of the model, which notices all of that, and which replays the backbone's recording.
    """
    picker.pick(logits)
    while picker.accept(picker.state.tokens.tolist(), picker.state.status.tolist()):
        picker.pick(steps.step(picker.transcript.sequences()))


class ReplayLoop:
    """One replay a token, from the last token to the next."""

    def __init__(self, picker: Picker, step: Step, cache: KVCache, mask: Tensor | None) -> None:
        self.picker, self.step, self.cache, self.mask = picker, step, cache, mask
        self.stack = picker.binding.stack
        self._picks: deque[Callable[[], list[list[int]]]] = deque()  # tokens and statuses, not yet looked at
        self._position = 0  # the highest at which the next step will feed a token

    def run(self, logits: Tensor, positions: Tensor) -> None:
        """Goes on from the prompt's last `logits`. The first new tokens will stand at `positions`."""
        self._position = int(positions.max())
        self.step.start(self.cache.batch, positions + self.stack.embedding.position_offset, self._position + 1)
        self._make_room()
        self.picker.pick(logits)
        self._queue_pick()
        # A GPU starts on the next step while the host looks at the last one's tokens.
        lookahead = 0 if self.picker.rules.criteria else self.step.run.lookahead
        while True:
            while len(self._picks) <= lookahead and self._may_run_ahead():
                self._run_step()
            if not self.picker.accept(*self._picks.popleft()()):
                break
            if not self._picks:
                self._run_step()
        self.cache.length -= len(self._picks)  # steps that ran ahead in vain

    @property
    def _length(self) -> int:
        return self.picker.transcript.length + len(self._picks)

    def _may_run_ahead(self) -> bool:
        """Only a step that cannot fail, as it may turn out not to be wanted."""
        in_table = self._position < self.stack.embedding.position_limit
        return in_table and self._length < self.picker.rules.max_length and not self.cache.is_full

    def _run_step(self) -> None:
        check_positions(self.stack.embedding, 0, self._position)
        if self.stack.rotary is not None and self.stack.rotary.varies_at(self._position + 1):
            self.step.set_length(self._position + 1)
        if self.cache.is_full:
            self._make_room()
        self.picker.prepare(self._length)
        self.step.run()
        self._queue_pick()
        self.cache.length += 1
        self._position += 1

    def _queue_pick(self) -> None:
        self._picks.append(self.step.run.download(self.picker.state.tokens, self.picker.state.status))

    def _make_room(self) -> None:
        self.cache.reserve(1)
        self.cache.attach(self.step.buffers.cache, self.mask)

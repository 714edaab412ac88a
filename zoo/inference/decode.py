"""The decode loops of greedy search and sampling."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from zoo import ops
from zoo.compat import loop
from zoo.errors import NumericalError, OutOfRangeError
from zoo.inference.finished import IdleRows, close_gaps
from zoo.inference.request import check_positions
from zoo.inference.rules import Rules
from zoo.inference.step import Continuation, Step, borrow_step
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
        self._batch = len(state.tokens)
        self._stopped_by_criteria = [False] * self._batch
        self._sequences: list[int] | None = None  # that of each row of `state`, once some have been dropped
        self.status = [RUNNING] * self._batch  # of each row of `state`, as last accepted
        rules.load(state, transcript.sequences())

    def prepare(self, length: int) -> None:
        """For the pick that follows `length` tokens."""
        settings = self.state.settings
        if settings.ban_stops and length >= self.rules.min_length:
            self.state.configure(replace(settings, ban_stops=False))
        if settings.greedy:
            return
        if self._sequences is None:
            self.state.draw()
        else:  # so that a sequence's tokens do not depend on when others finish
            self.state.draw_among(self._batch, self._sequences)

    def keep_rows(self, rows: list[int], state: ops.SampleState) -> None:
        """Goes on in `state` with these rows. The others have finished, and get padding."""
        state.take_rows(self.state, rows)
        self._sequences = rows if self._sequences is None else [self._sequences[row] for row in rows]
        self.state, self.status = state, [self.status[row] for row in rows]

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
        tokens, status = self._of_all(tokens, self.state.settings.pad), self._of_all(status, FINISHED)
        if INVALID in status:
            raise NumericalError(
                f"No token can be picked for sequence {status.index(INVALID)}: its scores hold NaN, or none is finite. "
                "Check the weights and the logits processors; if the model is float16, try bfloat16."
            )
        transcript.add_tokens(tokens)
        stop = rules.criteria(transcript.sequences(), transcript.scores).tolist() if rules.criteria else ()
        if stop:
            self._stopped_by_criteria = [a or b for a, b in zip(self._stopped_by_criteria, stop, strict=True)]
            status = [FINISHED if stopped else s for stopped, s in zip(self._stopped_by_criteria, status, strict=True)]
        self.status = status if self._sequences is None else [status[sequence] for sequence in self._sequences]
        if any(stop) and rules.pad is not None:
            self.state.status.copy_(torch.tensor(self.status))
        if transcript.length >= rules.max_length or RUNNING not in status:
            return False
        if FINISHED in status and rules.pad not in (None, self.state.settings.pad):
            raise OutOfRangeError(f"pad_token_id is {rules.pad}, outside the vocabulary. Pass one that lies in it.")
        return True

    def _of_all(self, values: list[int], dropped: int) -> list[int]:
        if self._sequences is None:
            return values
        by_sequence = dict(zip(self._sequences, values, strict=True))
        return [by_sequence.get(sequence, dropped) for sequence in range(self._batch)]


def decode_by_forward(picker: Picker, logits: Tensor, steps: loop.ForwardSteps) -> None:
    """For when Python must see the logits, or runs a user's code, which may change the model, the tokens or the cache.

    Each step is a call of the model, which notices all of that, and which replays the backbone's recording.
    """
    picker.pick(logits)
    while picker.accept(picker.state.tokens.tolist(), picker.state.status.tolist()):
        picker.pick(steps.step(picker.transcript.sequences()))


class ReplayLoop:
    """One replay a token, from the last token to the next."""

    def __init__(self, picker: Picker, step: Step, head: ops.Linear, start: Continuation, shows_cache: bool) -> None:
        """A cache that the caller will see needs the keys of every row's padding, so then no row is dropped."""
        self.picker, self.step, self.head, self.stack = picker, step, head, picker.binding.stack
        self.cache, self.mask, self.memory = start.cache, start.mask, start.memory
        self._first_positions = start.positions
        self._drops_rows = not shows_cache and picker.rules.pad is not None
        self._idle = IdleRows(picker.binding.backend, len(step.buffers.tokens))
        self._loan = ExitStack()  # of the step, once it is a smaller one than the caller's
        self._picks: deque[Callable[[], list[list[int]]]] = deque()  # tokens and statuses, not yet looked at
        self._position = 0  # the highest at which the next step will feed a token

    def run(self, logits: Tensor) -> None:
        """Goes on from the prompt's last `logits`."""
        positions = self._first_positions
        self._position = int(positions.max())
        self.step.start(self.cache.batch, positions + self.stack.embedding.position_offset, self._position + 1)
        self._make_room()
        self.picker.pick(logits)
        self._queue_pick()
        with self._loan:
            while self._accept_next():
                if not self._picks:
                    if self._idle.is_worth_dropping:
                        self._drop_finished_rows()
                    self._run_step()
        self.cache.length -= len(self._picks)  # steps that ran ahead in vain

    def _accept_next(self) -> bool:
        picker = self.picker
        # A GPU starts on the next step while the host looks at the last one's tokens.
        lookahead = 0 if picker.rules.criteria or self._idle.is_worth_dropping else self.step.run.lookahead
        while len(self._picks) <= lookahead and self._may_run_ahead():
            self._run_step()
        goes_on = picker.accept(*self._picks.popleft()())
        if goes_on and self._drops_rows and FINISHED in picker.status:
            self._idle.count(picker.status.count(RUNNING), picker.rules.max_length - self._length)
        return goes_on

    def _drop_finished_rows(self) -> None:
        binding, old, rows = self.picker.binding, self.step, close_gaps(self.picker.status)
        self.cache.keep_sequences(rows)
        self.mask = None if self.mask is None else self.mask[rows]
        self.memory = None if self.memory is None else self.memory.keep_sequences(rows)
        with self._loan.pop_all():  # the old step goes back once it has been read
            self.step = self._loan.enter_context(borrow_step(binding, len(rows), self.head, self.memory))
            self.step.start(len(rows), old.buffers.positions[rows], self._position + 1)
            self.picker.keep_rows(rows, self.step.sampling(len(rows)))
            old.buffers.cache.release()
        self._idle = IdleRows(binding.backend, len(self.step.buffers.tokens))
        self._make_room()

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

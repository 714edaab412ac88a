"""The decode loop of greedy search and sampling: one replayed step a token."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from zoo import ops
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


def samples_in_step(rules: Rules, transcript: Transcript) -> bool:
    """Whether Python never needs to see the logits."""
    return not rules.processors and not transcript.keeps_scores


class DecodeLoop:
    def __init__(
        self, binding: Binding, step: Step, rules: Rules, transcript: Transcript, cache: KVCache, mask: Tensor | None
    ) -> None:
        assert step.sampling is not None
        self.binding, self.step, self.state = binding, step, step.sampling
        self.rules, self.transcript, self.cache, self.mask = rules, transcript, cache, mask
        self._stopped_by_criteria = [False] * cache.batch

    def run(self, logits: Tensor, positions: Tensor) -> None:
        """Goes on from the prompt's last `logits`. The first new tokens will stand at `positions`."""
        stack, step = self.binding.stack, self.step
        self.rules.load(self.state, self.transcript.sequences())
        step.positions.copy_(positions + stack.embedding.position_offset)
        highest = int(positions.max())
        step.set_length(highest + 1)
        self._make_room()
        self._draw()
        self._pick(logits)
        in_step = samples_in_step(self.rules, self.transcript)
        while self._accept():
            check_positions(stack.embedding, 0, highest)
            if stack.rotary is not None and stack.rotary.varies_at(highest + 1):
                step.set_length(highest + 1)
            if self.cache.is_full:
                self._make_room()
            self._draw()
            logits = step.run()
            self.cache.length += 1
            if not in_step:
                self._pick(logits)
            highest += 1

    def _make_room(self) -> None:
        self.cache.reserve(1)
        self.cache.attach(self.step.cache, self.mask)

    def _draw(self) -> None:
        settings = self.state.settings
        if settings.ban_stops and self.transcript.length >= self.rules.min_length:
            self.state.configure(replace(settings, ban_stops=False))
        if not settings.greedy:
            self.state.uniform.uniform_()  # torch's generator, so that torch.manual_seed repeats a run

    def _pick(self, logits: Tensor) -> None:
        sequences = self.transcript.sequences()
        logits = logits.to(sequences.device, torch.float32, copy=True)
        scores = self.rules.processors(sequences, logits)
        self.transcript.add_scores(logits, scores)
        with ops.using(self.binding.backend):
            ops.sample(scores.to(self.state.tokens.device, torch.float32).contiguous(), self.state)

    def _accept(self) -> bool:
        """Takes the picked tokens, and says whether to go on."""
        rules, transcript, status = self.rules, self.transcript, self.state.status.tolist()
        if INVALID in status:
            raise NumericalError(
                f"No token can be picked for sequence {status.index(INVALID)}: its scores hold NaN, or none is finite. "
                "Check the weights and the logits processors; if the model is float16, try bfloat16."
            )
        transcript.add_tokens(self.state.tokens.tolist())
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

"""A smaller injected model that drafts on its own recorded steps."""

import operator
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from zoo import compat, ops
from zoo.cache import KVCache
from zoo.compat import seq2seq
from zoo.containers import Stack
from zoo.inference.request import read_mask
from zoo.inference.rules import Rules
from zoo.inference.seq2seq import memory_behind
from zoo.inference.speculation.cursor import Cursor
from zoo.inference.speculation.drafts import Drafter, Odds, Prices, weight_bits
from zoo.inference.speculation.rejection import Distribution, distribution, draw
from zoo.inference.step import Continuation
from zoo.inject.injection import Binding
from zoo.inject.install import backbone_of

PRIORS = (0.4, 0.65, 0.85, 0.95)  # that a guess is right, by the quarter in which its confidence lies
PRIOR = 0.8  # that one is right before it is made
RECOVERY = 1 / 64  # how fast an idle assistant regains trust, as only a draft shows whether it has got better
MAX_PRICE = 0.5  # of an assistant's step. Size is a rough guide, and the user has asked for this one
CATCH_UP = 8  # tokens a step


@dataclass(frozen=True)
class Helper:
    """An assistant model, and what the call asks of it."""

    model: Any
    binding: Binding
    head: ops.Linear
    least_confidence: float  # a draft ends with a guess that has less
    source: Tensor | None  # ids for its encoder
    source_mask: Tensor | None


@dataclass(frozen=True)
class Guess:
    token: int
    confidence: float  # the probability of the assistant's best token
    drawn_from: Distribution | None

    @property
    def grade(self) -> int:
        return min(int(self.confidence * len(PRIORS)), len(PRIORS) - 1)


class Assistant(Drafter):
    """Draws its guesses where the rejection rule can judge them, and otherwise takes its best token."""

    def __init__(
        self, helper: Helper, tokens: list[int], target: Binding, prices: Prices, rules: Rules, loans: ExitStack
    ) -> None:
        stack = helper.binding.stack
        self._helper, self._tokens, self._prices, self._loans = helper, tokens, prices, loans
        self._rules = replace(rules, settings=replace(rules.settings, greedy=True), unpenalized=0)
        self._price = min(_size(stack) / _size(target.stack), MAX_PRICE) + prices.token  # to make a guess and check it
        self._target = target
        # The ranks that each run a copy, which may round apart.
        self._team = target.stack.team if stack.team is None else None
        self._draws = not rules.settings.greedy and rules.settings.top_k > 0 and self._team is None
        self._odds, self._trust = Odds(PRIORS), Odds([PRIOR])
        self._guesses: deque[Guess] = deque()  # for the next tokens
        self._cursor: Cursor | None = None
        self._right = 0  # how many tokens in the cache are the sequence's
        with torch.inference_mode(False):
            picked = torch.zeros(1, dtype=torch.int64, device=stack.layout.device)
            self._state = ops.SampleState(picked, stack.vocab_of(helper.head))

    @property
    def proposal(self) -> tuple[int, Distribution] | None:
        guess = self._guesses[0] if self._guesses else None
        return (guess.token, guess.drawn_from) if guess and guess.drawn_from else None

    def add(self, token: int) -> None:
        self._tokens.append(token)
        if not self._guesses:
            self._trust.rates[0] += RECOVERY * (1 - self._trust.rates[0])
            return
        guess = self._guesses.popleft()
        self._odds.note(guess.grade, guess.token == token)
        self._trust.note(0, guess.token == token)
        if guess.token != token:
            self._guesses.clear()
        elif self._guesses:  # the last guess was never fed
            self._right += 1

    def draft(self, wanted: int, room: int) -> list[int]:
        table = self._helper.binding.stack.embedding.position_limit
        count = min(wanted, room - 1, self._prices.most_tokens, table - len(self._tokens) + 1)
        # Guesses that a step left out are kept. What it left out depends on them, so dropping them would bias sampling.
        if not self._guesses and count > 0 and self._trust.rates[0] > self._price:
            self._make_guesses(count)
        draft = self._prices.fit([guess.token for guess in self._guesses], self._chances(), room)
        if self._team is None or not self._prices.most_tokens:
            return draft
        # Rank 0's counts. It travels as the model's own sums do, which notice a rank that has left.
        mine = [] if self._team.rank else [token + 1 for token in draft]
        mine += [0] * (self._prices.most_tokens - len(mine))
        row = torch.tensor([mine], dtype=torch.float32, device=self._target.stack.layout.device)
        return [int(token) - 1 for token in self._target.call(ops.all_reduce, row, self._team)[0].tolist() if token]

    def _chances(self) -> list[float]:
        return list(accumulate((self._odds.rates[guess.grade] for guess in self._guesses), operator.mul))

    def _make_guesses(self, count: int) -> None:
        cursor = self._cursor = self._cursor or self._prefill()
        logits = self._catch_up(cursor)
        self._rules.load(self._state, torch.tensor([self._tokens], device="cpu"))
        while True:
            self._guesses.append(guess := self._guess(logits))
            is_last = len(self._guesses) == count or guess.token in self._rules.stops
            is_unsure = guess.confidence < self._helper.least_confidence
            if is_last or is_unsure or self._chances()[-1] * self._trust.rates[0] <= self._price:
                return
            logits = cursor.score([guess.token])
            cursor.move(1)

    def _guess(self, logits: Tensor) -> Guess:
        state = self._state
        if self._draws and (chances := distribution(logits, state)):
            token = draw(chances)
            state.seen[0, token] = True
            return Guess(token, max(chances.values()), chances)
        self._helper.binding.call(ops.sample, logits, state)
        token = int(state.tokens)
        return Guess(token, float(logits.softmax(-1)[0, token].nan_to_num()), None)

    def _catch_up(self, cursor: Cursor) -> Tensor:
        """Takes wrong guesses back and feeds what is new. Returns the last logits."""
        cursor.move(min(self._right, len(self._tokens) - 1) - cursor.position)
        while True:
            tokens = self._tokens[cursor.position : cursor.position + CATCH_UP]
            if len(tokens) > 2 and cursor.room() >= CATCH_UP:
                logits = cursor.score(tokens + [0] * (CATCH_UP - len(tokens)))
            else:
                logits = cursor.score(tokens := tokens[:2])
            cursor.move(len(tokens))
            if cursor.position == len(self._tokens):
                self._right = cursor.position
                return logits[len(tokens) - 1 : len(tokens)]

    def _prefill(self) -> Cursor:
        """All but the last token."""
        helper, binding = self._helper, self._helper.binding
        layout, memory = binding.stack.layout, None
        ids = torch.tensor([self._tokens[:-1]], dtype=torch.int64, device=layout.device)
        if helper.source is None:
            cache = DynamicCache()
            if ids.numel():
                backbone_of(helper.model)(input_ids=ids, use_cache=True, **{compat.CACHE: cache})
        else:
            source, both = helper.source.to(layout.device), seq2seq.new_cache(helper.model.config)
            mask = None if helper.source_mask is None else helper.source_mask.to(layout.device)
            helper.model(source, mask, decoder_input_ids=ids, use_cache=True, **{compat.CACHE: both})
            cache = both.self_attention_cache
            memory = memory_behind(binding, both, 1, read_mask(mask, source.shape, 0, layout.device))
        self._right = ids.numel()
        start = Continuation(KVCache.behind(cache, layout, 1, 1), None, memory, torch.tensor([self._right]))
        return Cursor(binding, helper.head, start, self._loans)


def _size(stack: Stack) -> int:
    """About the bits that a step reads, by figures that are the same on all ranks."""
    width = stack.embedding.tokens.shape[1]
    return (12 * width * len(stack.blocks) + stack.embedding.vocab) * width * weight_bits(stack)

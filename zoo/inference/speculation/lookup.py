"""Prompt lookup: guesses that the text goes on as it did after an earlier occurrence of its last tokens."""

from zoo.inference.speculation.drafts import Drafter, Odds, Prices

# The chance that a match of 1, 2, ... tokens goes on. Longer ones share the last.
PRIORS = (0.25, 0.45, 0.6, 0.7, 0.78, 0.83, 0.87, 0.9)
LONGEST = len(PRIORS)


class Lookup(Drafter):
    """It scores its guess for every token, checked or not, so it learns for free when drafts would pay again."""

    def __init__(self, tokens: list[int], ngram_size: int, prices: Prices) -> None:
        self._tokens, self._prices, self._odds = tokens, prices, Odds(PRIORS)
        self._sizes = range(1, min(ngram_size, LONGEST) + 1)
        self._ends: dict[tuple[int, ...], int] = {}  # the index after each n-gram's latest occurrence
        for size in self._sizes:
            ngrams = zip(*(tokens[start:] for start in range(size)), strict=False)
            self._ends.update(zip(ngrams, range(size, len(tokens) + 1), strict=True))
        self._source = 0  # the index of the guess
        self._matched = 0  # how many tokens before it are also the last ones, up to LONGEST

    def add(self, token: int) -> None:
        tokens = self._tokens
        if self._matched:
            is_right = tokens[self._source] == token
            self._odds.note(self._matched - 1, is_right)
            self._source, self._matched = self._source + 1, min(self._matched + 1, LONGEST) if is_right else 0
        tokens.append(token)
        for size in self._sizes[: len(tokens)]:
            ngram = tuple(tokens[-size:])
            end, self._ends[ngram] = self._ends.get(ngram, 0), len(tokens)
            if end and self._matched < LONGEST and (matched := self._match_before(end)) > self._matched:
                self._source, self._matched = end, matched

    def draft(self, wanted: int, room: int) -> list[int]:
        rates, prices = self._odds.rates, self._prices
        if not self._matched or rates[self._matched - 1] <= prices.token:
            return []
        count, chance, chances = min(wanted, prices.most_tokens), 1.0, []
        for matched in range(self._matched, self._matched + count):
            chance *= rates[min(matched, LONGEST) - 1]
            chances.append(chance)
        guesses = self._tokens[self._source : self._source + count]  # if these reach the end, the text is in a loop
        return prices.fit((guesses * count)[:count], chances, room)

    def _match_before(self, end: int) -> int:
        tokens, length, most = self._tokens, 1, min(end, LONGEST)
        while length < most and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return length

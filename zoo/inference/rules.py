"""Splits `generate`'s logits processors and stopping criteria into what the kernel does and what Python must."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from zoo import ops
from zoo.compat import loop

# In the order in which the kernel applies them.
NATIVE_ORDER = (
    hf.RepetitionPenaltyLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.MinPLogitsWarper,
)
FILTERS = {hf.TopKLogitsWarper: "top_k", hf.TopPLogitsWarper: "top_p", hf.MinPLogitsWarper: "min_p"}


@dataclass
class Rules:
    settings: ops.SampleSettings
    stops: set[int] = field(default_factory=set)
    pad: int | None = None  # None if nothing is padded: a finished row then runs on with the others
    min_length: int = 0  # stop tokens are banned below this length
    max_length: float = math.inf
    unpenalized: int | Tensor = 0  # the leading tokens of each row that the penalty ignores
    processors: Any = field(default_factory=hf.LogitsProcessorList)  # run in Python, before the kernel
    criteria: Any = field(default_factory=hf.StoppingCriteriaList)  # run in Python

    @property
    def certain_length(self) -> float:
        """A length that the sequences are sure to reach."""
        if self.criteria:
            return 0
        return min(self.min_length, self.max_length) if self.stops else self.max_length

    @property
    def fit_in_a_step(self) -> bool:
        """Whether no processor, and no user's code, has to run between two steps."""
        return not (self.processors or self.run_user_code)

    @property
    def run_user_code(self) -> bool:
        """Which may change the model, the tokens or the cache."""
        kinds = map(type, (*self.processors, *self.criteria))
        return any(
            k is hf.PrefixConstrainedLogitsProcessor or not k.__module__.startswith("transformers.") for k in kinds
        )

    def load(self, state: ops.SampleState, prompt: Tensor) -> None:
        vocab, device = len(state.stops), state.stops.device
        state.status.zero_()
        state.stops.zero_()[[token for token in self.stops if 0 <= token < vocab]] = True
        if self.settings.penalty != 1:
            prompt, skip = prompt.to(device), torch.as_tensor(self.unpenalized, device=device).view(-1, 1)
            counted = (torch.arange(prompt.shape[1], device=device) >= skip) & (prompt >= 0) & (prompt < vocab)
            state.seen.zero_()[counted.nonzero()[:, 0], prompt[counted]] = True
        pad = self.pad if self.pad is not None and 0 <= self.pad < vocab else 0
        state.configure(replace(self.settings, pad=pad, ban_stops=prompt.shape[1] < self.min_length))


def read_rules(processors: list[Any], criteria: list[Any], config: hf.GenerationConfig, prompt_length: int) -> Rules:
    rules = Rules(ops.SampleSettings(greedy=not config.do_sample))
    for criterion in criteria:
        if type(criterion) is hf.MaxLengthCriteria:
            rules.max_length = min(rules.max_length, criterion.max_length)
        elif type(criterion) is hf.EosTokenCriteria:
            rules.stops |= _token_set(criterion)
        else:
            rules.criteria.append(criterion)
    if any(hasattr(criterion, "eos_token_id") for criterion in criteria):
        pad = loop.pad_token(config)
        rules.pad = min(rules.stops, default=0) if pad is None else pad

    remaining = list(processors)
    if not (config.return_dict_in_generate and config.output_scores):  # the kernel keeps no processed scores
        for kind in reversed(NATIVE_ORDER):
            if remaining and type(remaining[-1]) is kind and _absorb(rules, remaining[-1], prompt_length):
                remaining.pop()
    rules.processors.extend(remaining)
    return rules


def _absorb(rules: Rules, processor: Any, prompt_length: int) -> bool:
    """Hands a processor's work to the kernel, if that would give the same result."""
    kind = type(processor)
    if kind is hf.RepetitionPenaltyLogitsProcessor:
        ignored = 0 if processor.prompt_ignore_length is None else processor.prompt_ignore_length
        if torch.as_tensor(ignored).max() > prompt_length:
            return False
        rules.settings, rules.unpenalized = replace(rules.settings, penalty=processor.penalty), ignored
    elif kind is hf.TemperatureLogitsWarper:
        rules.settings = replace(rules.settings, temperature=processor.temperature)
    elif kind in FILTERS:
        if processor.filter_value != -math.inf or getattr(processor, "min_tokens_to_keep", 1) != 1:
            return False
        rules.settings = replace(rules.settings, **{FILTERS[kind]: getattr(processor, FILTERS[kind])})
    elif _token_set(processor) != rules.stops:
        return False
    elif kind is hf.MinLengthLogitsProcessor:
        rules.min_length = max(rules.min_length, processor.min_length)
    else:
        rules.min_length = max(rules.min_length, processor.prompt_length_to_skip + processor.min_new_tokens)
    return True


def _token_set(holder: Any) -> set[int]:
    return set(holder.eos_token_id.flatten().tolist())

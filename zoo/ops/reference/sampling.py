"""The definition of `ops.sample`. The filters are transformers', in its order; tokens that tie share one fate."""

import math

import torch
from torch import Tensor

from zoo.ops.state import FINISHED, INVALID, RUNNING, SampleSettings, SampleState

LEAST_WEIGHT = math.exp(-87)  # float32 has no full precision below this


def sample(logits: Tensor, state: SampleState) -> None:
    settings, scores = state.settings, scores_of(logits, state)
    peak = scores.amax(-1)
    if settings.greedy:
        tokens, valid = scores.argmax(-1), ~peak.isnan()
    else:
        valid = peak.isfinite()
        tokens = draw(weights(torch.where(valid[:, None], scores, 0), settings), state.uniform)

    running = state.status == RUNNING
    picked = running & valid
    state.tokens.copy_(torch.where(picked, tokens, settings.pad))
    state.seen.scatter_(1, tokens[:, None], state.seen.gather(1, tokens[:, None]) | picked[:, None])
    state.status.masked_fill_(running & ~valid, INVALID).masked_fill_(picked & state.stops[tokens], FINISHED)


def scores_of(logits: Tensor, state: SampleState) -> Tensor:
    """After the repetition penalty and the ban on stop tokens."""
    settings, scores = state.settings, logits
    if settings.penalty != 1:
        penalized = torch.where(logits < 0, logits * settings.penalty, logits / settings.penalty)
        scores = torch.where(state.seen, penalized, logits)
    return scores.masked_fill(state.stops, -torch.inf) if settings.ban_stops else scores


def weights(scores: Tensor, settings: SampleSettings) -> Tensor:
    """Each token's chance, relative to the best token's."""
    weight = ((scores - scores.amax(-1, keepdim=True)) / settings.temperature).exp()
    if 0 < settings.top_k < scores.shape[-1]:
        weight = weight * (scores >= scores.topk(settings.top_k).values[:, -1:])
    if settings.top_p < 1:
        ranked, order = scores.sort(descending=True)
        mass = weight.gather(1, order).cumsum(-1)
        last = (mass < settings.top_p * mass[:, -1:]).sum(-1, keepdim=True)
        weight = weight * (scores >= ranked.gather(1, last))
    return weight * (weight >= max(settings.min_p, LEAST_WEIGHT))


def draw(weight: Tensor, uniform: Tensor) -> Tensor:
    mass = weight.cumsum(-1)
    target = uniform[:, None] * mass[:, -1:]
    return ((mass <= target) & (mass < mass[:, -1:])).sum(-1)

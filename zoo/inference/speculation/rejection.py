"""Speculative sampling: a guess drawn from q is kept with chance p / q, or else replaced from what p has over q.

The token then follows p exactly. It takes top-k, which leaves so few candidates that the host can weigh them.
"""

import torch
from torch import Tensor

from zoo import ops
from zoo.ops.reference.sampling import scores_of, weights

Distribution = dict[int, float]


def distribution(logits: Tensor, state: ops.SampleState) -> Distribution:
    """What `ops.sample` would draw one row's token from. Empty if it could not."""
    scores, settings = scores_of(logits, state)[0], state.settings
    best = scores.topk(min(settings.top_k, len(scores))).values
    if not best[0].isfinite():  # a NaN comes first
        return {}
    tokens = (scores >= best[-1]).nonzero()[:, 0]
    weight = weights(scores[None, tokens].cpu(), settings)[0].tolist()
    total = sum(weight)
    return {token: each / total for token, each in zip(tokens.tolist(), weight, strict=True) if each > 0}


def draw(chances: Distribution) -> int:
    """They need not add up to 1."""
    index = torch.multinomial(torch.tensor(list(chances.values()), dtype=torch.float64, device="cpu"), 1)
    return list(chances)[int(index)]


def keep_or_replace(guess: int, q: Distribution, p: Distribution) -> int:
    if float(torch.rand((), dtype=torch.float64, device="cpu")) * q[guess] < p.get(guess, 0):
        return guess
    excess = {token: chance - q.get(token, 0) for token, chance in p.items() if chance > q.get(token, 0)}
    return draw(excess or p)  # only rounding leaves none

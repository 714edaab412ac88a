"""The auxiliary loss of a mixture of experts, over the tokens of all data ranks.

It multiplies two means: how often each expert is chosen, and its probability. So the mean of the ranks' own losses is
not the batch's. Ranks add up their sums instead. No backward pass waits for another rank once it is under way, as
the ranks' losses may differ in what they use.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from zoo import compat
from zoo.compat import experts
from zoo.training.batches import Batch
from zoo.training.zero import Replicas

# Of the ranks' total: the weight of a loss that has none. Its tokens still count in the others' auxiliary loss.
LEAST_WEIGHT = 2.0**-40
Weighted = tuple[Tensor, float]


class Balance:
    def __init__(self, zero: Replicas) -> None:
        self._zero, self._ranks = zero, zero.layout.data
        self._models: list[Any] = list(filter(experts.has_balancing_loss, zero.model.modules()))
        self._models = self._models if self._ranks.size > 1 else []
        self._width = max((model.num_experts for model in self._models), default=0)

    def stand_in(self, part: Batch | None) -> Batch | None:
        """Collective. If all ranks have to run the model, one that has no micro-batch gets another's."""
        ranks = self._ranks
        if not self._models and self._zero.layout.sizes.ep == 1:
            return part
        is_wanted, lender = ranks.max([part is None, -1 if part is None else ranks.rank])
        if not is_wanted or lender < 0:
            return part
        lent = ranks.gather(compat.map_tensors(Tensor.cpu, dict(part)) if part and ranks.rank == lender else None)
        return part or lent[lender]

    def across_ranks(self, loss_of: Callable[[], Weighted], counts: bool = True) -> Weighted:
        """Collective. `loss_of` runs a micro-batch. If that only fills in, it `counts` for nothing."""
        turn = _Turn(self._zero, self._width, counts)
        with self._zero.telling_errors(), ExitStack() as stack:
            for model in self._models:
                forward = functools.wraps(model.forward)(functools.partial(turn.forward, model, model.forward))
                stack.enter_context(compat.shadowed(model, "forward", forward))  # PEFT would pass over a hook
            loss, weight = loss_of()
        return turn.finish(loss) if self._models else loss, weight


class _Turn:
    """One micro-batch on each rank."""

    def __init__(self, zero: Replicas, width: int, counts: bool) -> None:
        self._zero, self._ranks, self._width, self._counts = zero, zero.layout.data, width, counts
        self._is_used, self._gain = False, 1.0

    def forward(self, model: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        as_dict = kwargs.get("return_dict")
        as_dict = model.config.return_dict if as_dict is None else as_dict
        with experts.without_balancing_loss(model):
            output = original(*args, **kwargs | {"return_dict": True})
        if output.get("aux_loss") is not None and output.get("router_logits"):
            mask = inspect.signature(original).bind_partial(*args, **kwargs).arguments.get("attention_mask")
            output["aux_loss"] = aux_loss = self._aux_loss(model, output.router_logits, mask)
            if output.loss is not None:
                output["loss"] = output.loss + model.router_aux_loss_coef * aux_loss
        return output if as_dict else output.to_tuple()

    def finish(self, loss: Tensor) -> Tensor:
        while self._add_up([])[0]:  # another rank's loss_fn may call the model more often
            pass
        if self._is_used and isinstance(loss, Tensor) and loss.requires_grad:
            loss = loss.clone()
            loss.register_hook(self._weigh)
        return loss

    def _aux_loss(self, model: Any, router_logits: tuple[Tensor, ...], mask: Tensor | None) -> Tensor:
        chosen, likely, rows = experts.balancing_sums(router_logits, model.num_experts_per_tok, mask)
        own = torch.cat([rows[None], chosen, likely.detach()]) * self._counts
        totals = chosen.new_tensor(self._add_up(own.tolist())[1 : len(own) + 1])
        all_chosen, all_likely = totals[1:].chunk(2)
        if likely.requires_grad:
            likely.register_hook(lambda grad: grad * (self._gain * self._counts))
            all_likely = all_likely + (likely - likely.detach())
        return experts.balancing_loss(all_chosen, all_likely, totals[0].clamp_min(1))

    def _add_up(self, sums: list[float]) -> list[float]:
        """The number of ranks that brought sums, and then the totals."""
        self._zero.announce("the auxiliary loss")  # another rank may still be gathering weights
        totals = self._ranks.sum([bool(sums), *sums, *[0.0] * (2 * self._width + 1 - len(sums))])
        self._is_used |= bool(totals[0])
        return totals

    def _weigh(self, grad: Tensor) -> Tensor:
        """Begins the backward pass. This rank's tokens are in every rank's loss, so they take all those weights."""
        (total,) = self._ranks.sum([own := float(grad)])
        own = own or total * LEAST_WEIGHT * self._counts
        self._gain = total / own if own else 0.0
        return torch.full_like(grad, own)

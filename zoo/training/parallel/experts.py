"""Expert parallelism: each rank holds some of the experts, and tokens go to the ranks of those that they choose."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo import ops
from zoo.compat.experts import DOWN, GATE_UP
from zoo.compat.lora import is_adapter
from zoo.errors import InputError, UnsupportedError
from zoo.inject.match import decoders
from zoo.ops.training import Kernels
from zoo.ops.training.experts import in_order, mix_by, run_experts
from zoo.parallel import World, exchanges
from zoo.parallel.holdings import Holding
from zoo.parallel.split import Split, even_spans
from zoo.policies.reader import Reader
from zoo.training.fusion.state import Training
from zoo.training.zero.unison import mark_exchange


def plan_spread(model: nn.Module, size: int, holdings: dict[str, Holding]) -> list[nn.Module]:
    """Notes the cuts in `holdings`, and returns the modules that hold experts."""
    paths, counts = {module: path for path, module in model.named_modules()}, dict[nn.Module, int]()
    for match in decoders(model):
        names, reader = match.policy.weights.experts, Reader(match.backbone)
        for index in range(len(reader.find(match.policy.blocks)) if names else 0):
            if not names or not (block := reader.within(f"{match.policy.blocks}.{index}")).has_experts(names):
                continue
            if is_adapter(module := block.find(names.experts)):
                raise UnsupportedError(
                    f"ep_size cannot spread {paths[module]}, as the adapter on it needs all experts. "
                    "Put adapters on the attention only, or leave out ep_size."
                )
            if (count := len(block.experts(names).down)) < size:
                raise InputError(f"ep_size is {size}, but {paths[module]} has {count} experts. Use at most that.")
            counts[module] = count
    if len(set(counts.values())) > 1:
        found = " and ".join(map(str, sorted(set(counts.values()))))
        raise UnsupportedError(f"ep_size needs as many experts in each layer, but they have {found}. Leave it out.")
    if not counts:
        raise UnsupportedError(
            f"ep_size works on decoders with a mixture of experts that zoo fuses, such as Mixtral, and this "
            f"{type(model).__name__} has none. Leave it out."
        )
    for (module, count), name in itertools.product(counts.items(), (GATE_UP, DOWN)):
        holdings[f"{paths[module]}.{name}"].cuts["expert"] = expert_split(count, size)
    return list(counts)


def expert_split(count: int, size: int) -> Split:
    return Split(0, tuple((span,) for span in even_spans(count, size)))


def spread(modules: list[nn.Module], training: Training) -> None:
    """Collective. Once they hold this rank's experts."""
    ranks = training.layout.expert
    training.mix = Trade(ranks, ranks.gather(len(getattr(modules[0], DOWN))))
    for module in modules:
        module.register_forward_pre_hook(_RefuseCall(training))


class Trade:
    """Takes the place of `mix_experts`. A rank that receives no token makes the same exchanges, in both passes."""

    def __init__(self, ranks: World, held: list[int]) -> None:
        self._mesh, self._held = ranks.mesh(ranks.size), held  # the number of experts, by rank
        self._serials = itertools.count()

    def __call__(self, kernels: Kernels, x: Tensor, choices: Tensor, shares: Tensor, experts: ops.Experts) -> Tensor:
        return mix_by(partial(self._run, kernels, experts), sum(self._held), x, choices, shares)

    def _run(self, kernels: Kernels, experts: ops.Experts, rows: Tensor, counts: list[int]) -> Tensor:
        mesh, size, own = self._mesh, len(self._held), len(experts.down)
        edges = itertools.accumulate(self._held, initial=0)
        sent = [sum(counts[first:last]) for first, last in itertools.pairwise(edges)]
        coming = exchanges.all_to_all(torch.tensor(counts, device=rows.device), self._held, [own] * size, mesh)
        received = coming.view(size, own).sum(1).tolist()
        choices = (
            torch.arange(own, device=rows.device).repeat(size).repeat_interleave(coming, output_size=sum(received))
        )
        # ZeRO takes the mean over the holders of an expert, and each of those adds up the rows of `size` ranks.
        run = partial(run_experts, kernels, experts, divisor=size)
        results = in_order(run, own, exchanges.all_to_all(rows, sent, received, mesh), choices)
        return mark_exchange(exchanges.all_to_all(results, received, sent, mesh), next(self._serials))


class _RefuseCall:
    """The original code of the experts would take this rank's for all."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def __call__(self, module: nn.Module, args: Any) -> None:
        reasons = "".join(f" ({reason})" for reason in list(self._training.report.fallbacks)[-1:])
        self._training.announce(f"the model's original code{reasons}")  # or other ranks would wait for this one
        raise UnsupportedError(
            f"ep_size works in the fused blocks, and this call runs the model's original code{reasons}. "
            "Change that, or leave out ep_size."
        )

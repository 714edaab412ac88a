"""Cuts a decoder into stages. It goes by shapes alone, so it needs no weights and no ranks."""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass

from torch import nn
from transformers.pytorch_utils import Conv1D

from zoo.compat.lora import base_of
from zoo.errors import InputError, UnsupportedError
from zoo.inject.match import Match, decoders, join
from zoo.parallel.holdings import Holding
from zoo.policies.decoder import DecoderPolicy, count_blocks
from zoo.policies.reader import Reader
from zoo.training.config import Settings


@dataclass(frozen=True)
class Stages:
    """The first stage also embeds, and the last also has the final norm, the head and the loss."""

    blocks: tuple[range, ...]  # by stage
    ranks: int  # they take the stages in turn
    costs: tuple[int, ...]  # by stage: the multiplications that a token takes in the matrices of a forward pass
    width: int  # of the residual stream, which a stage hands on
    scores: tuple[int, ...]  # by block: how many its router gives a token; 0 without experts


def plan_stages(model: nn.Module, settings: Settings, holdings: dict[str, Holding]) -> Stages:
    """Notes in `holdings` which ranks hold each parameter."""
    match = _only_decoder(model)
    policy, reader = match.policy(match.backbone.config), Reader(match.backbone)
    blocks = [reader.within(f"{policy.blocks}.{index}") for index in range(count_blocks(policy, reader))]
    head = getattr(match.root.get_output_embeddings(), "weight", None)
    costs = (*(_cost(policy, block) for block in blocks), 0 if head is None else head.numel())
    edges = (0, *_choose_cuts(costs, settings), len(costs))
    out = base_of(blocks[0].find(policy.weights.attn_out))
    stages = Stages(
        blocks=tuple(range(first, min(last, len(blocks))) for first, last in itertools.pairwise(edges)),
        ranks=settings.sizes.pp,
        costs=tuple(sum(costs[first:last]) for first, last in itertools.pairwise(edges)),
        width=out.weight.shape[isinstance(out, Conv1D)],
        scores=tuple(_count_experts(policy, block) for block in blocks),
    )
    _note_holders(match, stages, holdings)
    return stages


@functools.lru_cache
def balanced_cuts(costs: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Into `count` runs, none empty, of which the costliest is as cheap as can be and the others are about even."""
    sums = (0, *itertools.accumulate(costs))
    enough = sums[-1] / count + max(costs)
    # For each number of costs that the runs so far cover: (the costliest, the sum of squares, where each starts).
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, ())}
    for _ in range(count):
        longer: dict[int, tuple[int, int, tuple[int, ...]]] = {}
        for first, (most, squares, starts) in best.items():
            for last in range(first + 1, len(sums)):
                if (cost := sums[last] - sums[first]) > enough:
                    break
                # In a tie the early stages get less, as they hold more micro-batches' activations.
                choice = max(most, cost), squares + cost**2, (*starts, first)
                longer[last] = min(choice, longer.get(last, choice))
        best = longer
    return best[len(costs)][2][1:]


def _only_decoder(model: nn.Module) -> Match:
    matches, name = decoders(model), type(model).__name__
    if len(matches) != 1:
        raise UnsupportedError(f"pp_size works on one decoder that has a policy, and this {name} has {len(matches)}.")
    if matches[0].nested:
        raise UnsupportedError(
            f"pp_size cannot cut the decoder within a {name}, whose own code embeds the input. "
            "Train the language model by itself, or use ZeRO."
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UnsupportedError("pp_size does not work with learned prompts or prefixes. Use LoRA, or use ZeRO.")
    return matches[0]


def _choose_cuts(costs: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    depth, count, cuts = len(costs) - 1, settings.sizes.pp * settings.pp_chunks, settings.pp_cuts
    asked = f"pp_size={settings.sizes.pp}" + (f" with pp_chunks={settings.pp_chunks}" if settings.pp_chunks > 1 else "")
    if count > depth:
        raise InputError(f"{asked} makes {count} stages, but this model has only {depth} blocks.")
    if cuts is None:
        return balanced_cuts(costs, count)
    if len(cuts) != count - 1 or list(cuts) != sorted(set(cuts)) or not 0 <= cuts[0] <= cuts[-1] <= depth:
        raise InputError(
            f"pp_cuts is {list(cuts)}, but {asked} needs {count - 1} rising block numbers from 0 to {depth}: where "
            f"each stage but the first starts. Without it zoo takes {list(balanced_cuts(costs, count))}."
        )
    return cuts


def _count_experts(policy: DecoderPolicy, block: Reader) -> int:
    names = policy.weights.experts
    return len(base_of(block.find(names.router)).weight) if names and block.has_experts(names) else 0


def _cost(policy: DecoderPolicy, block: Reader) -> int:
    def elements(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)

    if (names := policy.weights.experts) and (count := _count_experts(policy, block)):
        unused = count - base_of(block.find(names.router)).top_k
        return elements(block.module) - elements(block.find(names.experts)) * unused // count
    return elements(block.module)


def _note_holders(match: Match, stages: Stages, holdings: dict[str, Holding]) -> None:
    names, backbone = match.policy.stack, join(match.root_path, match.backbone_path)
    entry = filter(None, (names.tokens, names.project_in, names.positions, names.embed_norm))
    places = {match.root_path: stages.ranks - 1} | {join(backbone, path): 0 for path in entry}
    for stage, blocks in enumerate(stages.blocks):
        places |= {join(backbone, match.policy.blocks, str(index)): stage % stages.ranks for index in blocks}
    holders = defaultdict[int, set[int]](set)
    for name, holding in holdings.items():
        path = name
        while path and path not in places:
            path = path.rpartition(".")[0]
        # A module of the user's around the model may use its own weights before the blocks or after them.
        holders[id(holding)].update([places[path]] if path in places else range(stages.ranks))
    for holding in holdings.values():
        holding.stages = tuple(sorted(holders[id(holding)]))

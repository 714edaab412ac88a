"""What a rank holds of a model. It is read off the placement that `init_training` would make, on the meta device."""

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from torch import nn
from transformers import AutoConfig

from zoo.checkpoint.diffusion import FromDiffusersError
from zoo.checkpoint.empty import empty_model
from zoo.checkpoint.load import find_model, loading, model_class
from zoo.checkpoint.sliced import is_quantized
from zoo.containers.training import TrainingMixture
from zoo.errors import UnsupportedError
from zoo.inject.match import decoders, join
from zoo.parallel.holdings import Holding
from zoo.parallel.layout import Sizes
from zoo.parallel.split import head_spans
from zoo.planning.job import GB
from zoo.policies.description import Separate
from zoo.policies.training import TrainingStack
from zoo.training.config import read_settings
from zoo.training.parallel.fit import Fitter
from zoo.training.parallel.placement import Placement


@dataclass(frozen=True)
class Block:
    """On the fullest tensor and expert rank. Widths are numbers for each token."""

    weights: int  # without those of experts
    whole_weights: int  # those of them that every tensor rank holds
    expert_weights: int
    multiplied: float  # the weights that one token meets
    queries: int
    keys: int
    attending_queries: int  # on the fullest sequence rank, for all tokens
    attending_keys: int
    window: int  # 0 for none
    norms: int  # the float32 copies of the residual's width that are kept
    qkv_copies: int  # of queries and keys, beyond those that attention reads
    has_head_norms: bool
    features: int  # of the MLP, or of one expert
    is_gated: bool
    experts: int  # in all; 0 for an MLP
    top_k: int


@dataclass(frozen=True)
class Part:
    """What one pipeline rank holds."""

    index: int
    blocks: tuple[tuple[Block, int], ...]  # each kind, and how many there are
    outer_weights: int  # all that lie outside of the blocks
    embedding: int  # weights; 0 if another rank looks tokens up
    head: int  # likewise
    is_tied: bool

    @cached_property
    def weights(self) -> int:
        return self.outer_weights + sum(block.weights * count for block, count in self.blocks)

    @cached_property
    def expert_weights(self) -> int:
        return sum(block.expert_weights * count for block, count in self.blocks)

    @cached_property
    def largest_block(self) -> int:
        return max((block.weights + block.expert_weights for block, _ in self.blocks), default=0)

    @cached_property
    def depth(self) -> int:
        return sum(count for _, count in self.blocks)


class Shapes:
    """Of a decoder that trains fused. Raises UnsupportedError for any other model."""

    def __init__(self, model: Any) -> None:
        self.model, self.parameters = model, sum(weight.numel() for weight in model.parameters())
        if len(matches := decoders(model)) != 1 or matches[0].nested:
            raise self._refusal("is none")
        match, device = matches[0], next(model.parameters()).device
        try:
            self._stack = stack = TrainingStack(match.policy(match.backbone.config), match.backbone)
            self._containers: list[Any] = [stack.container(index, device) for index in range(len(stack.blocks))]
        except UnsupportedError as reason:
            raise self._refusal(f"is not fused: {reason}") from None
        self.fitter = Fitter(model, read_settings(None, {}, 1))
        names, prefix = {weight: name for name, weight in model.named_parameters()}, match.backbone_path
        self._in_blocks = [[names[weight] for weight in block.parameters()] for block in stack.blocks]
        self._outer = set(names.values()).difference(*self._in_blocks)
        self._table, head = f"{join(prefix, stack.policy.stack.tokens)}.weight", model.get_output_embeddings()
        self._head = None if head is None else names[head.weight]
        self.vocabulary = len(model.get_parameter(self._table))
        self.width: int = stack.policy.config.hidden_size
        table, offset = stack.policy.stack.positions, stack.policy.stack.position_offset
        self.position_limit = len(stack.reader.find(table).weight) - offset if table else None
        mixtures = (block.mlp for block in self._containers if isinstance(block.mlp, TrainingMixture))
        self.experts = max((len(mixture.experts.down) for mixture in mixtures), default=0)  # type: ignore[union-attr]
        # A hundred blocks are of one or two kinds. The first of each stands for all.
        kinds = [(type(block.mlp), block.attention.weights.scoring.window) for block in self._containers]
        self._firsts = list(map(kinds.index, kinds))
        self._block, self._count = cache(self._make_block), cache(self._make_count)
        self._ranks = cache(self._make_ranks)

    def parts(self, sizes: Sizes, chunks: int = 1) -> list[Part] | None:
        """By pipeline rank, without those that hold what an earlier one does. None if a size does not fit.

        Each dimension is placed alone, as a search meets few sizes in very many combinations.
        """
        if not all(map(self.fitter.takes, (Sizes(tp=sizes.tp), Sizes(ep=sizes.ep)))):
            return None
        within, parts = replace(sizes, pp=1), []
        for index, kinds, outer in self._ranks(sizes.pp, chunks):
            blocks: Any = tuple((self._block(first, within), count) for first, count in kinds)
            if not all(block for block, _ in blocks):
                return None
            counts = {name: self._count(name, sizes.tp, sizes.ep) for name in outer}
            embedding = counts[self._table] if index == 0 else 0
            head = counts[self._head] if self._head and index == sizes.pp - 1 else 0
            parts.append(Part(index, blocks, sum(counts.values()), embedding, head, self._head == self._table))
        return parts or None

    def _make_ranks(self, count: int, chunks: int) -> list[tuple[int, Any, Any]]:
        """Unlike pipeline ranks: the index, how many blocks of each kind, and the names of the other weights."""
        if count * chunks > len(self._firsts):
            return []
        if isinstance(placement := self.fitter.place(Sizes(pp=count), chunks), Exception):
            return []
        kinds, found = [Counter[int]() for _ in range(count)], dict[Any, int]()
        for first, names in zip(self._firsts, self._in_blocks, strict=True):
            kinds[placement.by_name[names[0]].stages[0]][first] += 1
        for index, held in enumerate(kinds):
            outer = frozenset(name for name in self._outer if index in placement.by_name[name].stages)
            found.setdefault((tuple(held.items()), outer, index == count - 1), index)
        return [(index, held, outer) for (held, outer, _), index in found.items()]

    def _holding(self, name: str, sizes: Sizes) -> Holding:
        placement = self.fitter.place(sizes)
        assert isinstance(placement, Placement)
        return placement.by_name[name]

    def _make_count(self, name: str, tp: int, ep: int) -> int:
        """The most that a tensor and expert rank holds of a parameter."""
        by_tensor, by_expert = self._holding(name, Sizes(tp=tp)), self._holding(name, Sizes(ep=ep))
        shape = by_tensor.shape
        for split in (*by_tensor.cuts.values(), *by_expert.cuts.values()):
            shape = max(split.part_shape(shape, rank) for rank in range(len(split.spans)))
        return math.prod(shape)

    def _make_block(self, index: int, sizes: Sizes) -> Block | None:
        """None if a sequence rank would be left without a head."""
        policy, container = self._stack.policy, self._containers[index]
        names, spec, mlp = policy.weights, policy.attention(self._stack.blocks[index]), container.mlp
        by_rank = _head_counts(spec.heads, spec.kv_heads, sizes.tp)
        if min(by_rank)[0] < sizes.sp:
            return None
        attending = max(_head_counts(*(heads := max(by_rank)), sizes.sp))
        counts = {name: self._count(name, sizes.tp, sizes.ep) for name in self._in_blocks[index]}
        whole = sum(count for name, count in counts.items() if not self._holding(name, Sizes(tp=sizes.tp)).cuts)
        stacked = [name for name in counts if self.model.get_parameter(name).ndim == 3]
        weights = sum(count for name, count in counts.items() if name not in stacked)
        if isinstance(mlp, TrainingMixture):
            experts, _, features = container.mlp.experts.down.shape
            top_k, is_gated = mlp.experts.top_k, True
        else:
            experts, top_k, features = 0, 0, mlp.weights.down.weight.shape[1]
            is_gated = mlp.weights.gate is not None or mlp.weights.is_packed
        features = -(-features // sizes.tp)
        norms = sum(map(bool, (names.attn_norm, names.mlp_norm, names.attn_out_norm, names.mlp_out_norm)))
        has_rope = spec.rope is not None and not (policy.stack.positions or spec.alibi_slopes)
        return Block(
            weights=weights,
            whole_weights=whole,
            expert_weights=sum(counts[name] for name in stacked),
            multiplied=weights + 3 * top_k * features * self.width,
            queries=heads[0] * spec.head_dim,
            keys=heads[1] * spec.head_dim,
            attending_queries=attending[0] * spec.head_dim,
            attending_keys=attending[1] * spec.head_dim,
            window=container.attention.weights.scoring.window,
            norms=1 if getattr(container, "parallel", False) else norms,
            qkv_copies=int(has_rope and not isinstance(names.qkv, Separate) and sizes.sp == 1),  # values keep it all
            has_head_norms=names.head_norms is not None,
            features=features,
            is_gated=is_gated,
            experts=experts,
            top_k=top_k,
        )

    def _refusal(self, why: str) -> UnsupportedError:
        return UnsupportedError(
            f"zoo plan knows the activations of fused decoders only, and this {type(self.model).__name__} {why}. "
            f"With Adam its {self.parameters / 1e6:,.1f}M parameters take {16 * self.parameters / GB:,.2f} GB, which "
            "zero_stage=3 divides by the ranks. Measure a step to learn the rest."
        )


def read_model(source: str, revision: str | None = None, trust_remote_code: bool = False) -> nn.Module:
    """From a hub name, a folder or a config file, on the meta device. Reads nothing but the config."""
    path = os.path.expanduser(source)
    if os.path.isfile(file := os.path.join(path, "config.json") if os.path.isdir(path) else path):
        with loading(path):
            config = AutoConfig.from_pretrained(file, trust_remote_code=trust_remote_code)
            found = path, config, model_class(config, trust_remote_code)
    else:
        try:
            found = find_model(source, revision, trust_remote_code)
        except FromDiffusersError:
            raise UnsupportedError(f"zoo plan knows decoders only, and {source} is from diffusers.") from None
    if is_quantized(found[1]):
        raise UnsupportedError(f"{source} is quantized, and cannot be trained. Plan for the original.")
    return empty_model(*found, revision, trust_remote_code)


def _head_counts(heads: int, kv_heads: int, size: int) -> list[tuple[int, int]]:
    return [(queries[1] - queries[0], keys[1] - keys[0]) for queries, keys in head_spans(heads, kv_heads, size)]

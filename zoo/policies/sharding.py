"""Which layers are split over the ranks, and how: from a policy's description, or from a plan in transformers' form."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zoo.compat.experts import DOWN
from zoo.errors import InputError, UnsupportedError
from zoo.parallel.layers import Role, splits_of
from zoo.parallel.split import ALIGNMENT, Span, Split, even_spans, head_spans
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import AttentionSpec, BlockWeights, Concatenated, Gated, Packed, Separate
from zoo.policies.reader import Reader

Spans = list[list[Span]]  # by rank


def _dim_of(layer: nn.Module, role: Role | None) -> int:
    """The one along which its weight is cut. A Conv1D's is transposed."""
    return int((role == "inputs") != isinstance(layer, Conv1D))


@dataclass
class ShardPlan:
    size: int
    layers: dict[nn.Module, tuple[Role, Split]] = field(default_factory=dict)  # the split is that of the weight
    # Layers between which the features may stay on their rank, if a probe agrees: an attention's, or an MLP's.
    chains: dict[str, list[nn.Module]] = field(default_factory=dict)

    def add(self, layer: Any, role: Role, spans: Spans) -> None:
        dim = _dim_of(layer, role)
        split = Split(dim, tuple(map(tuple, spans)))
        if split.length != layer.weight.shape[dim] or not all(a < b for own in spans for a, b in own):
            raise InputError(f"A weight of shape {tuple(layer.weight.shape)} does not split over {self.size} ranks.")
        self.layers[layer] = role, split

    def add_evenly(self, layer: Any, role: Role, unit: int = ALIGNMENT) -> None:
        count = layer.weight.shape[_dim_of(layer, role)]
        self.add(layer, role, [[span] for span in even_spans(count, self.size, unit)])

    def add_experts(self, experts: nn.Module) -> None:
        """Each rank has some features of every expert, so all have the same work whatever the rows choose."""
        if (count := getattr(experts, DOWN).shape[2]) < self.size:
            raise InputError(f"tp_size is {self.size}, but an expert has {count} features. Use at most that.")
        self.layers[experts] = "experts", Split(2, tuple((span,) for span in even_spans(count, self.size, ALIGNMENT)))

    def add_vocabulary(self, tokens: Any, head: Any) -> None:
        """Both or neither, as they may be tied."""
        is_table = isinstance(tokens, nn.Embedding) and tokens.max_norm is None and len(tokens.weight) >= self.size
        if is_table and (head is None or (isinstance(head, nn.Linear) and len(head.weight) == len(tokens.weight))):
            self.add_evenly(tokens, "table")
            if head is not None:
                self.add_evenly(head, "outputs")

    def parameters(self, model: nn.Module) -> dict[str, Split]:
        """By each name in the state dict. Raises UnsupportedError if something else holds a split one too."""
        found = {
            (layer, name): split for layer, how in self.layers.items() for name, split in splits_of(layer, *how).items()
        }
        by_id = {id(getattr(layer, name)): split for (layer, name), split in found.items()}
        splits = {}
        for path, module in model.named_modules(remove_duplicate=False):
            for name, parameter in module._parameters.items():
                if (split := by_id.get(id(parameter))) is not None:
                    splits[key := f"{path}.{name}".lstrip(".")] = split
                    if found.get((module, name), split) != split or ((module, name) not in found and name == "weight"):
                        raise UnsupportedError(f"{key} is tied to a weight that is split in another way")
        return splits


def add_policy(
    plan: ShardPlan, policy: DecoderPolicy, backbone: nn.Module, root: Any, reader_class: type[Reader] = Reader
) -> None:
    """Without `root`, the model that holds the head, the vocabulary stays whole."""
    size, reader, names = plan.size, reader_class(backbone), policy.weights
    for index in range(len(reader.find(policy.blocks))):
        block = reader.within(f"{policy.blocks}.{index}")

        def layer(path: str, block: Reader = block) -> nn.Module:
            block.linear(path)  # refuses an adapter, or a layer that is not plain
            return block.find(path)

        spec = policy.attention(block.module)
        if size > spec.heads:
            raise InputError(f"tp_size is {size}, but this model has {spec.heads} attention heads. Use at most that.")
        heads, dim = head_spans(spec.heads, spec.kv_heads, size), spec.head_dim
        queries, keys = ([[(own[part][0] * dim, own[part][1] * dim)] for own in heads] for part in (0, 1))
        if isinstance(names.qkv, Separate):
            for path, spans in ((names.qkv.query, queries), (names.qkv.key, keys), (names.qkv.value, keys)):
                plan.add(layer(path), "outputs", spans)
        elif isinstance(names.qkv, Concatenated):
            starts = spec.heads * dim, (spec.heads + spec.kv_heads) * dim
            joined = [
                [*q, *((at + a, at + b) for at in starts for a, b in k)] for q, k in zip(queries, keys, strict=True)
            ]
            plan.add(layer(names.qkv.path), "outputs", joined)
        else:
            plan.add(layer(names.qkv.path), "outputs", [_interleaved(spec, *own) for own in heads])
        plan.add(layer(names.attn_out), "inputs", queries)
        if names.experts and block.has_experts(names.experts):
            block.experts(names.experts)  # refuses an adapter too
            plan.add_experts(block.find(names.experts.experts))
        else:
            _add_mlp(plan, names, layer)
    if root is not None:
        plan.add_vocabulary(Reader(backbone).find(policy.stack.tokens), root.get_output_embeddings())


def _interleaved(spec: AttentionSpec, queries: Span, keys: Span) -> list[Span]:
    """Whole groups, or some of one group's queries with its key and value."""
    group, dim = spec.heads // spec.kv_heads, spec.head_dim
    start, stop = (kv_head * (group + 2) * dim for kv_head in keys)
    if queries == (keys[0] * group, keys[1] * group):
        return [(start, stop)]
    first, last = (start + (head - keys[0] * group) * dim for head in queries)
    return [(first, last), (stop - 2 * dim, stop)]


def _add_mlp(plan: ShardPlan, names: BlockWeights, layer: Callable[[str], nn.Module]) -> None:
    plan.add_evenly(down := layer(names.mlp_out), "inputs")
    split, mlp_in = plan.layers[down][1], names.mlp_in
    if isinstance(mlp_in, Packed):
        plan.add(layer(mlp_in.path), "outputs", list(map(list, split.twice(0).spans)))
        return
    for path in (mlp_in.gate, mlp_in.up) if isinstance(mlp_in, Gated) else (mlp_in,):
        plan.add_evenly(layer(path), "outputs")


def plan_by_styles(model: nn.Module, styles: dict[str, str] | None, size: int) -> ShardPlan:
    """`styles` map paths, with `*` for an index, to "colwise" or "rowwise". By default they are the config's."""
    plan, own = ShardPlan(size), _own_styles(model)
    if styles is None and not own:
        raise UnsupportedError(
            f"zoo has no policy for this {type(model).__name__}, and its config has no base_model_tp_plan. Pass "
            "tp_plan={'layers.*.mlp.up_proj': 'colwise', 'layers.*.mlp.down_proj': 'rowwise', ...}."
        )
    modules, config = dict(model.named_modules()), getattr(model, "config", None)
    heads = getattr(config, "num_attention_heads", None)
    head_dim = getattr(config, "head_dim", None) or (heads and getattr(config, "hidden_size", 0) // heads)
    chains = defaultdict(list)
    for pattern, style in (own if styles is None else styles).items():
        expression = re.compile(r"(.*\.)?" + re.escape(pattern).replace(r"\*", r"[^.]+"))
        paths = [path for path in modules if expression.fullmatch(path)]
        role: Role | None = "outputs" if "colwise" in style else "inputs" if "rowwise" in style else None
        layers = [path for path in paths if type(modules[path]) in (nn.Linear, Conv1D)] if role else []
        is_for_tables = bool(paths) and all(isinstance(modules[path], nn.Embedding) for path in paths)
        if styles is not None and not is_for_tables and (not paths or (layers != paths and "replicate" not in style)):
            raise InputError(
                f"tp_plan's entry {pattern!r}: {style!r} "
                + ("matches no module." if not paths else "is not 'colwise' or 'rowwise' on a plain linear layer.")
            )
        if styles is None and role and any(re.fullmatch(expression, name) for name, _ in model.named_parameters()):
            raise UnsupportedError(f"{pattern} is a bare parameter, as of experts, and zoo splits only linear layers.")
        for path in layers if role else ():
            layer: Any = modules[path]
            count = layer.weight.shape[_dim_of(layer, role)]
            # In whole heads where that could be what the features are. An MLP is none the worse for it.
            unit = head_dim if head_dim and count % (head_dim * size) == 0 else 1
            spans = [[(a * unit, b * unit)] for a, b in even_spans(count // unit, size)]
            plan.add(layer, role or "outputs", spans)
            # An attention or an MLP, in all blocks at once. A style with a suffix asks for whole features.
            chains[re.sub(r"\d+", "*", path.rpartition(".")[0])].append(
                (layer, style in ("colwise", "rowwise") and count % size == 0)
            )
    if not plan.layers:
        raise UnsupportedError(
            f"The plan names no linear layer of this {type(model).__name__}. Pass a tp_plan that does."
        )
    for path, members in chains.items():
        if all(may for _, may in members) and {plan.layers[layer][0] for layer, _ in members} == {"outputs", "inputs"}:
            plan.chains[path] = [layer for layer, _ in members]
    if isinstance(model, PreTrainedModel) and model.can_generate() and not model.config.is_encoder_decoder:
        plan.add_vocabulary(model.get_input_embeddings(), model.get_output_embeddings())
    return plan


def _own_styles(model: nn.Module) -> dict[str, str]:
    configs = (module.config for module in model.modules() if isinstance(module, PreTrainedModel))
    return {path: style for config in configs for path, style in (config.base_model_tp_plan or {}).items()}

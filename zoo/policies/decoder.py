"""The base of all decoder policies: it turns a description and a model into a fused stack."""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from zoo import compat, ops
from zoo.compat.lora import base_of
from zoo.containers import Container, Stack
from zoo.containers.parts import MLP, Attention, Embedding, Mixture, Rotary
from zoo.errors import UnsupportedError
from zoo.ops.quantized import memory_of
from zoo.parallel.layers import part_of
from zoo.parallel.split import head_spans
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Gated, Packed, StackSpec, StackWeights
from zoo.policies.reader import Reader


class DecoderPolicy:
    """Describes one architecture. Subclass it, and pass the subclass to `zoo.register_policy`.

    The backbone is the module that holds the embedding and the blocks, such as `LlamaModel`.
    """

    model_types: ClassVar[tuple[str, ...]]  # values of `config.model_type`
    container: ClassVar[type[Container]]
    blocks: ClassVar[str]  # the backbone's list of blocks
    weights: BlockWeights  # an instance may have its own, where they depend on the config
    stack: ClassVar[StackWeights]
    norms_add_one: ClassVar[bool] = False  # an RMSNorm multiplies by 1 + its weight
    dropouts: ClassVar[Dropouts | None] = None  # without it, training runs the original code
    output_class: ClassVar[type] = BaseModelOutputWithPast
    always_returns_cache: ClassVar[bool] = True  # a cache that was passed comes back even with use_cache=False
    embeds_token_types: ClassVar[bool] = False  # `token_type_ids` are looked up in the token table and added

    def __init__(self, config: Any) -> None:
        self.config = config

    def unsupported(self) -> str | None:
        """Why this config cannot be fused, if it cannot."""
        return None

    def untrainable(self, backbone: Any) -> str | None:
        """Why training cannot be fused although inference can, if it cannot."""
        return "its prompts may attend in both directions" if self.attends_ahead() else None

    def attends_ahead(self) -> bool:
        """Whether attention is causal only by its mask, as in PaliGemma. Then only steps of one token are fused."""
        return False

    def attention(self, block: Any) -> AttentionSpec:
        config, heads = self.config, self.config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5)

    def window(self, layer: int) -> int | None:
        """How many keys a query of this layer sees, or 0 for all. With None, a config that sets a window is refused."""
        return None

    def window_by_type(self, layer: int) -> int:
        """A `window` for the models that go by `config.layer_types`."""
        return self.config.sliding_window if self.config.layer_types[layer] == "sliding_attention" else 0

    def stack_spec(self, backbone: Any) -> StackSpec:
        return StackSpec()

    def restart_length(self) -> int | None:
        """The length past which the model's own `generate` drops its cache and computes it anew."""
        return None

    def container_options(self, block: Any) -> dict[str, Any]:
        """Keywords for the container, beyond its four parts."""
        return {}

    def default_positions(self, indices: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """The positions of the tokens at these `indices` of their sequences, when a call gives no `position_ids`."""
        return indices


def build_stack(policy: DecoderPolicy, backbone: nn.Module) -> Stack:
    """Raises UnsupportedError, having changed nothing, unless the policy accounts for the whole backbone."""
    reader, names = Reader(backbone), policy.stack
    count = count_blocks(policy, reader)
    tokens = reader.table(names.tokens)
    blocks = tuple(build_block(policy, reader.within(f"{policy.blocks}.{i}"), i, tokens.device) for i in range(count))
    if len({(block.attention.qkv.key.count, block.attention.head_dim) for block in blocks}) > 1:
        raise UnsupportedError("the blocks differ in their number or size of KV heads")

    embedding = replace(build_embedding(policy, reader, tokens), token_scale=reader.table_scale(names.tokens))
    rotary, spec = build_rotary(policy, reader, tokens.device), policy.stack_spec(backbone)
    if rotary is not None and 2 * rotary.frequencies(1).shape[1] > blocks[0].attention.head_dim:
        raise UnsupportedError("the rotary embedding is wider than a head")
    final_norm = read_norm(policy, reader, names.final_norm)
    project_out = reader.optional(reader.linear, names.project_out)
    check_parameters(backbone, reader.claimed, tokens)
    return Stack(embedding, rotary, blocks, final_norm, project_out, spec.logit_scale, spec.logit_cap)


def build_embedding(policy: DecoderPolicy, reader: Reader, tokens: torch.Tensor) -> Embedding:
    names, spec = policy.stack, policy.stack_spec(reader.module)
    return Embedding(
        tokens=tokens,
        project=reader.optional(reader.linear, names.project_in),
        positions=reader.optional(reader.table, names.positions),
        position_offset=names.position_offset,
        norm=read_norm(policy, reader, names.embed_norm),
        part=part_of(reader.find(names.tokens)),
        input_scale=spec.input_scale,
        max_positions=spec.max_positions,
    )


def build_rotary(policy: DecoderPolicy, reader: Reader, device: torch.device) -> Rotary | None:
    if (frequencies := policy.stack_spec(reader.module).frequencies) is not None:
        return Rotary({"": 1.0}, None, (lambda length: frequencies,), device)
    kinds = {policy.attention(block).rope for block in reader.find(policy.blocks)} if policy.stack.rotary else set()
    used = sorted(kind for kind in kinds if kind is not None)
    return reader.optional(reader.rotary, policy.stack.rotary, used, device) if used else None


def build_block(policy: DecoderPolicy, reader: Reader, layer: int, device: torch.device) -> Container:
    names = policy.weights
    for path, module in reader.module.named_modules():
        if getattr(module, "is_causal", True) is False and not policy.attends_ahead():
            raise UnsupportedError(f"{reader.prefix}{path} has causal attention turned off")
        if getattr(module, "layer_idx", None) not in (None, layer):
            raise UnsupportedError(f"{reader.prefix}{path} has layer_idx {module.layer_idx}; renumber the blocks")
    attention = _build_attention(policy, reader, layer, device)
    paths = {"attn_norm": names.attn_norm, "mlp_norm": names.mlp_norm}
    paths |= {name: path for name in ("attn_out_norm", "mlp_out_norm") if (path := getattr(names, name))}
    norms: dict[str, Any] = {name: read_norm(policy, reader, path) for name, path in paths.items()}
    mlp = build_mlp(names, reader, attention.team)
    return policy.container(attention=attention, mlp=mlp, **norms, **policy.container_options(reader.module))


def read_norm(policy: DecoderPolicy, reader: Reader, path: str | None) -> ops.Norm | None:
    return reader.optional(reader.norm, path, policy.norms_add_one)


def _build_attention(policy: DecoderPolicy, reader: Reader, layer: int, device: torch.device) -> Attention:
    names, whole = policy.weights, policy.attention(reader.module)
    team = part.team if (part := part_of(base_of(reader.find(names.attn_out)))) else None
    spec = whole.for_rank(team.rank, team.size) if team else whole
    scoring = ops.Scoring(
        scale=float(spec.scale),
        slopes=None if spec.alibi_slopes is None else _slopes(tuple(spec.alibi_slopes), device),
        window=policy.window(layer) or 0,
        average_when_blind=compat.attention_implementation(policy.config) == "eager",
        cap=float(spec.cap),
    )
    norms = None
    if names.head_norms:
        norms = _head_norms(whole, team, *(reader.norm(path, policy.norms_add_one) for path in names.head_norms))
    qkv, out = reader.qkv(names.qkv, spec), reader.linear(names.attn_out)
    return Attention(layer, spec.head_dim, qkv, scoring, out, team, spec.rope, spec.pairs_neighbours, norms)


def _head_norms(spec: AttentionSpec, team: ops.Team | None, query: ops.Norm, key: ops.Norm) -> ops.HeadNorms:
    dim = spec.head_dim
    if query.weight is None or key.weight is None or len(query.weight) == dim:
        return ops.HeadNorms(query, key)
    shares = 1 / len(query.weight), 1 / len(key.weight)
    if team is None:
        return ops.HeadNorms(query, key, shares)
    spans = head_spans(spec.heads, spec.kv_heads, team.size)
    (queries, keys), holders = spans[team.rank], sum(other == spans[team.rank][1] for _, other in spans)
    query = replace(query, weight=query.weight[queries[0] * dim : queries[1] * dim])
    key = replace(key, weight=key.weight[keys[0] * dim : keys[1] * dim])
    return ops.HeadNorms(query, key, (shares[0], shares[1] / holders))


def build_mlp(names: BlockWeights, reader: Reader, team: ops.Team | None) -> MLP | Mixture:
    if names.experts and reader.has_experts(names.experts):
        return Mixture(reader.router(names.experts.router), reader.experts(names.experts), team)
    if isinstance(names.mlp_in, Gated):
        up, gate = reader.linear(names.mlp_in.up), reader.linear(names.mlp_in.gate)
    else:
        up, gate = reader.linear(names.mlp_in if isinstance(names.mlp_in, str) else names.mlp_in.path), None
    activation, down = reader.activation(names.activation), reader.linear(names.mlp_out)
    return MLP(up, gate, activation, down, team, is_packed=isinstance(names.mlp_in, Packed))


@functools.cache
def _slopes(slopes: tuple[float, ...], device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(slopes, dtype=torch.float32, device=device)


def count_blocks(policy: DecoderPolicy, reader: Reader) -> int:
    """Raises UnsupportedError for a config that has no fused form."""
    if reason := policy.unsupported():
        raise UnsupportedError(reason)
    if getattr(policy.config, "is_causal", True) is False:
        raise UnsupportedError("the config turns causal attention off")
    if getattr(policy.config, "sliding_window", None) and policy.window(0) is None:
        raise UnsupportedError("the config sets a sliding window")
    if (implementation := compat.attention_implementation(policy.config)) not in compat.STANDARD_ATTENTION:
        raise UnsupportedError(f"the model uses the attention implementation {implementation!r}")
    count = len(reader.find(policy.blocks))
    if not 0 < count == policy.config.num_hidden_layers:
        raise UnsupportedError(f"the model has {count} blocks, but its config says {policy.config.num_hidden_layers}")
    return count


def check_parameters(backbone: nn.Module, claimed: set[int], tokens: torch.Tensor, wide: str | None = None) -> None:
    """In a float16 model, the layers at the path `wide` may be float32."""
    if tokens.dtype not in ops.DTYPES:
        raise UnsupportedError(f"the weights are {tokens.dtype}; zoo fuses float32, bfloat16 and float16")
    for name, parameter in backbone.named_parameters():
        if id(parameter) not in claimed:
            raise UnsupportedError(f"the policy does not know the parameter {name}")
        is_wide = wide and f".{wide}." in name and (tokens.dtype, parameter.dtype) == (torch.float16, torch.float32)
        if parameter.device != tokens.device or not (is_wide or parameter.dtype == tokens.dtype):
            raise UnsupportedError(f"{name} is {parameter.dtype} on {parameter.device}, unlike the embedding")
        if parameter.is_meta or not memory_of(parameter).untyped_storage().nbytes():
            raise UnsupportedError(f"{name} holds no data")

"""The base of all decoder policies: it turns a description and a model into a fused stack."""

import functools
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from zoo import compat, ops
from zoo.containers import Container, Stack
from zoo.containers.parts import MLP, Attention, Embedding
from zoo.errors import UnsupportedError
from zoo.parallel.layers import part_of
from zoo.policies.description import AttentionSpec, BlockWeights, Dropouts, Gated, StackWeights
from zoo.policies.reader import Reader


class DecoderPolicy:
    """Describes one architecture. Subclass it, and pass the subclass to `zoo.register_policy`.

    The backbone is the module that holds the embedding and the blocks, such as `LlamaModel`.
    """

    model_types: ClassVar[tuple[str, ...]]  # values of `config.model_type`
    container: ClassVar[type[Container]]
    blocks: ClassVar[str]  # the backbone's list of blocks
    weights: ClassVar[BlockWeights]
    stack: ClassVar[StackWeights]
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
        return None

    def attention(self, block: Any) -> AttentionSpec:
        config, heads = self.config, self.config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5)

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

    optional = reader.optional
    embedding = Embedding(
        tokens=tokens,
        project=optional(reader.linear, names.project_in),
        positions=optional(reader.table, names.positions),
        position_offset=names.position_offset,
        norm=optional(reader.norm, names.embed_norm),
        part=part_of(reader.find(names.tokens)),
    )
    rotary = optional(reader.rotary, names.rotary, blocks[0].attention.head_dim, tokens.device)
    final_norm, project_out = optional(reader.norm, names.final_norm), optional(reader.linear, names.project_out)
    _check_parameters(backbone, reader.claimed, tokens)
    return Stack(embedding, rotary, blocks, final_norm, project_out)


def build_block(policy: DecoderPolicy, reader: Reader, layer: int, device: torch.device) -> Container:
    names, spec = policy.weights, policy.attention(reader.module)
    for path, module in reader.module.named_modules():
        if getattr(module, "is_causal", True) is False:
            raise UnsupportedError(f"{reader.prefix}{path} has causal attention turned off")
        if getattr(module, "layer_idx", None) not in (None, layer):
            raise UnsupportedError(f"{reader.prefix}{path} has layer_idx {module.layer_idx}; renumber the blocks")
    part = part_of(reader.find(names.attn_out))
    team, spec = (None, spec) if part is None else (part.team, spec.for_rank(part.team.rank, part.team.size))
    slopes = spec.alibi_slopes
    scoring = ops.Scoring(
        scale=float(spec.scale),
        slopes=None if slopes is None else _slopes(tuple(slopes), device),
        average_when_blind=compat.attention_implementation(policy.config) == "eager",
    )
    if isinstance(names.mlp_in, Gated):
        up, gate = reader.linear(names.mlp_in.up), reader.linear(names.mlp_in.gate)
    else:
        up, gate = reader.linear(names.mlp_in), None
    return policy.container(
        attn_norm=reader.norm(names.attn_norm),
        attention=Attention(
            layer, spec.head_dim, reader.qkv(names.qkv, spec), scoring, reader.linear(names.attn_out), team
        ),
        mlp_norm=reader.norm(names.mlp_norm),
        mlp=MLP(up, gate, reader.activation(names.activation), reader.linear(names.mlp_out), team),
        **policy.container_options(reader.module),
    )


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
    if getattr(policy.config, "sliding_window", None):
        raise UnsupportedError("the config sets a sliding window")
    if (implementation := compat.attention_implementation(policy.config)) not in compat.STANDARD_ATTENTION:
        raise UnsupportedError(f"the model uses the attention implementation {implementation!r}")
    count = len(reader.find(policy.blocks))
    if not 0 < count == policy.config.num_hidden_layers:
        raise UnsupportedError(f"the model has {count} blocks, but its config says {policy.config.num_hidden_layers}")
    return count


def _check_parameters(backbone: nn.Module, claimed: set[int], tokens: torch.Tensor) -> None:
    if tokens.dtype not in ops.DTYPES:
        raise UnsupportedError(f"the weights are {tokens.dtype}; zoo fuses float32, bfloat16 and float16")
    for name, parameter in backbone.named_parameters():
        if id(parameter) not in claimed:
            raise UnsupportedError(f"the policy does not know the parameter {name}")
        if (parameter.dtype, parameter.device) != (tokens.dtype, tokens.device):
            raise UnsupportedError(f"{name} is {parameter.dtype} on {parameter.device}, unlike the embedding")
        if parameter.is_meta or not parameter.untyped_storage().nbytes():
            raise UnsupportedError(f"{name} holds no data")

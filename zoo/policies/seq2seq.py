"""The decoder of an encoder-decoder, for inference. Its encoder, and all of its training, go block by block."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from zoo import compat, ops
from zoo.containers import Container, Stack
from zoo.containers.parts import Attention
from zoo.containers.parts.attention import CrossAttention
from zoo.errors import UnsupportedError
from zoo.parallel.layers import part_of
from zoo.policies.decoder import DecoderPolicy, build_embedding, build_mlp, check_parameters, count_blocks, read_norm
from zoo.policies.description import Separate
from zoo.policies.reader import Reader


@dataclass(frozen=True, kw_only=True)
class CrossWeights:
    """Paths within one block."""

    norm: str
    qkv: Separate
    out: str


class Seq2SeqPolicy(DecoderPolicy):
    """The backbone is the decoder. Its norms are RMSNorms, and a learned bias by distance stands for positions."""

    cross: ClassVar[CrossWeights]
    bias_table: ClassVar[str]  # within the backbone: the embedding that all blocks share
    output_class = BaseModelOutputWithPastAndCrossAttentions

    def buckets(self, backbone: Any) -> Tensor:
        """The table's row for each distance, up to one from which it stays the same."""
        raise NotImplementedError

    def input_scale_of_head(self, model: Any) -> float:
        """What the model, as it stands, multiplies the decoder's output by before its head."""
        raise NotImplementedError

    def require_plain(self, block: Any, layer: int) -> None:
        """Raises UnsupportedError if the block was set up to do something else than its container does."""


def build_decoder(policy: Seq2SeqPolicy, backbone: nn.Module) -> Stack:
    """Raises UnsupportedError, having changed nothing, unless the policy accounts for the whole backbone."""
    reader = Reader(backbone)
    count, tokens = count_blocks(policy, reader), reader.table(policy.stack.tokens)
    if (implementation := compat.attention_implementation(policy.config)) not in ("eager", "sdpa"):
        raise UnsupportedError(f"the model uses the attention implementation {implementation!r}")
    with torch.inference_mode(False):
        buckets = policy.buckets(backbone).to(tokens.device, torch.int32)
    bias = ops.LearnedBias(reader.table(policy.bias_table), buckets)
    blocks = tuple(_build_block(policy, reader.within(f"{policy.blocks}.{i}"), i, bias) for i in range(count))
    if len({(block.attention.qkv.key.count, block.attention.head_dim) for block in blocks}) > 1:
        raise UnsupportedError("the blocks differ in their number or size of heads")
    embedding, norm = build_embedding(policy, reader, tokens), read_norm(policy, reader, policy.stack.final_norm)
    check_parameters(backbone, reader.claimed, tokens, policy.weights.mlp_out)
    return Stack(embedding, None, blocks, norm, None, policy.stack_spec(backbone).logit_scale)


def _build_block(policy: Seq2SeqPolicy, reader: Reader, layer: int, bias: ops.LearnedBias) -> Container:
    names, cross, spec = policy.weights, policy.cross, policy.attention(reader.module)  # of this rank's heads
    policy.require_plain(reader.module, layer)
    team = part.team if (part := part_of(reader.find(names.attn_out))) else None
    scoring = ops.Scoring(scale=float(spec.scale), average_when_blind=True)  # transformers' masks are finite here
    qkv, out = reader.qkv(names.qkv, spec), reader.linear(names.attn_out)
    query, key, value = (heads.linear for heads in reader.qkv(cross.qkv, spec).parts)
    parts: dict[str, Any] = {
        "attn_norm": read_norm(policy, reader, names.attn_norm),
        "attention": Attention(layer, spec.head_dim, qkv, replace(scoring, learned=bias), out, team),
        "cross_norm": read_norm(policy, reader, cross.norm),
        "cross_attention": CrossAttention(layer, query, key, value, scoring, reader.linear(cross.out), team),
        "mlp_norm": read_norm(policy, reader, names.mlp_norm),
        "mlp": build_mlp(names, reader, team),
    }
    return policy.container(**parts)

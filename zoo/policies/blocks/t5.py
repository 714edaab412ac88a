"""T5's blocks where there is no cache: the encoder's, and in training the decoder's too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat, ops
from zoo.compat.lora import base_of
from zoo.containers.blocks.encoder import Expansion, Update
from zoo.containers.blocks.t5 import BiasedAttention, FeedForward, T5BlockContainer
from zoo.errors import UnsupportedError
from zoo.parallel.split import Split
from zoo.policies.blocks.encoder import find, refuse_other_arguments, stock_attention
from zoo.policies.blocks.form import Form, Noise, Run
from zoo.policies.blocks.reader import BlockReader
from zoo.policies.blocks.sharding import Chain, randomness_of
from zoo.policies.sharding import ShardPlan

# The class of each of a block's layers, and its attention. An encoder has only the first.
ATTENTIONS = ("T5LayerSelfAttention", "SelfAttention"), ("T5LayerCrossAttention", "EncDecAttention")


@dataclass(frozen=True)
class BiasedChain(Chain):
    """Each rank also takes its heads' columns of the position bias."""

    table: nn.Module | None = None

    def add_to(self, plan: ShardPlan) -> bool:
        is_added = super().add_to(plan)
        if is_added and self.table is not None and self.heads:
            step, (_, split) = self.last.in_features // self.heads, plan.layers[self.last]
            plan.layers[self.table] = "outputs", Split(1, tuple(((a // step, b // step),) for ((a, b),) in split.spans))
        return is_added


class T5BlockForm(Form):
    block = "T5Block"
    is_reusable = True
    mixes_types = True

    def __init__(self, read: BlockReader) -> None:
        *layers, last = find(read.block, "layer")
        read.require(len(layers) == 1 + bool(read.block.is_decoder), "a block with other layers than T5's")
        self._attention = attention = find(layers[0], "SelfAttention")
        self._implementation = stock_attention(read, attention.config)
        own, *cross = (_read_attention(read, layer, *names) for layer, names in zip(layers, ATTENTIONS, strict=False))
        self.container = T5BlockContainer(own, next(iter(cross), None), _read_mlp(read, last))

    def forward(
        self,
        run: Run,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        encoder_decoder_position_bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if compat.is_collecting("attentions") or compat.is_collecting("cross_attentions"):
            raise UnsupportedError("attention weights were asked for")
        refuse_other_arguments(args, kwargs)
        x, attention, weight = run.checked(hidden_states, 3).contiguous(), self._attention, self._norm_weight
        dtype, (batch, tokens, width) = run.dtype if run.casts else weight.dtype, x.shape
        if width != len(weight) or not (run.casts or x.dtype in (dtype, torch.float32)):
            raise UnsupportedError(f"an input is {x.dtype} of shape {tuple(x.shape)}")
        if position_bias is None and attention.has_relative_attention_bias:
            position_bias = attention.compute_bias(tokens, tokens, x.device).contiguous()
        elif position_bias is None:
            position_bias = x.new_zeros(1, attention.n_heads, tokens, tokens, dtype=dtype)
        if attention_mask is None and attention.is_causal and self._implementation == "sdpa":
            attention_mask = x.new_ones(1, 1, tokens, tokens, dtype=torch.bool).tril()
        bias = self._masked(position_bias, attention_mask, dtype, (batch, attention.n_heads, tokens, tokens))
        if self.container.cross_attention is None or encoder_hidden_states is None:
            return self.container(run.ops, x, dtype, bias, None), position_bias, None

        source = Run(run.ops, dtype, run.casts).tokens(encoder_hidden_states, 3)
        if source.shape[::2] != (batch, width):
            raise UnsupportedError(f"the encoder's output has the shape {tuple(source.shape)}")
        scores, cross_bias = (batch, attention.n_heads, tokens, source.shape[1]), encoder_decoder_position_bias
        cross_bias = source.new_zeros(1, *scores[1:]) if cross_bias is None else cross_bias
        masked = self._masked(cross_bias, encoder_attention_mask, dtype, scores)
        return self.container(run.ops, x, dtype, bias, (source, masked)), position_bias, cross_bias

    @property
    def _norm_weight(self) -> Tensor:
        return self.container.attention.norm.weight

    def _masked(self, bias: Any, mask: Any, dtype: torch.dtype, scores: tuple[int, ...]) -> Tensor:
        for x in (bias,) if mask is None else (bias, mask):
            is_usual = type(x) is Tensor and x.ndim == 4 and x.device == self._norm_weight.device
            fits = is_usual and all(n in (1, full) for n, full in zip(x.shape, scores, strict=True))
            if not (fits and (x.is_floating_point() or (x is mask and self._implementation == "sdpa"))):
                raise UnsupportedError("a position bias or an attention mask is not in transformers' usual form")
        if mask is None:
            return bias
        # Finite, even once a kernel has scaled it: a query that sees no key gets the mean of the values.
        hidden = max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min) / 2
        return (bias + mask).clamp_min(hidden) if mask.is_floating_point() else torch.where(mask.bool(), bias, hidden)

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        attention = block.layer[0].SelfAttention
        inputs = {"hidden_states": noise(2, 7, attention.d_model)}
        # A block returns its biases, and the probe takes the gradient of all results.
        if not attention.has_relative_attention_bias:
            inputs["position_bias"] = noise(1, 1, 7, 7).requires_grad_()
        if block.is_decoder:
            inputs["encoder_hidden_states"] = noise(2, 5, attention.d_model)
            inputs["encoder_decoder_position_bias"] = noise(1, 1, 7, 5).requires_grad_()
        return inputs

    @classmethod
    def chains(cls, read: BlockReader) -> Sequence[Chain]:
        """Blocks hand the bias of their heads on, so all are split or none."""
        cls(read)
        *layers, last = read.block.layer
        mlp, chains = last.DenseReluDense, list[Chain]()
        for layer, (_, name) in zip(layers, ATTENTIONS, strict=False):
            x = find(layer, name)
            table = x.relative_attention_bias if x.has_relative_attention_bias else None
            counts = "n_heads", "inner_dim"
            chains.append(BiasedChain(x, (x.q, x.k, x.v), x.o, x.n_heads, counts=counts, dropper=x, table=table))
        first = [mlp.wi] if hasattr(mlp, "wi") else [mlp.wi_0, mlp.wi_1]
        chains.append(Chain(mlp, first, mlp.wo, dropper=mlp.dropout))
        for layer in (layer for chain in chains for layer in (*chain.first, chain.last)):
            if (kind := read.kind_of(layer)) != "Linear":
                raise UnsupportedError(f"A T5Block holds a {kind}, so it cannot be split. Merge or remove that first.")
        return chains


def _read_attention(read: BlockReader, layer: Any, kind: str, name: str) -> BiasedAttention:
    attention = read.bypass(find(read.bypass(layer, kind), name), "T5Attention")
    read.require(name == "SelfAttention" or not attention.is_causal, "causal cross-attention")
    read.require(name == "SelfAttention" or not attention.has_relative_attention_bias, "biased cross-attention")
    return BiasedAttention(
        norm=_read_norm(read, layer),
        qkv=tuple(read.linear(find(attention, path)) for path in "qkv"),
        head_dim=attention.key_value_proj_dim,
        scale=attention.scaling,
        dropout=attention.dropout if attention.training else 0.0,
        out=Update(read.linear(attention.o), read.dropout_rate(layer.dropout)),
        randomness=randomness_of(attention),
    )


def _read_mlp(read: BlockReader, layer: Any) -> FeedForward:
    norm = _read_norm(read, read.bypass(layer, "T5LayerFF"))
    mlp = read.bypass(find(layer, "DenseReluDense"), "T5DenseGatedActDense", "T5DenseActDense")
    first, up = (mlp.wi, None) if hasattr(mlp, "wi") else (mlp.wi_0, mlp.wi_1)
    types = [getattr(find(base_of(x), "weight"), "dtype", None) for x in (first, mlp.wo)]
    widens = types == [torch.float16, torch.float32]
    read.require(widens or (types[0] == types[1] and types[0] in ops.DTYPES), f"an MLP of {types[0]} and {types[1]}")
    return FeedForward(
        norm=norm,
        expansion=Expansion(read.linear(first), read.activation(mlp.act)),
        up=up and read.linear(up),
        dropout=read.dropout_rate(mlp.dropout),
        down=Update(read.linear(mlp.wo), read.dropout_rate(layer.dropout)),
        widens=widens,
        randomness=randomness_of(mlp.dropout),
    )


def _read_norm(read: BlockReader, layer: Any) -> ops.Norm:
    norm = read.bypass(find(layer, "layer_norm"), "T5LayerNorm")
    read.require(type(norm.weight) in (nn.Parameter, Tensor) and norm.weight.dtype in ops.DTYPES, "this norm's weight")
    read.weights.append(norm.weight)
    return ops.Norm("rms", norm.variance_epsilon, norm.weight)

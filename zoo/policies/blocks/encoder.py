"""The encoders of transformers. One form reads a layer of any of them, by a description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.containers.blocks.encoder import EncoderContainer, Expansion, SelfAttention, Update
from zoo.errors import UnsupportedError
from zoo.policies.blocks.form import BlockPolicy, Form, Noise, Run, refuse_extras
from zoo.policies.blocks.reader import BlockReader
from zoo.policies.blocks.sharding import Chain, randomness_of

# transformers hands these down to each layer, but acts on them elsewhere.
PASSING_KEYWORDS = compat.IDLE_KEYWORDS | {"output_hidden_states", "output_attentions", "return_dict", "use_cache"}
IGNORED_LABEL = -100
# Heads that read each sequence's first token and no other, by the end of their class's name.
POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")


@dataclass(frozen=True, kw_only=True)
class EncoderLayer:
    """Paths within a layer."""

    holders: Mapping[str, str]  # the class of each module that only holds other parts
    norms_first: bool
    attention: str  # the module that calls the attention function. The next three are its attributes
    head_dim: str
    scale: str = "scaling"
    weights_dropout: str  # a number
    qkv: tuple[str, str, str]
    attention_out: str
    attention_dropout: str | None = None
    attention_norm: str
    mlp_in: str
    activation: str
    mlp_out: str
    mlp_dropout: str | None = None
    mlp_norm: str


def find(module: Any, path: str) -> Any:
    """Quicker than `getattr`, which a module serves only after a failed look-up."""
    try:
        for name in path.split("."):
            module = module._modules[name] if name in module._modules else getattr(module, name)
    except AttributeError:
        raise UnsupportedError(f"the block has no {path}") from None
    return module


def stock_attention(read: BlockReader, config: Any) -> str:
    """The name of the attention implementation, which must be transformers' own eager or SDPA."""
    name, function = compat.attention_implementation(config), read.kind_of(compat.attention_function(config))
    is_stock = (name, function) in (("eager", "NoneType"), ("sdpa", "function"))
    read.require(is_stock, f"the attention implementation {name!r}")
    return name


def refuse_other_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    given = {name: value for name, value in kwargs.items() if value is not None and name not in PASSING_KEYWORDS}
    refuse_extras([value for value in args if value is not None], given)


class EncoderForm(Form):
    layer: ClassVar[EncoderLayer]
    is_reusable = True

    def __init__(self, read: BlockReader) -> None:
        block, layer = read.block, self.layer
        read.require(not vars(block).get("is_decoder"), "this layer as a decoder")
        for path, kind in layer.holders.items():
            read.bypass(find(block, path), kind)
        attention = self._attention = find(block, layer.attention)
        self._implementation = stock_attention(read, attention.config)
        self._width = attention.config.hidden_size

        def update(path: str, dropout: str | None) -> Update:
            return Update(read.linear(find(block, path)), read.dropout_rate(find(block, dropout)) if dropout else 0.0)

        self.container = EncoderContainer(
            attention=SelfAttention(
                qkv=tuple(read.linear(find(block, path)) for path in layer.qkv),
                head_dim=find(attention, layer.head_dim),
                scale=find(attention, layer.scale),
                dropout=find(attention, layer.weights_dropout) if attention.training else 0.0,
                randomness=randomness_of(attention),
            ),
            attention_out=update(layer.attention_out, layer.attention_dropout),
            attention_norm=read.layer_norm(find(block, layer.attention_norm)),
            mlp=Expansion(read.linear(find(block, layer.mlp_in)), read.activation(find(block, layer.activation))),
            mlp_out=update(layer.mlp_out, layer.mlp_dropout),
            mlp_norm=read.layer_norm(find(block, layer.mlp_norm)),
            norms_first=layer.norms_first,
        )

    def forward(
        self, run: Run, hidden_states: Tensor, attention_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if compat.is_collecting("attentions"):
            raise UnsupportedError("attention weights were asked for")
        causal = kwargs.pop("is_causal", None)
        causal = bool(self._attention.is_causal if causal is None else causal)
        refuse_other_arguments(args, kwargs)
        x = run.checked(hidden_states, 3).contiguous()
        if x.shape[2] != self._width:
            raise UnsupportedError(f"an input has the shape {tuple(x.shape)}")
        if run.packing is not None and run.packing.real.shape == x.shape[:2]:
            return self.container(run.ops, x, run.dtype, None, causal, run.packing)
        # A mask says all, and eager attention goes by nothing else.
        causal = causal and attention_mask is None and self._implementation == "sdpa"
        return self.container(run.ops, x, run.dtype, self._bias(attention_mask, x), causal, None)

    def _bias(self, mask: Any, x: Tensor) -> Tensor | None:
        if mask is None:
            return None
        batch, tokens, _ = x.shape
        fits = type(mask) is Tensor and mask.ndim == 4 and mask.device == x.device
        if fits and len(mask) in (1, batch) and mask.shape[2] in (1, tokens) and mask.shape[3] == tokens:
            if mask.dtype == torch.bool and self._implementation == "sdpa":
                return torch.where(mask, 0.0, -torch.inf)
            if mask.is_floating_point():
                return mask
        raise UnsupportedError("an attention mask is not in transformers' usual form")

    @classmethod
    def example(cls, block: Any, noise: Noise) -> dict[str, Any]:
        width = find(block, cls.layer.attention).config.hidden_size
        return {"hidden_states": noise(2, 7, width), "attention_mask": None}

    @classmethod
    def stacks(cls, block: Any) -> Sequence[Sequence[nn.Module]]:
        return [list(map(block.get_submodule, cls.layer.qkv))]

    @classmethod
    def chains(cls, read: BlockReader) -> Sequence[Chain]:
        if read.attempt(cls, read) is None:  # code that zoo does not know may need all the features
            return ()
        block, layer = read.block, cls.layer
        attention, qkv = find(block, layer.attention), [find(block, path) for path in layer.qkv]
        out, up, down = (find(block, path) for path in (layer.attention_out, layer.mlp_in, layer.mlp_out))
        heads = getattr(out, "in_features", 0) // find(attention, layer.head_dim)
        chains = Chain(block, qkv, out, heads, dropper=attention), Chain(block, [up], down)
        return [chain for chain in chains if all(read.kind_of(x) == "Linear" for x in (*chain.first, chain.last))]


class EncoderPolicy(BlockPolicy):
    splits = True


class TextEncoderPolicy(EncoderPolicy):
    """For models with BERT's arguments and task heads."""

    skips_padding = "forward"

    @staticmethod
    def refusal(model: Any) -> str | None:
        is_decoder = vars(model.config).get("is_decoder")
        return "it is set up as a decoder, and zoo fuses it only as an encoder" if is_decoder else None

    @staticmethod
    def read_tokens(model: Any, arguments: Mapping[str, Any], real: Tensor, masks_outputs: bool) -> Tensor | None:
        name, labels = type(model).__name__, arguments.get("labels")
        first = torch.arange(real.shape[1], device=real.device) == 0
        if name.endswith(POOLING_HEADS):
            return first
        if name.endswith("ForQuestionAnswering"):  # its softmax runs over all positions
            return None
        if labels is None:
            return first if masks_outputs else None
        if not (isinstance(labels, Tensor) and labels.numel() == real.numel()):
            return None
        return first | (labels.to(real.device).reshape(real.shape) != IGNORED_LABEL)

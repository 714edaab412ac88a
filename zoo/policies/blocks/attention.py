"""diffusers' `Attention`. zoo's runs in the place of the stock processors, and any other processor is kept."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from zoo.compat.lora import base_of
from zoo.containers.blocks import AttentionContainer, ImageAttentionContainer, channels_first
from zoo.errors import UnsupportedError
from zoo.policies.blocks.form import Form, Noise, Run, refuse_extras
from zoo.policies.blocks.reader import BlockReader
from zoo.policies.blocks.sharding import Chain

STOCK_PROCESSORS = ("AttnProcessor2_0", "AttnProcessor")
OTHER_PARTS = ("spatial_norm", "norm_cross", "norm_q", "norm_k", "added_kv_proj_dim")


def require_processor(read: BlockReader, attention: Any, *stock: str) -> str:
    if (kind := read.kind_of(attention.processor)) not in stock:
        raise UnsupportedError(f"the attention processor {kind} is kept")
    return kind


def read_attention(read: BlockReader, attention: Any) -> AttentionContainer:
    processor = require_processor(read, attention, *STOCK_PROCESSORS)
    for name in OTHER_PARTS:
        read.require(getattr(attention, name) is None, f"attention with {name}")
    read.require(attention.to_out is not None and attention.inner_dim == attention.inner_kv_dim, "this attention")
    head_dim, rest = divmod(getattr(base_of(attention.to_q), "out_features", attention.inner_dim), attention.heads)
    read.require(not rest, "heads that do not divide their projection")
    return AttentionContainer(
        query=read.linear(attention.to_q),
        key=read.linear(attention.to_k),
        value=read.linear(attention.to_v),
        out=read.linear(attention.to_out[0], after=attention.to_out[1]),
        head_dim=head_dim,
        scale=attention.scale if processor == "AttnProcessor" else head_dim**-0.5,
    )


def check_inputs(run: Run, x: Tensor, context: Any, mask: Any) -> None:
    """diffusers pads or repeats masks of other shapes, and broadcasts a context."""
    if context is not None and len(run.checked(context, 3)) != len(x):
        raise UnsupportedError("the prompt has another batch size than the sample")
    queries = x.shape[1:-1].numel()
    keys = queries if context is None else context.shape[1]
    if mask is not None and not (mask.is_floating_point() and mask.shape in [(len(x), n, keys) for n in (1, queries)]):
        raise UnsupportedError("an attention mask does not hold one float for each key")


def use_stock_processor(attention: Any) -> None:
    """A user's processor may count its calls, or need inputs that the probe lacks."""
    from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

    if type(attention.processor) is not AttnProcessor:
        attention.set_processor(AttnProcessor2_0())


def context_for(attention: Any, noise: Noise) -> Tensor | None:
    return noise(2, 3, attention.cross_attention_dim) if attention.is_cross_attention else None


class AttentionForm(Form):
    block = "Attention"

    def __init__(self, read: BlockReader) -> None:
        block, attention = read.block, read_attention(read, read.block)
        norm = None if block.group_norm is None else read.group_norm(block.group_norm)
        self.container = ImageAttentionContainer(
            norm, attention, block.residual_connection, block.rescale_output_factor
        )

    def forward(
        self,
        run: Run,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        kwargs.pop("temb", None)  # only a spatial norm reads it
        refuse_extras((), kwargs)
        is_image = run.checked(hidden_states, 3, 4).ndim == 4
        x = run.image(hidden_states) if is_image else run.tokens(hidden_states)
        check_inputs(run, x, encoder_hidden_states, attention_mask)
        out = self.container(run.ops, x, encoder_hidden_states, attention_mask)
        return channels_first(out) if is_image else out

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        x = noise(2, 7, block.query_dim) if block.group_norm is None else noise(2, block.query_dim, 3, 4)
        return {"hidden_states": x, "encoder_hidden_states": context_for(block, noise)}

    @staticmethod
    def simplify(copy: Any) -> None:
        use_stock_processor(copy)

    @staticmethod
    def stacks(block: Any) -> Sequence[Sequence[nn.Module]]:
        return [(block.to_k, block.to_v) if block.is_cross_attention else (block.to_q, block.to_k, block.to_v)]

    @staticmethod
    def chains(read: BlockReader) -> Sequence[Chain]:
        block = read.block
        if block.to_out is None or any(getattr(block, name) is not None for name in OTHER_PARTS):
            return ()
        first, last = (block.to_q, block.to_k, block.to_v), block.to_out[0]
        # Any other weights, such as an IP-Adapter's, are for all heads.
        others = (part for part in block.children() if part not in (*first, block.to_out, block.group_norm))
        is_plain = all(read.kind_of(layer) == "Linear" for layer in (*first, last))
        if not is_plain or block.inner_dim != block.inner_kv_dim or any(list(part.parameters()) for part in others):
            return ()
        return [Chain(block, first, last, block.heads, counts=("heads", "inner_dim", "inner_kv_dim"))]

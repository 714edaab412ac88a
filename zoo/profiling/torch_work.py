"""The work of a torch operator: the formulas of torch's FLOP counter, and those that it lacks."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from zoo.profiling.work import attention_flops

Formula = Callable[[Sequence[Any], Any], int]  # of the arguments and the result
PROJECTIONS = {"mm", "addmm", "addmm_", "convolution", "convolution_backward"}
SDPA_KERNELS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
    "attention_math_for_mps",
)


def _product(a: Tensor, b: Tensor) -> int:
    return 2 * a.numel() * (b.shape[-1] if b.ndim > 1 else 1)


def _grouped(args: Sequence[Any], out: Any) -> int:
    a, b = args[:2]
    return _product(a, b) // (len(a) if a.ndim > b.ndim else 1)


def _sdpa(args: Sequence[Any], out: Any, is_backward: bool = False) -> int:
    """torch's own counts the scores again in a backward pass, which would set it apart from eager attention."""
    query, key, value = args[is_backward:][:3]
    pairs = query.shape[:-1].numel() * key.shape[-2]
    return attention_flops(pairs, 1, query.shape[-1], value.shape[-1], is_backward)


def _flash(args: Sequence[Any], out: Any, is_backward: bool = False) -> int:
    """flash-attn's operators. The bounds of packed sequences are their only int32 arguments."""
    query, key = args[is_backward:][:2]
    if query.ndim == 4:
        pairs = query.shape[:2].numel() * key.shape[1]
    else:
        queries, keys, *_ = (x.diff().long() for x in args if isinstance(x, Tensor) and not x.is_floating_point())
        pairs = int((queries * keys).sum())
    return attention_flops(pairs, query.shape[-2], query.shape[-1], query.shape[-1], is_backward)


def _whole_layer(x: Tensor, width: int, others: Sequence[Any]) -> int:
    """The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer."""
    lengths = [len(sequence) for sequence in x.unbind()]
    weights = sum(weight.numel() for weight in others if isinstance(weight, Tensor) and weight.ndim == 2)
    return 2 * sum(lengths) * weights + attention_flops(sum(length**2 for length in lengths), 1, width, width)


def _recurrent(x: Tensor, weights: Sequence[Tensor], passes: int) -> int:
    return 2 * passes * x.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm"), lambda args, out: _product(*args[:2])),
    **dict.fromkeys(
        ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_"),
        lambda args, out: _product(*args[1:3]),
    ),
    **dict.fromkeys(("_grouped_mm", "grouped_mm_fallback"), _grouped),
    **{f"_scaled_dot_product_{name}": _sdpa for name in SDPA_KERNELS},
    **{f"_scaled_dot_product_{name}_backward": functools.partial(_sdpa, is_backward=True) for name in SDPA_KERNELS},
    **{
        f"_flash_attn{packed}_{way}": functools.partial(_flash, is_backward=way == "backward")
        for packed, way in itertools.product(("", "_varlen"), ("forward", "backward"))
    },
    "_native_multi_head_attention": lambda args, out: _whole_layer(args[0], args[3], args[5:9]),
    "_transformer_encoder_layer_fwd": lambda args, out: _whole_layer(args[0], args[1], args[3:18]),
    "mkldnn_rnn_layer": lambda args, out: _recurrent(args[0], args[1:3], 1),
    "mkldnn_rnn_layer_backward": lambda args, out: _recurrent(args[0], args[1:3], 2),
    "_cudnn_rnn": lambda args, out: _recurrent(args[0], args[1], 1),
    "_cudnn_rnn_backward": lambda args, out: _recurrent(args[0], args[1], 2),
}


def formula_for(operator: Any) -> Formula | None:
    packet = operator.overloadpacket
    if (formula := FORMULAS.get(packet.__name__)) is None and packet in flop_registry:
        return lambda args, out: flop_registry[packet](*args, out_val=out)
    return formula

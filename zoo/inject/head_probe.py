"""Finds out whether a step may make the logits itself, and so skip the model's own `forward`."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.containers import Stack
from zoo.inject.verify import own_hook
from zoo.ops.reference.attention import capped
from zoo.policies import DecoderPolicy
from zoo.policies.seq2seq import Seq2SeqPolicy


def head_is_plain(policy: DecoderPolicy, root: nn.Module, backbone: nn.Module, head: nn.Linear, stack: Stack) -> bool:
    """Whether the model's logits are `head(hidden state)`, with the stack's scale and cap and nothing more."""
    seen: list[Tensor] = []
    marker = torch.linspace(-1000, 1000, head.weight.shape[0]).to(head.weight).repeat(1, 2, 1)
    ids = marker.new_ones(1, 2, dtype=torch.long)
    if isinstance(policy, Seq2SeqPolicy):  # it scales what the head takes, and not what that gives
        inputs = {"decoder_input_ids": ids, "encoder_outputs": (marker.new_ones(1, 2, head.weight.shape[1]),)}
        input_scale, scale, cap = policy.input_scale_of_head(root), 1.0, 0.0
    else:
        inputs, input_scale, scale, cap = {"input_ids": ids}, 1.0, stack.logit_scale, stack.logit_cap

    def keep_hidden(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        seen.append(output[0] * input_scale)

    def replace_logits(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Tensor:
        seen.append(args[0])
        return marker.clone()

    with own_hook(backbone, keep_hidden), own_hook(head, replace_logits):
        logits = root(**inputs, use_cache=False, return_dict=True).logits
    expected = capped(marker.float() * scale, cap)
    rounding = 0 if (scale, cap) == (1, 0) else 4 * torch.finfo(marker.dtype).eps
    return len(seen) == 2 and torch.equal(*seen) and torch.allclose(logits.float(), expected, rounding, 0)

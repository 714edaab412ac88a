"""The checks of a decoder with cross-attention."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo import ops
from zoo.containers import Stack
from zoo.containers.parts import Context
from zoo.errors import UnsupportedError
from zoo.inject import verify
from zoo.inject.origin import has_method_from
from zoo.inject.swap import original_class
from zoo.inject.watch import helper_methods
from zoo.policies.seq2seq import Seq2SeqPolicy

SOURCE_TOKENS, SOURCE_PADDING = 6, 2


class _Prompted(nn.Module):
    """The decoder, as one that takes only tokens."""

    def __init__(self, backbone: nn.Module, blocks: str, **source: Tensor) -> None:
        super().__init__()
        self.add_module(blocks, backbone.get_submodule(blocks))
        self._call = functools.partial(original_class(backbone).forward, backbone, **source)

    def forward(self, **arguments: Any) -> Any:
        return self._call(**arguments)


@dataclass(frozen=True, kw_only=True)
class _PromptedStack(Stack):
    states: Tensor
    mask: Tensor

    def context(self, cache: ops.CacheView, *args: Any, **kwargs: Any) -> Context:
        memory = self.remember(self.states[: cache.batch], self.mask[: cache.batch])
        return Context(cache, {}, memory=memory.view(cache.tokens))


def require_own_helpers(backbone: nn.Module) -> None:
    """The probe's few tokens would miss a position bias that was changed for long distances."""
    for module in backbone.modules():
        for name in helper_methods(type(module)):
            if not has_method_from(module, name):
                raise UnsupportedError(f"the {name} of {type(module).__name__} is not the architecture's own")


def probe(policy: Any, backbone: nn.Module, stack: Stack, backend: ops.Backend) -> None:
    """The decoders' probe, with a made-up, padded output of the encoder."""
    table = stack.embedding.tokens
    shape, generator = (verify.BATCH, SOURCE_TOKENS, table.shape[1]), torch.Generator().manual_seed(0)
    states = (0.2 * torch.randn(shape, generator=generator, device="cpu")).to(table)
    mask = torch.ones(shape[:2], dtype=torch.bool, device=table.device)
    mask[-1, -SOURCE_PADDING:] = False
    original = _Prompted(backbone, policy.blocks, encoder_hidden_states=states, encoder_attention_mask=mask.long())
    fields = {name: getattr(stack, name) for name in Stack.__dataclass_fields__}
    verify.probe(policy, original, _PromptedStack(**fields, states=states, mask=mask), backend)


def head_is_plain(policy: Seq2SeqPolicy, root: nn.Module, backbone: nn.Module, head: nn.Linear) -> bool:
    """Whether the model's logits are the head's, of the decoder's output times the policy's scale."""
    seen: list[Tensor] = []
    marker = torch.linspace(-1000, 1000, head.weight.shape[0]).to(head.weight).repeat(1, 2, 1)

    def keep_hidden(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        seen.append(output[0] * policy.input_scale_of_head(root))

    def replace_logits(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Tensor:
        seen.append(args[0])
        return marker.clone()

    ids, states = marker.new_ones(1, 2, dtype=torch.long), marker.new_ones(1, 2, head.weight.shape[1])
    with verify.own_hook(backbone, keep_hidden), verify.own_hook(head, replace_logits):
        logits = root(encoder_outputs=(states,), decoder_input_ids=ids, use_cache=False, return_dict=True).logits
    return len(seen) == 2 and torch.equal(*seen) and torch.equal(logits, marker)

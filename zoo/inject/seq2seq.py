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

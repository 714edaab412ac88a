"""The masks that transformers prepares for a language model."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_masks_for_generate


def is_usual_mask(
    prepared: Any, padding: Tensor | None, config: Any, embeds: Tensor, cache: Any, positions: Any
) -> bool:
    """Whether a 4-D mask, or one for each type of layer, is what a decoder would itself make of `padding`."""
    usual = create_masks_for_generate(config, embeds, padding, cache, positions)
    if isinstance(usual, dict):
        masks = prepared if isinstance(prepared, dict) else dict.fromkeys(usual, prepared)
        return all(kind in masks and _are_equal(masks[kind], mask) for kind, mask in usual.items())
    return _are_equal(prepared, usual)


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and not a.requires_grad and torch.equal(a, b)
    return a is None and b is None

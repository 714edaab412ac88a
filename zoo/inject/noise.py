"""What the probes allow for the CPU kernels' rounding of activations, of which `exact_products` leaves 14 bits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zoo.ops.quantized import Quantized
from zoo.ops.quantized.codes import in_groups

USUAL_NOISE = 2e-4  # of what a block adds. Most of gpt2's and SmolLM2's show 1e-4
STEPS = 2**14  # up to a group's largest activation


def noise_of(module: nn.Module, backend: str) -> float:
    return USUAL_NOISE if backend == "cpu" and any(isinstance(x, Quantized) for x in module.parameters()) else 0.0


@contextmanager
def rounding_activations(copy: nn.Module) -> Iterator[None]:
    """Inside, the original code rounds as coarsely as the kernels, which shows how far a block amplifies that."""
    with ExitStack() as hooks:
        for module in copy.modules():
            if any(isinstance(x, Quantized) for x in module.parameters(recurse=False)):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, args: (*map(_rounded, args[:1]), *args[1:]))
                )
        yield


def _rounded(x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
        return x
    groups = in_groups(x.reshape(-1, x.shape[-1]))
    step = groups.abs().amax(2, keepdim=True).clamp_min(torch.finfo(groups.dtype).tiny * STEPS) / STEPS
    return ((groups / step).round() * step).flatten(1)[:, : x.shape[-1]].reshape(x.shape).to(x.dtype)

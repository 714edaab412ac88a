"""Compares a traced module's fused form with its original code."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from zoo.errors import KernelError
from zoo.inject.blocks.probe import GPU_TOLERANCE, TOLERANCE, Read, own_modes, seeded_noise
from zoo.inject.traced.forms import Form
from zoo.inject.traced.terms import bare_copy

ROUNDINGS = 3
WIDTH = 48  # for a norm without weights
SCALES = (1.0, 0.003, 8.0)  # of the rows. The small one shows eps

Fused = Callable[[Tensor, list[Tensor | None]], Tensor]


def probe(
    form: Form,
    module: nn.Module,
    fused: Fused,
    dtype: torch.dtype,
    device: torch.device,
    read: Read,
    gradients: bool,
) -> str | None:
    """Says how they differ, if they do."""
    weights: dict[str | None, Tensor] = {}

    def keep(path: str, weight: Tensor) -> Tensor:
        data = read(weight)
        weights[path] = data.to(device, dtype, copy=data.is_inference()).requires_grad_() if gradients else data
        return weights[path]

    with own_modes(device, gradients):
        copy, noise = bare_copy(module, keep), seeded_noise(dtype, dtype, device)
        used = [weights.get(path) for path in form.paths]
        inputs = (noise(1, len(SCALES), form.width(used) or WIDTH) + 0.5) * noise(1).new_tensor(SCALES)[:, None]
        for x in (inputs.requires_grad_(),) if gradients else (inputs, inputs[:, :1]):  # one row has other kernels
            expected = [copy.forward(x)]
            try:
                found = [fused(x, used)]
            except KernelError as failure:
                return f"a kernel failed ({failure})"
            if (found[0].dtype, found[0].shape) != (expected[0].dtype, expected[0].shape):
                return "the probe found that its fused form gives another type or shape"
            if gradients:
                leaves, seed = [x, *(weight for weight in used if weight is not None)], noise(*expected[0].shape)
                for results in (found, expected):
                    results.extend(torch.autograd.grad(results[0], leaves, seed))
            coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (x, *weights.values()))
            allowed = max(TOLERANCE if device.type == "cpu" else GPU_TOLERANCE, ROUNDINGS * coarsest)
            for ours, theirs in zip(found, expected, strict=True):
                size, error = theirs.float().norm(), torch.dist(ours.float(), theirs.float())
                if size.isfinite() and not error <= allowed * size:
                    return f"the probe found that its fused form is off by {error / size:.2g}"
    return None

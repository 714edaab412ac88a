"""Runs each CUDA kernel of training once beside its reference, as a card may compile it as no test has."""

import functools
import warnings

import torch
from torch import Tensor

from zoo import ops
from zoo.errors import KernelError, ZooWarning
from zoo.ops import training
from zoo.ops.training import Branch, Kernels, kernels_for

ROWS, WIDTH, VOCAB = 9, 64, 1000


def trusted_kernels(device: torch.device, dtype: torch.dtype, verify: bool) -> Kernels:
    kernels = kernels_for(ops.select_backend(device))
    if verify and kernels.name == "cuda" and (fault := _fault(kernels, device, dtype)):
        warnings.warn(f"Training on the slower reference back end: {fault}.", ZooWarning, stacklevel=3)
        return kernels_for(ops.REFERENCE)
    return kernels


@functools.cache
def _fault(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> str | None:
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            found = _results(kernels, device, dtype)
        except KernelError as error:
            return str(error)
        expected = _results(Kernels(), device, dtype)
    tolerance = max(1e-3, 8 * torch.finfo(dtype).eps)  # TF32 may be on
    for name, ours in found.items():
        if not torch.dist(ours.float(), expected[name].float()) <= tolerance * expected[name].float().norm():
            return f"the kernels gave a wrong result for {name}"
    return None


def _results(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def leaf(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") * scale).to(device).requires_grad_()

    x, gain, bias, head = leaves = leaf(ROWS, WIDTH), leaf(WIDTH), leaf(WIDTH), leaf(VOCAB, WIDTH, scale=0.1)
    norm, dropout = ops.Norm("rms", 1e-5, gain), training.Dropout(0.2, 1)
    total, normed = kernels.residual_norm(x, Branch(x.to(dtype), bias), dropout, norm, dtype)
    turned = kernels.rope(normed.view(ROWS, 2, -1), leaf(ROWS, WIDTH // 2).detach()).flatten(1)
    hidden = kernels.activate(Branch(turned, bias), Branch(normed), "silu")
    labels = torch.arange(ROWS, device=device)
    loss = training.linear_cross_entropy(kernels, hidden, ops.Linear(head), labels)
    grads = torch.autograd.grad(loss * 64, leaves)
    weight, grad, mean, square = (leaf(VOCAB).detach() for _ in range(4))
    step = training.AdamStep(0.5, (0.9, 0.99), 1e-8, 0.1, decoupled=True, grad_scale=0.5)
    kernels.adam([training.AdamTensor(weight, grad, mean, square.abs_(), 3)], step)
    results = {"the residual": total, "the norm": normed, "RoPE": turned, "SwiGLU": hidden, "the loss": loss}
    results |= {"Adam": weight, "the gradient norm": kernels.squares([grad, mean]).sum()}
    return {name: value.detach() for name, value in results.items()} | {f"gradient {i}": g for i, g in enumerate(grads)}

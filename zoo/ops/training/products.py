"""Projections. A weight is read in whatever type it is stored, and its gradient is made in that type."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.errors import InputError
from zoo.ops.training.operands import require_memory
from zoo.ops.training.reference import Kernels
from zoo.ops.weights import Linear


def project(kernels: Kernels, x: Tensor, linears: Sequence[Linear]) -> tuple[Tensor, ...]:
    """Each projection of `x`, in its type."""
    for linear in linears:
        require_memory(linear.weight)
        if linear.weight.shape[1:] != x.shape[-1:]:
            raise InputError(f"A projection of width {linear.weight.shape[1]} got an input of shape {tuple(x.shape)}.")
    x = x.contiguous()
    outs = Project.apply(kernels, x, *(tensor for linear in linears for tensor in (linear.weight, linear.bias)))
    # Filled only now: recomputation stops once the inputs are saved, and so skips a block's last product.
    with torch.no_grad():
        for linear, out in zip(linears, outs, strict=True):
            kernels.matmul(_rows(x), linear.weight.t(), _rows(out.data), x.dtype, linear.bias)
    return outs


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class Project(Function):
    """Takes weights and biases by turns, and returns outputs that are yet to be filled."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, *parameters: Any) -> Any:
        Project.remember(ctx, kernels, x, parameters[::2])
        return tuple(x.new_empty(*x.shape[:-1], len(weight)) for weight in parameters[::2])

    @staticmethod
    def remember(ctx: Any, kernels: Kernels, x: Tensor, weights: Sequence[Tensor]) -> None:
        ctx.kernels, ctx.shape = kernels, x.shape
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::2]) else None, *weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), (_, of_input, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        input_grad, results = None, list[Tensor | None]()
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            grad = _rows(grad)
            if of_input:
                input_grad = grad.new_empty(ctx.shape) if input_grad is None else input_grad
                ctx.kernels.matmul(grad, weight, _rows(input_grad), grad.dtype, add=index > 0)
            weight_grad = torch.empty_like(weight) if wanted[2 * index] else None
            if weight_grad is not None:
                ctx.kernels.matmul(grad.t(), _rows(x), weight_grad, grad.dtype)
            results += weight_grad, grad.sum(0) if wanted[2 * index + 1] else None
        return None, input_grad, *results

"""A mixture of experts in training: rows are sorted by expert, and each run goes through its expert's matrix."""

from typing import Any

from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.ops.reference.experts import sort_slots
from zoo.ops.training.operands import Branch, require_memory
from zoo.ops.training.reference import Kernels
from zoo.ops.weights import Experts


def mix_experts(kernels: Kernels, x: Tensor, choices: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """Each row's weighted sum, in float32. An expert that no row chose gets a gradient of zeros, so ranks agree."""
    slots, counts = sort_slots(choices, len(experts.down))
    places = slots.argsort()
    inputs = _Permute.apply(x[:, None].expand(-1, choices.shape[1], -1).flatten(0, 1), slots, places)
    gate, up = _ProjectRuns.apply(kernels, counts, inputs, experts.gate_up).chunk(2, 1)
    hidden = kernels.activate(Branch(up), Branch(gate), experts.activation)
    outputs = _Permute.apply(_ProjectRuns.apply(kernels, counts, hidden, experts.down), places, slots)
    return (outputs.unflatten(0, choices.shape) * shares[..., None]).sum(1)


class _Permute(Function):
    """The gradient of plain indexing would be added up row by row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _ProjectRuns(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, counts: list[int], x: Tensor, weights: Tensor) -> Tensor:
        require_memory(weights)
        ctx.kernels, ctx.counts = kernels, counts
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weights)
        return _multiply_runs(kernels, counts, x, weights.mT)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), counts, weight_grads = ctx.saved_tensors, ctx.counts, None
        if ctx.needs_input_grad[3]:
            weight_grads = weights.new_empty(weights.shape)
            for rows, grads, out in zip(x.split(counts), grad.split(counts), weight_grads, strict=True):
                ctx.kernels.matmul(grads.t(), rows, out, grad.dtype) if len(rows) else out.zero_()
        input_grad = _multiply_runs(ctx.kernels, counts, grad, weights) if ctx.needs_input_grad[2] else None
        return None, None, input_grad, weight_grads


def _multiply_runs(kernels: Kernels, counts: list[int], x: Tensor, matrices: Tensor) -> Tensor:
    out = x.new_empty(len(x), matrices.shape[2])
    for rows, matrix, products in zip(x.split(counts), matrices, out.split(counts), strict=True):
        if len(rows):
            kernels.matmul(rows, matrix, products, x.dtype)
    return out

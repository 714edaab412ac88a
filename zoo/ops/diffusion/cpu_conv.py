"""Convolutions and linear layers on the CPU kernel, which reads a channels-last weight where it lies."""

import itertools
import math
from ctypes import Structure
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from zoo.errors import InputError
from zoo.ops.abi import abi
from zoo.ops.cpu.memory import on_huge_pages
from zoo.ops.diffusion.operands import Conv
from zoo.ops.diffusion.reference import DiffusionOps
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.training.native import needs_grad, type_of
from zoo.ops.training.operands import require_memory
from zoo.ops.weights import Activation, Linear

if TYPE_CHECKING:
    from zoo.ops.diffusion.cpu import CpuOps

MIN_MIRRORED_PIXELS = 256  # for fewer, turning the weight round costs more than the kernel saves


def convolve(ops: "CpuOps", x: Tensor, conv: Conv, residual: Tensor | None) -> Tensor:
    shape = _result_shape(x, conv)
    _check(x, conv.weight, conv.bias, residual, shape)
    if _is_for_torch(ops.kernels, x, shape):
        with torch.autocast("cpu", enabled=False):
            return DiffusionOps.conv(ops, x, conv, residual)
    if needs_grad(x, conv.weight, conv.bias, residual):
        return _Convolve.apply(ops, conv, x, conv.weight, conv.bias, residual)
    return _convolve(ops, x, conv, residual, shape)


def multiply(
    ops: "CpuOps", x: Tensor, linear: Linear, residual: Tensor | None, activation: Activation = "none"
) -> Tensor:
    weight, bias = linear.weight, linear.bias
    if weight.ndim != 2 or weight.shape[1:] != x.shape[-1:]:
        raise InputError(f"A linear layer with a weight of {tuple(weight.shape)} got an input of {tuple(x.shape)}.")
    shape = (*x.shape[:-1], weight.shape[0])
    _check(x, weight, bias, residual, shape)
    is_for_torch, has_grad = _is_for_torch(ops.kernels, x, shape), needs_grad(x, weight, bias, residual)
    if activation != "none" and (is_for_torch or has_grad):
        return DiffusionOps.activated(ops, x, linear, activation)
    if is_for_torch:
        with torch.autocast("cpu", enabled=False):
            return DiffusionOps.linear(ops, x, linear, residual)
    if has_grad:
        return _Multiply.apply(ops, x, weight, bias, residual)
    return _multiply(ops, x, weight, bias, residual, activation)


def _result_shape(x: Tensor, conv: Conv) -> tuple[int, ...]:
    weight = conv.weight.shape
    if x.ndim != 4 or len(weight) != 4 or weight[1] != x.shape[3] or weight[2] != weight[3]:
        raise InputError(
            "Expected an image of [batch, height, width, channels] and a weight of [features, channels, size, size], "
            f"but they are {tuple(x.shape)} and {tuple(weight)}."
        )
    (batch, height, width, _), size, stride, padding = x.shape, weight[2], conv.stride, conv.padding
    if stride < 1 or min(padding) < 0 or (conv.doubles and (size, stride, *padding) != (3, 1, 1, 1)):
        after = " after an upsample" if conv.doubles else ""
        raise InputError(f"There is no convolution of size {size}, stride {stride} and padding {padding}{after}.")
    scale, margin = 2 if conv.doubles else 1, sum(padding) - size
    if min(height, width) < 1 or min(height, width) * scale + margin < 0:
        raise InputError(f"An image of {height} by {width} is too small for size {size} and padding {padding}.")
    return batch, (height * scale + margin) // stride + 1, (width * scale + margin) // stride + 1, weight[0]


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, shape: tuple[int, ...]) -> None:
    if not weight.numel():
        raise InputError(f"Expected a weight with features and channels, but it is {tuple(weight.shape)}.")
    if bias is not None and bias.shape != shape[-1:]:
        raise InputError(f"Expected a bias of {shape[-1:]}, but it is {tuple(bias.shape)}.")
    if residual is not None and residual.shape != shape:
        raise InputError(f"Expected a residual of {shape}, but it is {tuple(residual.shape)}.")
    for tensor in (x, weight, bias, residual):
        if tensor is not None:
            type_of(tensor)
            if not tensor.is_cpu:
                raise InputError(f"Expected every operand on the CPU, but one is on {tensor.device}.")
            if tensor.numel():
                require_memory(tensor)


def _is_for_torch(kernels: CpuKernels, x: Tensor, shape: tuple[int, ...]) -> bool:
    return kernels.backend.library_multiplies(math.prod(shape[:-1]), x.dtype)


def _convolve(ops: "CpuOps", x: Tensor, conv: Conv, residual: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    weight = conv.weight
    if weight.dtype != x.dtype or not weight.is_contiguous(memory_format=torch.channels_last):
        weight = on_huge_pages(x.new_empty(weight.permute(0, 2, 3, 1).shape)).copy_(weight.permute(0, 2, 3, 1))
    args = abi.ConvArgs(abi.OP_CONV, None, 0, *x.shape, None, shape[3], conv.weight.shape[2], conv.stride)
    args.padding, args.doubles, args.out_height, args.out_width = conv.padding[0], bool(conv.doubles), *shape[1:3]
    return _launch(ops, args, x, weight, conv.bias, residual, shape)


def _multiply(
    ops: "CpuOps",
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation = "none",
) -> Tensor:
    features, width = weight.shape
    args = abi.ConvArgs(abi.OP_CONV, None, 0, x.numel() // width, 1, 1, width, None, features, 1, 1, 0, 0, 1, 1)
    weight = weight if weight.dtype == x.dtype else weight.to(x.dtype)
    args.activation = getattr(abi, f"ACT_{activation.upper()}")
    return _launch(ops, args, x, weight.contiguous(), bias, residual, (*x.shape[:-1], features))


def _launch(
    ops: "CpuOps",
    args: Structure,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: tuple[int, ...],
) -> Tensor:
    """For checked operands, and a weight that is dense in the kernel's order."""
    x, out = x.contiguous(), on_huge_pages(x.new_empty(shape))
    args.input, args.dtype, args.weight, args.out = x.data_ptr(), type_of(x), weight.data_ptr(), out.data_ptr()
    if bias is not None:
        bias = bias.contiguous()
        args.bias, args.bias_dtype = bias.data_ptr(), type_of(bias)
    if residual is not None:
        residual = residual.contiguous()
        args.residual, args.residual_dtype = residual.data_ptr(), type_of(residual)
    if args.batch:
        ops.launch(args, x, weight, bias, residual, out)
    return out


def _added_grads(grad: Tensor, of_bias: bool, of_residual: bool) -> tuple[Tensor | None, Tensor | None]:
    """Autograd converts each to its tensor's type."""
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if of_bias else None
    return bias_grad, grad if of_residual else None


class _Multiply(Function):
    @staticmethod
    def forward(ctx: Any, ops: "CpuOps", x: Tensor, weight: Tensor, bias: Any, residual: Any) -> Tensor:
        ctx.kernels = ops.kernels
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return _multiply(ops, x, weight, bias, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, of_input, of_weight, *added) = ctx.saved_tensors, ctx.needs_input_grad
        features, width = weight.shape
        rows, input_grad, weight_grad = grad.reshape(-1, features), None, None
        with torch.autocast("cpu", enabled=False):
            if of_input:
                input_grad = grad.new_empty(*grad.shape[:-1], width)
                ctx.kernels.matmul(rows, weight, input_grad.view(-1, width), grad.dtype)
            if of_weight:
                weight_grad = torch.empty_like(weight)
                ctx.kernels.matmul(rows.t(), x.reshape(-1, width), weight_grad, grad.dtype)
        return None, input_grad, weight_grad, *_added_grads(grad, *added)


class _Convolve(Function):
    @staticmethod
    def forward(ctx: Any, ops: "CpuOps", conv: Conv, x: Tensor, weight: Tensor, bias: Any, residual: Any) -> Tensor:
        ctx.ops, ctx.settings, ctx.shape = ops, (conv.stride, conv.padding, conv.doubles), x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weight)
        return _convolve(ops, x, conv, residual, _result_shape(x, conv))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, _, of_input, of_weight, *added) = ctx.saved_tensors, ctx.needs_input_grad
        require_memory(weight)
        conv, grad = Conv(weight, None, *ctx.settings), grad.contiguous()
        with torch.autocast("cpu", enabled=False):
            input_grad = _input_grad(ctx.ops, grad, conv, ctx.shape) if of_input else None
            weight_grad = _weight_grad(ctx.ops.kernels, grad, x, conv) if of_weight else None
        return None, None, input_grad, weight_grad, *_added_grads(grad, *added)


def _input_grad(ops: "CpuOps", grad: Tensor, conv: Conv, shape: torch.Size) -> Tensor:
    (batch, height, width, channels), size, (before, after) = shape, conv.weight.shape[2], conv.padding
    rows, scale = grad.flatten(0, 2), 2 if conv.doubles else 1
    if conv.stride == 1 and max(before, after) < size and len(rows) >= MIN_MIRRORED_PIXELS:
        mirrored = Conv(conv.weight.transpose(0, 1).flip(2, 3), padding=(size - 1 - before, size - 1 - after))
        whole = _convolve(ops, grad, mirrored, None, _result_shape(grad, mirrored))
    else:
        sides = height * scale, width * scale
        padded = grad.new_zeros(batch, *(before + side + after for side in sides), channels, dtype=torch.float32)
        windows = _windows(padded, conv)
        parts = padded.new_empty(windows.shape)
        ops.kernels.matmul(rows, conv.weight.permute(0, 2, 3, 1).flatten(1), parts.flatten(3).flatten(0, 2), grad.dtype)
        for y, x in itertools.product(range(size), repeat=2):
            windows[:, :, :, y, x].add_(parts[:, :, :, y, x])
        whole = padded.narrow(1, before, sides[0]).narrow(2, before, sides[1]).contiguous()
    return whole.view(batch, height, 2, width, 2, channels).sum((2, 4)) if conv.doubles else whole


def _weight_grad(kernels: CpuKernels, grad: Tensor, x: Tensor, conv: Conv) -> Tensor:
    x = x.repeat_interleave(2, 1).repeat_interleave(2, 2) if conv.doubles else x
    windows = _windows(F.pad(x, (0, 0, *conv.padding, *conv.padding)), conv)
    found = on_huge_pages(conv.weight.new_empty(len(conv.weight), *windows.shape[3:]))
    kernels.matmul(grad.flatten(0, 2).t(), windows.contiguous().flatten(3).flatten(0, 2), found.flatten(1), grad.dtype)
    found = found.permute(0, 3, 1, 2)
    return found if found.stride() == conv.weight.stride() else torch.empty_like(conv.weight).copy_(found)


def _windows(padded: Tensor, conv: Conv) -> Tensor:
    """A view of what each pixel of the result reads: [batch, height, width, size, size, channels]."""
    size = conv.weight.shape[2]
    return padded.unfold(1, size, conv.stride).unfold(2, size, conv.stride).permute(0, 1, 2, 4, 5, 3)

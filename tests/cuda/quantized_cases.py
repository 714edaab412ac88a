"""Quantized operands for the cases in tests/ops. A coding is bits, first row and first column."""

import math
from unittest import mock

import torch

from tests.ops import kernel_cases as cases
from zoo import ops
from zoo.ops.quantized import GROUP, PANEL, Quantized


def unwritten(shape, bits, dtype):
    """Takes up no memory until it is written."""
    return Quantized.allocate(shape, bits, dtype, lambda size, dtype: torch.empty(size, dtype=dtype))


def random_codes(shape, dtype, device, bits, first_row=0, first_column=0):
    """Every code occurs, and scales have both signs. The rows and columns around the weight are random too."""
    size = -(-(first_row + math.prod(shape[:-1])) // PANEL), -(-(first_column + shape[-1]) // GROUP)
    words = torch.randint(256, (*size, bits, PANEL, 4), dtype=torch.uint8)
    scales = (torch.randn(*size, PANEL) * 2 ** (2 - bits) * shape[-1] ** -0.5).half()
    return Quantized(words.to(device), scales.to(device), shape, dtype, first_row, first_column)


def linears_coded(coding):
    def linear(make, features, width, bias):
        weight = random_codes((features, width), make.dtype, make.device, *coding)
        return ops.Linear(weight, make.randn(features) if bias else None)

    return mock.patch.object(cases.Maker, "linear", linear)


def check_exact_product(backend, device, dtype, coding, rows, width, features):
    """On small integers only float32 rounds, so one code that is off by one shows in any type."""
    weight, x = random_codes((features, width), dtype, device, *coding), torch.randint(-3, 4, (rows, width))
    x, residual = x.to(device, dtype), torch.randn(rows, features).to(device)
    with ops.using(backend):
        found = ops.linear(x, ops.Linear(weight), residual=residual)
    expected = x.double() @ weight.widened(torch.float64).t() + residual
    assert (found - expected).abs().max() <= 1e-6 * max(1, expected.abs().max())


def check_experts(backend, device, dtype, coding, rows, width, features, count, top_k):
    def run(make):
        shapes = (count, 2 * features, width), (count, width, features)
        weights = [random_codes(shape, dtype, make.device, *coding) for shape in shapes]
        x, scores, residual = (make.randn(rows, n, dtype=torch.float32) for n in (width, count, width))
        return [ops.experts(x, scores, ops.Experts(*weights, "silu", top_k, True), residual if rows > 1 else None)]

    cases.compare(backend, device, dtype, run)

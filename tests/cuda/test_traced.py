"""Traced norms and gated MLPs on the CUDA kernels."""

import copy

import torch
from torch import nn

import zoo
from tests.inject.test_traced import WIDTH, Norm, Packed, fuse
from tests.models import assert_close, widen


def test_inference_and_gradients(cuda):
    device = cuda.gpu.device
    plain, x = widen(nn.Sequential(Norm(), Packed(1))).to(device), torch.randn(2, 3, WIDTH, device=device)
    model, trained = fuse(plain, device=device), zoo.init_training(copy.deepcopy(plain), device=device).module
    for rows in (x, x[:1, :1]):
        assert_close(model(rows), plain(rows))
    for each in (plain, trained):
        each(x).square().sum().backward()
    for name in ("0.weight", "1.both.weight", "1.down.bias"):
        assert_close(trained.get_parameter(name).grad, plain.get_parameter(name).grad)
    for report in map(zoo.report, (model, trained)):
        assert (report.backend, len(report.fused), report.fallbacks) == ("cuda", 2, {})

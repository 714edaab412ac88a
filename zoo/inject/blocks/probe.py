"""Compares a block's container with its original code, on copies that hold the same weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.compat.lora import base_of
from zoo.errors import OutOfMemoryError
from zoo.inject.blocks.kinds import kind_of
from zoo.inject.noise import noise_of, rounding_activations
from zoo.inject.swap import original_class
from zoo.ops import DTYPES
from zoo.ops.diffusion import DiffusionOps
from zoo.ops.quantized import exact_products
from zoo.policies.blocks.form import Form, Run
from zoo.policies.blocks.reader import BlockReader

TOLERANCE = 1e-4  # of what the block adds to its input, in float32
GPU_TOLERANCE = 4e-3  # cuDNN rounds to TF32 by default
ROUNDINGS = 2  # of the result. Past that, the container may err up to twice as much as the original

Read = Callable[[Tensor], Tensor]  # gives a parameter's values, which may still lie in a file


def probe(
    form: type[Form],
    block: nn.Module,
    ops: DiffusionOps,
    dtype: torch.dtype,
    device: torch.device,
    read: Read,
    gradients: bool,
) -> str | None:
    """Says how they differ, if they do. Float32 shows a wrong equation, and a half type a wrong kernel."""

    def copy_in(wanted: torch.dtype) -> nn.Module:
        rows = slice(form.probed_rows) if form.probed_rows else ...
        return plain_copy(form, block, lambda weight: read(weight)[rows].to(device, dtype).to(wanted), gradients)

    def results(copy: nn.Module, wanted: torch.dtype, fused: bool) -> list[Tensor]:
        inputs = form.example(copy, noise := seeded_noise(dtype, wanted, device))
        first = next(iter(inputs.values())).requires_grad_(gradients)
        out = form(BlockReader(copy, kind_of)).forward(Run(ops, wanted, False), **inputs) if fused else copy(**inputs)
        outs = compat.tensors_in(out)
        if gradients:
            seeds = [noise(*x.shape) for x in outs]  # not the input again, of which a new norm has no gradient
            grads = torch.autograd.grad(outs, [first, *copy.parameters()], seeds, materialize_grads=True)
            outs += grads[0], torch.cat([first.new_zeros(1), *(grad.flatten() for grad in grads[1:])])
        return [x.detach().float() for x in (first, *outs)]

    try:
        with own_modes(device, gradients), exact_products():
            wide = copy_in(torch.float32)
            first, *expected = results(wide, torch.float32, fused=False)
            _, *found = results(wide, torch.float32, fused=True)
            tolerance, slack = TOLERANCE if device.type == "cpu" else GPU_TOLERANCE, [0.0] * len(expected)
            if noise_of(wide, ops.name):
                with rounding_activations(wide):
                    _, *rounded = results(wide, torch.float32, fused=False)
                slack = [2 * float(torch.dist(*pair)) for pair in zip(rounded, expected, strict=True)]
            if fault := _wide_fault(found, expected, first, tolerance, slack):
                return f"a fused {form.block} {fault}"
            if dtype != torch.float32:
                narrow = copy_in(dtype)
                errors = _errors(results(narrow, dtype, fused=True)[1:], expected)
                if not errors <= ROUNDINGS * torch.finfo(dtype).eps:
                    plain = _errors(results(narrow, dtype, fused=False)[1:], expected)
                    if plain < torch.inf and not errors <= 2 * plain:
                        return f"a fused {form.block} is off by {errors:.2g} in {dtype}, the original by {plain:.2g}"
    except (OutOfMemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the block may hold any code
        return f"a {form.block} could not be probed ({type(error).__name__}: {error})"
    return None


@contextmanager
def own_modes(device: torch.device, gradients: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), torch.autocast(device.type, enabled=False):
        yield


def seeded_noise(rounding: torch.dtype, dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(rounding).to(device, dtype)


def _wide_fault(
    found: list[Tensor], expected: list[Tensor], first: Tensor, tolerance: float, slack: list[float]
) -> str | None:
    for ours, theirs, more in zip(found, expected, slack, strict=True):
        if ours.shape != theirs.shape:
            return f"gives the shape {tuple(ours.shape)}, the original {tuple(theirs.shape)}"
        size = theirs.norm()
        added = min(size, torch.dist(theirs, first)) if theirs.shape == first.shape else size
        if size.isfinite() and not (error := torch.dist(ours, theirs)) <= tolerance * (added + size / 50) + more:
            return f"differs from the original by {error / size:.2g} of its result"
    return None


def _errors(found: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    return float(torch.stack([torch.dist(a, b) / b.norm().clamp_min(1e-30) for a, b in pairs]).max())


def plain_copy(form: type[Form], block: nn.Module, convert: Callable[[Tensor], Tensor], trains: bool) -> nn.Module:
    """In eval mode, and without adapters, hooks, patches or anything of zoo's."""

    def copy_of(module: Any) -> nn.Module:
        module = base_of(module)
        cls = original_class(module)
        copy = object.__new__(cls)
        own = {name: value for name, value in vars(module).items() if not name.startswith("_zoo")}
        vars(copy).update({name: value for name, value in own.items() if not callable(getattr(cls, name, None))})
        compat.detach_module(copy)
        copy._modules.update((name, copy_of(child)) for name, child in module._modules.items() if child is not None)
        return copy

    copy = copy_of(block).eval()
    form.simplify(copy)
    for module in copy.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.dtype in DTYPES:
                data = convert(weight)
                module._parameters[name] = nn.Parameter(data.clone() if data.is_inference() else data, trains)
    return copy

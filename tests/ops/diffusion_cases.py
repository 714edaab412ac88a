"""Random arguments for the diffusion ops, and a comparison of their results and gradients with float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.ops.kernel_cases import assert_matches, dtypes
from zoo.errors import InputError
from zoo.ops.diffusion import DiffusionOps, GroupNorm
from zoo.ops.diffusion.hashing import CHUNK_BYTES
from zoo.ops.training import Branch, Kernels

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
REFERENCE = DiffusionOps(Kernels())
flags, optional_dtypes = st.booleans(), st.none() | dtypes


def randn(dtype, *shape, scale=1.0, mean=0.0):
    return None if dtype is None else (torch.randn(shape) * scale + mean).to(dtype)


def compare(device, run, exact, tensors, frozen=()):
    """Of run(*tensors) and exact(*tensors in float64). The first tensor's type is the result's."""

    def leaves(**to):
        return [
            x if x is None else x.to(**to, copy=True).requires_grad_(i not in frozen) for i, x in enumerate(tensors)
        ]

    ours, theirs, dtype = leaves(device=device), leaves(dtype=torch.float64), tensors[0].dtype
    found, expected = run(*ours), exact(*theirs)
    assert found.is_contiguous()
    assert_matches(found.detach(), expected.detach().to(dtype), dtype)
    with torch.no_grad():
        assert torch.equal(run(*ours), found)
    if expected.requires_grad:
        grad = randn(dtype, *found.shape)
        found.backward(grad.to(device)), expected.backward(grad.double())
    for given, one, other in zip(tensors, ours, theirs, strict=True):
        assert given is None or torch.equal(one.cpu(), given), "an input was written to"
        if given is not None and one.requires_grad:
            coarsest = max(dtype, given.dtype, key=lambda x: torch.finfo(x).eps)
            assert_matches(one.grad, other.grad.to(given.dtype), coarsest)


def exact_group_norm(x, bias, shift, weight, norm_bias, groups, silu):
    y = x.flatten(1, -2) + (0 if bias is None else bias) + (0 if shift is None else shift[:, None])
    y = y.unflatten(2, (groups, -1))
    y = y - y.mean((1, 3), keepdim=True)
    y = (y * (y.square().mean((1, 3), keepdim=True) + 1e-5).rsqrt()).view(x.shape)
    y = y * (1 if weight is None else weight) + (0 if norm_bias is None else norm_bias)
    return F.silu(y) if silu else y


def compare_group_norm(ops, device, tensors, groups, silu, frozen=()):
    def run(x, bias, shift, *weights):
        shift = shift if shift is None else F.pad(shift, (1, 2))[:, 1:-2]  # as when all shifts are one product
        return ops.group_norm(Branch(x, bias), GroupNorm(groups, 1e-5, *weights), shift, silu)

    compare(device, run, lambda *exact: exact_group_norm(*exact, groups, silu), tensors, frozen)


group_norm = {
    "dtype": dtypes,
    "batch": st.integers(1, 3),
    "pixels": st.sampled_from([3, 8, 16, 37, 65, 203]),
    "groups": st.sampled_from([1, 3, 4, 8]),
    "size": st.sampled_from([2, 3, 10, 30, 67]),  # alone in its group, a channel's shift has no gradient but rounding
    "types": st.tuples(*[optional_dtypes] * 4),
    "silu": flags,
    "frozen": st.sets(st.integers(0, 4)),
}


def check_group_norm(ops, device, dtype, batch, pixels, groups, size, types, silu, frozen=()):
    channels = groups * size
    shapes = [(channels,), (batch, channels), (channels,), (channels,)]
    others = [randn(one, *shape) for one, shape in zip(types, shapes, strict=True)]
    compare_group_norm(ops, device, [randn(dtype, batch, 1, pixels, channels, mean=0.5), *others], groups, silu, frozen)


HARD_INPUTS = {
    "a large mean": lambda shape: (randn(F32, *shape, scale=0.1, mean=1e4), randn(F32, shape[-1], scale=0.1)),
    "a large bias": lambda shape: (randn(F32, *shape, scale=0.1), randn(F32, shape[-1], scale=0.1, mean=1e4)),
    "large halves": lambda shape: (randn(F16, *shape, scale=3e3, mean=4e4), randn(F32, shape[-1], mean=4e4)),
    "a pixel apart": lambda shape: (randn(F32, *shape).index_fill(1, torch.tensor(shape[1] * 3 // 7), 300), None),
    "a first pixel apart": lambda shape: (randn(F32, *shape).index_fill(1, torch.tensor(0), 300), None),
}


def check_hard_input(ops, device, name, pixels):
    tensors = [*HARD_INPUTS[name]((1, pixels, 8)), None, randn(F32, 8), randn(F32, 8)]
    compare_group_norm(ops, device, tensors, 2, True)


def check_values_that_are_not_finite(ops, device):
    for bad, pixel in ((torch.inf, 0), (torch.inf, 69), (torch.nan, 33)):
        x = torch.randn(2, 70, 8, device=device)
        x[1, pixel, 5] = bad
        finite = ops.group_norm(Branch(x), GroupNorm(2, 1e-5), silu=True).isfinite().view(2, 70, 2, 4)
        assert finite[0].all() and finite[1, :, 0].all() and not finite[1, :, 1].any()


bias_residual = {
    "dtype": dtypes,
    "rows": st.sampled_from([1, 5, 67]),
    "width": st.sampled_from([1, 3, 8, 40, 131]),
    "bias": optional_dtypes,
    "residual": optional_dtypes,
    "dense": flags,
    "frozen": st.sets(st.integers(0, 2)),
}


def check_bias_residual(ops, device, dtype, rows, width, bias, residual, dense, frozen=()):
    def run(product, bias, residual):
        residual = residual if dense or residual is None else residual.mT.contiguous().mT
        return ops.bias_residual(Branch(product, bias), residual)

    tensors = [randn(dtype, 2, rows, width), randn(bias, width), randn(residual, 2, rows, width)]
    compare(device, run, lambda *terms: sum(x for x in terms if x is not None), tensors, frozen)


fingerprint = {
    "sizes": st.lists(st.sampled_from([0, 1, 3, 17, 64, 1001, CHUNK_BYTES, 2 * CHUNK_BYTES + 70]), max_size=5),
    "offset": st.sampled_from([0, 0, 1, 2, 4]),
}


def check_fingerprint(ops, device, sizes, offset):
    tensors = [torch.randint(256, (size + offset,), dtype=torch.uint8) for size in sizes]
    found = ops.fingerprint([x.to(device)[offset:] for x in tensors])
    assert found.dtype == torch.int64
    assert torch.equal(found.cpu(), REFERENCE.fingerprint([x[offset:] for x in tensors]))


def check_every_edit_shows(ops, device):
    weight = torch.nn.Parameter(torch.randn(128, 512, device=device).to(BF16))  # two chunks
    small, seen = torch.zeros(9, dtype=torch.uint8, device=device), set()
    others = [torch.tensor(1.5, dtype=torch.float64, device=device), torch.ones(3, dtype=torch.bool, device=device)]

    def is_new(*tensors):
        found = tuple(ops.fingerprint(tensors).tolist())
        return found not in seen and not seen.add(found)

    assert is_new(weight, small, *others) and not is_new(weight.clone(), small.clone(), *others)
    assert not is_new(weight.t().contiguous().t(), small, *others)
    edits = [torch.neg, lambda x: x.roll(64, 0), lambda x: x[[1, 0, *range(2, 128)]], lambda x: x.roll(2, 1)]
    for edit in [*edits, lambda x: x.view(-1, 2).flip(1).view_as(x), torch.zeros_like, torch.neg]:
        weight.data.copy_(edit(weight.data))
        assert is_new(weight, small, *others)
    assert is_new(small, weight, *others) and is_new(small) and is_new(small[:8])
    for bit in range(72):
        small.zero_()[bit // 8] = 1 << bit % 8
        assert is_new(small)


def check_empty_inputs(ops, device):
    for shape in [(0, 4, 6), (2, 0, 3, 6), (2, 4, 0)]:
        x, bias = (torch.ones(size, device=device, requires_grad=True) for size in (shape, shape[-1:]))
        for out in (ops.group_norm(Branch(x, bias), GroupNorm(2, 1e-5, bias)), ops.bias_residual(Branch(x, bias), x)):
            assert out.shape == shape and not torch.autograd.grad(out.sum(), bias)[0].any()


def check_bad_operands(ops, device):
    x, row, norm = torch.ones(2, 5, 6, device=device), torch.ones(6, device=device), GroupNorm(2, 1e-5)
    freed = row.clone()
    freed.untyped_storage().resize_(0)
    calls = [
        ("4 equal groups", lambda: ops.group_norm(Branch(x), GroupNorm(4, 1e-5))),
        ("0 equal groups", lambda: ops.group_norm(Branch(x), GroupNorm(0, 1e-5))),
        (r"not \(6,\)", lambda: ops.group_norm(Branch(row), norm)),
        ("float64", lambda: ops.group_norm(Branch(x.double()), norm)),
        ("the input.*meta", lambda: ops.group_norm(Branch(x.to("meta")), norm)),
        ("the bias", lambda: ops.group_norm(Branch(x, row[1:]), norm)),
        ("the shift", lambda: ops.group_norm(Branch(x), norm, row[None])),
        ("the norm's weight", lambda: ops.group_norm(Branch(x), GroupNorm(2, 1e-5, row[1:]))),
        ("the norm's bias.*meta", lambda: ops.group_norm(Branch(x), GroupNorm(2, 1e-5, row, row.to("meta")))),
        ("not gathered", lambda: ops.group_norm(Branch(x), GroupNorm(2, 1e-5, freed))),
        ("the bias", lambda: ops.bias_residual(Branch(x, row[1:]), None)),
        ("the residual", lambda: ops.bias_residual(Branch(x), x[:1])),
        ("int64", lambda: ops.bias_residual(Branch(x), x.long())),
        ("meta", lambda: ops.fingerprint([x, x.to("meta")])),
        ("not gathered", lambda: ops.fingerprint([freed])),
    ]
    for message, call in calls:
        with pytest.raises(InputError, match=message):
            call()

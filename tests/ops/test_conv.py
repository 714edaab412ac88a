"""The CPU's convolutions and linear layers against torch in float64, on every instruction set that this machine has."""

import ctypes
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from zoo.errors import InputError
from zoo.ops.abi import DTYPES, abi
from zoo.ops.cpu import CpuBackend
from zoo.ops.diffusion import Conv, DiffusionOps
from zoo.ops.diffusion.cpu import CpuOps
from zoo.ops.training import Kernels
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.weights import Linear

# Of the result's norm. A half type is allowed its one rounding.
TOLERANCES = {torch.float32: 3e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
dtypes = st.sampled_from(list(DTYPES))
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


class WatchedBackend(CpuBackend):
    """Notes each convolution's tile: 1 for direct sums, 2 or 4 for Winograd's."""

    def __init__(self, isa, library):
        super().__init__(isa)
        self.library_dtypes, self.tiles = set(library), []

    def launch(self, args):
        if isinstance(args, abi.ConvArgs):
            self.tiles.append(self.library.zoo_conv_tile(ctypes.byref(args)))
        super().launch(args)


def ops_with(isa, threads=1, library=()):
    torch.set_num_threads(threads)
    return CpuOps(CpuKernels(WatchedBackend(isa, library)))


def draw_conv(channels, features, size=3, dtype=torch.float32, **settings):
    weight = torch.randn(features, size, size, channels).permute(0, 3, 1, 2) / (size * channels**0.5)
    return Conv(weight.to(dtype), torch.randn(features).to(dtype), **{"padding": (size // 2,) * 2} | settings)


def exact(x, layer, residual=None):
    x, weight = x.double(), layer.weight.to(x.dtype).double()
    if isinstance(layer, Linear):
        out = x @ weight.t()
    else:
        image = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2.0 if layer.doubles else 1.0)
        out = F.conv2d(F.pad(image, layer.padding * 2), weight, stride=layer.stride).permute(0, 2, 3, 1)
    return sum((term.double() for term in (layer.bias, residual) if term is not None), out)


def apply(ops, x, layer, residual=None):
    return (ops.linear if isinstance(layer, Linear) else ops.conv)(x, layer, residual)


def assert_near(found, expected, tolerance):
    assert found.shape == expected.shape
    # The floor is for a result of a few numbers, which may all have cancelled.
    assert (found.double() - expected.double()).norm() <= tolerance * max(expected.double().norm(), 1)


def check(ops, x, layer, residual_dtype=None):
    residual = None if residual_dtype is None else torch.randn(exact(x, layer).shape).to(residual_dtype)
    out = apply(ops, x, layer, residual)
    assert out.dtype == x.dtype
    assert out.is_contiguous()
    assert_near(out, exact(x, layer, residual), TOLERANCES[x.dtype])


# Odd numbers of channels, so that every instruction set multiplies in float32 and makes the same choice.
PATHS = {
    "pointwise": (1, (2, 15, 14, 331), 37, {"size": 1}),
    "stride": (1, (2, 9, 12, 35), 50, {"stride": 2, "padding": (0, 1)}),
    "size 5": (1, (1, 6, 7, 3), 9, {"size": 5}),
    "smaller than the kernel": (1, (3, 1, 1, 67), 33, {}),
    "doubled": (1, (1, 1, 1, 5), 7, {"doubles": True}),
    "two": (2, (16, 2, 2, 131), 70, {}),
    "two doubled": (2, (16, 1, 1, 131), 70, {"doubles": True}),
    "four": (4, (2, 31, 27, 67), 41, {}),
    "four in one pass": (4, (1, 23, 32, 33), 70, {"padding": (0, 2)}),
    "four doubled": (4, (2, 11, 13, 67), 41, {"doubles": True}),
}


@each_dtype
@pytest.mark.parametrize("path", PATHS)
def test_each_path(isa, path, dtype):
    tile, shape, features, settings = PATHS[path]
    x, conv = torch.randn(shape).to(dtype), draw_conv(shape[3], features, dtype=dtype, **settings)
    for threads, residual_dtype in [(1, None), (3, dtype)]:
        ops = ops_with(isa, threads)
        check(ops, x, conv, residual_dtype)
        assert ops.kernels.backend.tiles == [tile]


@pytest.mark.parametrize("doubles", [False, True])
def test_winograd_stays_exact_over_many_channels(isa, doubles):
    ops = ops_with(isa)
    check(ops, F.silu(torch.randn(1, 16, 16, 1280)), replace(draw_conv(1280, 16, doubles=doubles), bias=None))
    assert ops.kernels.backend.tiles == [4]


def test_more_features_than_a_block_holds(isa):
    check(ops_with(isa), torch.randn(192, 5), Linear(torch.randn(2801, 5)))
    check(ops_with(isa), torch.randn(1, 16, 24, 9), draw_conv(9, 1301))


def test_the_result_does_not_depend_on_the_threads(isa):
    x, conv = torch.randn(2, 12, 12, 70), draw_conv(70, 90)
    assert torch.equal(ops_with(isa, 1).conv(x, conv), ops_with(isa, 7).conv(x, conv))


@st.composite
def convolutions(draw, side=14, width=80):
    dtype, doubles = draw(dtypes), draw(st.sampled_from([False, False, False, True]))
    size, stride = (
        (3, 1) if doubles else draw(st.sampled_from([(3, 1), (3, 1), (3, 2), (1, 1), (1, 2), (2, 3), (4, 1)]))
    )
    padding = (1, 1) if doubles else draw(st.tuples(*[st.integers(0, 3)] * 2))
    shape = [draw(st.integers(1, most)) for most in (3, side, side, width)]
    assume(min(shape[1:3]) + sum(padding) >= size)
    torch.manual_seed(draw(st.integers(0, 99)))
    stored = draw(st.sampled_from([dtype, torch.float32]))
    conv = draw_conv(
        shape[3], draw(st.integers(1, width)), size, stored, stride=stride, padding=padding, doubles=doubles
    )
    weight, bias = conv.weight.contiguous() if draw(st.booleans()) else conv.weight, conv.bias
    return torch.randn(shape).to(dtype), replace(conv, weight=weight, bias=bias if draw(st.booleans()) else None)


@st.composite
def linears(draw):
    dtype, rows = draw(dtypes), draw(st.sampled_from([(), (1,), (2,), (2, 2), (9,), (2, 77)]))
    width, features = draw(st.sampled_from([1, 7, 64, 330, 701])), draw(st.integers(1, 70))
    torch.manual_seed(draw(st.integers(0, 99)))
    stored = draw(st.sampled_from([dtype, torch.float32]))
    weight = (torch.randn(width, features).t() / width**0.5).to(stored)
    bias = torch.randn(features).to(stored) if draw(st.booleans()) else None
    return torch.randn(*rows, width).to(dtype), Linear(weight.contiguous() if draw(st.booleans()) else weight, bias)


@pytest.mark.parametrize("layers", [convolutions(), linears()], ids=["conv", "linear"])
@given(threads=st.sampled_from([1, 3]), residual_dtype=st.none() | dtypes, data=st.data())
def test_any_shape(isa, layers, threads, residual_dtype, data):
    ops = ops_with(isa, threads)
    check(ops, *data.draw(layers), residual_dtype)
    assert len(ops.kernels.backend.tiles) == 1


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("settings", [{}, {"doubles": True}, {"stride": 2}, {"size": 1}], ids=str)
@pytest.mark.parametrize(
    ("side", "channels", "features"), [(32, 320, 320), (8, 640, 1280), (4, 1280, 640), (64, 128, 3)]
)
def test_the_shapes_of_stable_diffusion(isa, side, channels, features, settings, threads, dtype):
    x, conv = torch.randn(2, side, side, channels).to(dtype), draw_conv(channels, features, dtype=dtype, **settings)
    check(ops_with(isa, threads), x, conv, dtype)


def leaves_of(x, layer):
    residual = torch.randn(exact(x, layer).shape).to(x.dtype)
    return [t.requires_grad_() for t in (x, layer.weight, layer.bias, residual) if t is not None], residual


def check_gradients(ops, x, layer, autocast=False):
    layer.weight.detach().copy_(layer.weight.detach().to(x.dtype))  # the backward pass reads a master unrounded
    leaves, residual = leaves_of(x, layer)
    grad = torch.randn_like(residual)
    with torch.autocast("cpu", enabled=autocast):
        found = torch.autograd.grad(apply(ops, x, layer, residual), leaves, grad)
    expected = torch.autograd.grad(exact(x, layer, residual), leaves, grad.double())
    for leaf, ours, theirs in zip(leaves, found, expected, strict=True):
        assert ours.dtype == leaf.dtype
        assert_near(ours, theirs, 2 * TOLERANCES[x.dtype])
    assert found[1].stride() == layer.weight.stride()


@pytest.mark.parametrize("layers", [convolutions(side=9, width=24), linears()], ids=["conv", "linear"])
@given(autocast=st.booleans(), torch_multiplies=st.booleans(), data=st.data())
def test_gradients(isa, layers, autocast, torch_multiplies, data):
    ops = ops_with(isa, 2)
    ops.kernels.library_dtypes = set(DTYPES) if torch_multiplies else set()
    check_gradients(ops, *data.draw(layers), autocast)


@each_dtype
@pytest.mark.parametrize("settings", [{"padding": (0, 2)}, {"doubles": True}, {"size": 1}], ids=str)
def test_a_large_input_gradient_is_a_convolution_too(isa, settings, dtype):
    ops = ops_with(isa, 3)
    check_gradients(ops, torch.randn(2, 13, 11, 19).to(dtype), draw_conv(19, 21, **settings))
    assert len(ops.kernels.backend.tiles) == 2


def small_layers():
    return [draw_conv(6, 5), draw_conv(6, 5, stride=2), draw_conv(6, 5, doubles=True), Linear(torch.randn(5, 6))]


def test_a_frozen_weight_is_saved_itself_and_the_input_is_not(isa):
    for layer in small_layers():
        out = apply(ops_with(isa), torch.randn(1, 4, 4, 6, requires_grad=True), layer)
        saved = out.grad_fn.saved_tensors
        assert saved[0] is None
        assert saved[1] is layer.weight


def test_checkpointing_changes_nothing(isa):
    for layer in small_layers():
        x, ops = torch.randn(1, 4, 4, 6), ops_with(isa)
        leaves, residual = leaves_of(x, layer)
        outs = apply(ops, x, layer, residual), checkpoint(apply, ops, x, layer, residual, use_reentrant=False)
        plain, again = (torch.autograd.grad(out.square().sum(), leaves) for out in outs)
        assert all(map(torch.equal, plain, again))


def test_an_empty_batch(isa):
    for layer in small_layers():
        x = torch.randn(0, 4, 4, 6, requires_grad=True)
        layer.weight.requires_grad_()
        out = apply(ops_with(isa), x, layer)
        assert out.shape == exact(x, layer).shape
        out.sum().backward()
        assert x.grad.shape == x.shape
        assert not layer.weight.grad.any()


def test_operands_that_are_not_dense(isa):
    for layer in small_layers():
        x, strided = torch.randn(2, 6, 4, 5).permute(0, 2, 3, 1), replace(layer, bias=torch.randn(10)[::2])
        residual = torch.randn(5).expand(exact(x, layer).shape)
        expected = apply(DiffusionOps(Kernels()), x, strided, residual)
        assert_near(apply(ops_with(isa), x, strided, residual), expected, TOLERANCES[x.dtype])


def test_torch_makes_the_large_products_where_it_is_faster(isa):
    for layer in small_layers():
        ops = ops_with(isa, library=[torch.float32])
        with torch.autocast("cpu"):
            check(ops, torch.randn(2, 9, 9, 6), layer, torch.float32)
        assert not ops.kernels.backend.tiles
        check(ops, torch.randn(1, 2, 2, 6), layer)
        assert ops.kernels.backend.tiles


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_INPUTS = {
    "channels, size, size": lambda x, conv: (x[..., :5], conv),
    "batch, height, width": lambda x, conv: (x[0], conv),
    r"\(5, 6, 3, 2\)": lambda x, conv: (x, replace(conv, weight=conv.weight[..., :2])),
    "stride 0": lambda x, conv: (x, replace(conv, stride=0)),
    r"padding \(-1, 1\)": lambda x, conv: (x, replace(conv, padding=(-1, 1))),
    "after an upsample": lambda x, conv: (x, replace(conv, stride=2, doubles=True)),
    "2 by 4 is too small": lambda x, conv: (x[:, :2], replace(conv, padding=(0, 0))),
    "0 by 4 is too small": lambda x, conv: (x[:, :0], replace(conv, padding=(2, 2))),
    "features and channels": lambda x, conv: (x, Conv(conv.weight[:0])),
    "a bias of": lambda x, conv: (x, replace(conv, bias=conv.bias[:4])),
    "a residual of": lambda x, conv: (x, conv, x),
    "not torch.float64": lambda x, conv: (x.double(), conv),
    "not torch.int64": lambda x, conv: (x, replace(conv, bias=conv.bias.long())),
    "on meta": lambda x, conv: (x, replace(conv, weight=conv.weight.to("meta"))),
    "has not gathered": lambda x, conv: (x, replace(conv, weight=freed(conv.weight))),
    "A linear layer with": lambda x, conv: (x, Linear(torch.randn(5, 7))),
    r"a residual of \(1, 4, 4, 5\)": lambda x, conv: (x, Linear(torch.randn(5, 6)), x),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input(message):
    ops = ops_with("portable")
    with pytest.raises(InputError, match=message):
        apply(ops, *BAD_INPUTS[message](torch.randn(1, 4, 4, 6), draw_conv(6, 5)))
    assert not ops.kernels.backend.tiles

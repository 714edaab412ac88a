"""The diffusion ops of the CUDA back end against float64: its kernels, and its calls of libraries."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.cuda.flash_double import flash_attn_func
from tests.cuda.test_kernels import sparse
from tests.ops import diffusion_cases as cases
from tests.ops.diffusion_cases import BF16, F16, F32, randn
from zoo.errors import InputError, ZooWarning
from zoo.ops import Linear
from zoo.ops.abi import abi
from zoo.ops.diffusion import Conv, GroupNorm
from zoo.ops.diffusion.cuda import CudaOps
from zoo.ops.diffusion.hashing import CHUNK_BYTES
from zoo.ops.training import Branch

# Each specialization costs a compile, so the quick tests keep to few types.
FEW_TYPES = {
    "group_norm": {"dtype": st.just(F32)},
    "bias_residual": dict.fromkeys(["bias", "residual"], st.sampled_from([None, F32])) | {"dtype": st.just(F32)},
    "fingerprint": {},
}


@pytest.fixture
def ops(kernels, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return CudaOps(kernels)


@pytest.fixture
def device(kernels):
    return kernels.device


@pytest.fixture
def check(ops, in_every_order):
    """Runs function(ops, device, ...) in every order of threads."""
    return lambda function, *args, **case: in_every_order(lambda _, device: function(ops, device, *args, **case))


@pytest.mark.parametrize("op", FEW_TYPES)
@settings(max_examples=6)
@given(data=st.data())
def test_op(check, op, data):
    check(getattr(cases, f"check_{op}"), **data.draw(st.fixed_dictionaries(getattr(cases, op) | FEW_TYPES[op])))


@pytest.mark.slow
@pytest.mark.parametrize("op", FEW_TYPES)
@settings(max_examples=40)
@given(data=st.data())
def test_op_widely(check, op, data):
    check(getattr(cases, f"check_{op}"), **data.draw(st.fixed_dictionaries(getattr(cases, op))))


@pytest.mark.parametrize(
    ("dtype", "pixels", "groups", "size"),
    [(BF16, 70, 4, 30), (F16, 19, 4, 10), (F32, 5, 1, 301), (F32, 1100, 1, 4)],
)
def test_each_form_of_group_norm(check, dtype, pixels, groups, size):
    check(cases.check_group_norm, dtype, 2, pixels, groups, size, [F32, dtype, dtype, F32], True)


def test_group_norm_with_many_pixels_a_thread(ops, check):
    ops.part_pixels = lambda x, pixels: 150
    check(cases.check_group_norm, F32, 1, 333, 2, 6, [F16, BF16, F32, None], False)


@pytest.mark.parametrize("pixels", [301, pytest.param(2**20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", cases.HARD_INPUTS)
def test_the_variance_stays_accurate(ops, device, name, pixels):
    cases.check_hard_input(ops, device, name, pixels)


@pytest.mark.parametrize(("dtype", "width", "bias", "residual"), [(BF16, 40, F32, F32), (F16, 131, F16, BF16)])
def test_each_form_of_bias_residual(check, dtype, width, bias, residual):
    check(cases.check_bias_residual, dtype, 33, width, bias, residual, False)


@pytest.mark.parametrize("offset", [0, 2])
def test_each_form_of_fingerprint(check, offset):
    check(cases.check_fingerprint, [5, 0, CHUNK_BYTES + 4099, 64], offset)


def test_operands_that_are_not_aligned(ops, device):
    def run(ops, x):
        x = x[1:].view(2, 5, 8)
        return ops.group_norm(Branch(x), GroupNorm(2, 1e-5)) + ops.bias_residual(Branch(x.clone()), x)

    x = torch.randn(81)
    cases.assert_matches(run(ops, x.to(device)), run(cases.REFERENCE, x), F32)


@pytest.mark.parametrize("name", ["values_that_are_not_finite", "every_edit_shows", "empty_inputs", "bad_operands"])
def test_edge(ops, device, name):
    getattr(cases, f"check_{name}")(ops, device)


def test_a_fingerprint_is_one_launch_and_uploads_its_table_once(ops, executor, monkeypatch):
    tensors = [torch.randn(9) for _ in range(3)]
    first = ops.fingerprint(tensors)
    monkeypatch.setattr(torch, "tensor", None)
    assert torch.equal(ops.fingerprint(tensors), first) and len(executor.launched) == 2


def test_elements_past_two_to_the_31(ops, device):
    """The ops would allocate whole results, so the launches are made here."""
    launch, batch, pixels, channels = ops.kernels.backend.launch, 2**15 + 1, 1024, 64
    x, out = (sparse(device, batch, pixels, channels) for _ in range(2))
    table, partials = (sparse(device, batch, rows, 2 * channels) for rows in (abi.GROUP_TABLES, 3))
    x[-1], ops.kernels.gpu.last_blocks = torch.randn(pixels, channels), 1
    at, last, half = x.data_ptr(), x[-1:].cpu(), abi.BFLOAT16
    args = abi.GroupNormArgs(abi.OP_GROUP_NORM, at, half, batch, pixels, channels, 1, False, pixels, 1, eps=1e-5)
    args.partials, args.table, args.out = partials.data_ptr(), table.data_ptr(), out.data_ptr()
    for args.phase in range(3):
        launch(args)
    cases.assert_matches(out[-1:], cases.REFERENCE.group_norm(Branch(last), GroupNorm(1, 1e-5)), BF16)
    launch(abi.BiasResidualArgs(abi.OP_BIAS_RESIDUAL, at, half, batch * pixels, channels, out=out.data_ptr()))
    assert torch.equal(out[-1, -1], x[-1, -1])
    assert ops.fingerprint([x])[-1].item() == cases.REFERENCE.fingerprint([last])[-1]


CONVS = {
    "plain": (3, {"padding": (1, 1)}),
    "down": (3, {"stride": 2, "padding": (0, 1)}),
    "pointwise": (1, {}),
    "doubles": (3, {"padding": (1, 1), "doubles": True}),
}


def exact_conv(x, weight, bias, residual, stride=1, padding=(0, 0), doubles=False):
    x = x.repeat_interleave(2, 1).repeat_interleave(2, 2) if doubles else x
    out = F.conv2d(F.pad(x.permute(0, 3, 1, 2), padding * 2), weight, bias, stride).permute(0, 2, 3, 1)
    return out if residual is None else out + residual


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("name", "folds"), [*((name, False) for name in CONVS), ("doubles", True)])
@pytest.mark.parametrize("as_in_training", [False, True])
def test_conv(ops, device, dtype, name, folds, as_in_training):
    (size, options), ops.min_folded_pixels = CONVS[name], 0 if folds else 1000

    def plain(x, weight, bias, residual):
        return ops.conv(x, Conv(weight, bias, **options), residual)

    def training(*tensors):
        with torch.autocast(device.type, F16):
            return checkpoint(plain, *tensors, use_reentrant=False)

    x, weight = randn(dtype, 2, 5, 7, 3), randn(F32 if as_in_training else dtype, 8, 3, size, size, scale=0.2)
    weight = weight if as_in_training else weight.contiguous(memory_format=torch.channels_last)
    shape = exact_conv(x.float(), weight.float(), None, None, **options).shape
    tensors = [x, weight, randn(F32, 8), randn(F32, *shape) if as_in_training else None]
    cases.compare(device, training if as_in_training else plain, lambda *t: exact_conv(*t, **options), tensors)


def test_bad_weights(ops, device):
    x, weight = torch.ones(1, 4, 4, 3, device=device), torch.ones(8, 3, 3, 3, device=device)
    with pytest.raises(InputError, match="image of shape"):
        ops.conv(x[..., 1:], Conv(weight))
    with pytest.raises(InputError, match="can double"):
        ops.conv(x, Conv(weight, doubles=True))
    with pytest.raises(InputError, match="input of shape"):
        ops.linear(x, Linear(weight.flatten(1)))


def check_attention(ops, device, dtype=BF16, keys=7, dim=40, causal=False, biased=False, offset=0):
    bias = torch.randn(2, 1, 1, keys).to(dtype) if biased else None

    def run(*qkv):
        views = (F.pad(x, (offset, 8 - offset))[..., offset : offset + dim] for x in qkv)
        return ops.attention(*views, 0.2, bias if bias is None else bias.to(device), causal)

    def exact(query, key, value):
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * 0.2 + (bias if biased else 0)
        scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)

    tensors = [randn(dtype, 2, tokens, 3, dim) for tokens in (5, keys, keys)]
    cases.compare(device, lambda *qkv: checkpoint(run, *qkv, use_reentrant=False), exact, tensors)


@pytest.mark.parametrize("case", [{}, {"dtype": F16, "keys": 5, "causal": True}])
def test_attention_on_flash_attn_is_probed_once_for_each_kind(ops, device, install, case):
    calls = install()
    for _ in range(2):
        check_attention(ops, device, **case)
    scales = [call["softmax_scale"] for call in calls]
    assert scales.count(0.2) == 2 * 3 and len(scales) == 2 * 3 + 2  # with gradients and without


@pytest.mark.parametrize("case", [{"dtype": F32}, {"dim": 12}, {"dim": 264}, {"causal": True}, {"biased": True}])
def test_attention_that_flash_attn_does_not_suit(ops, device, install, case):
    calls = install()
    check_attention(ops, device, **case)
    assert not calls


def test_heads_that_are_not_aligned_stay_away_from_flash_attn(ops, executor, install):
    calls = install()
    check_attention(ops, "cpu", offset=1)
    assert not calls


@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda out: out * 1.2, "result"), (lambda out: 2 * out - out.detach(), "gradient")]
)
def test_a_wrong_flash_attn_is_given_up(ops, device, install, spoil, message):
    calls = install(dense=lambda *args, **kwargs: spoil(flash_attn_func(*args, **kwargs)))
    with pytest.warns(ZooWarning, match=f"its {message} differs"):
        check_attention(ops, device)
    assert len(calls) == 1


def test_the_ops_can_be_captured_and_see_edited_weights(ops, device, install):
    calls, ops.min_folded_pixels = install(), 0
    x, weight = (randn(BF16, *shape, scale=0.2).to(device) for shape in ((1, 3, 3, 8), (8, 8, 3, 3)))
    bias, out = torch.randn(8, device=device), x.new_empty(1, 36, 1, 8)

    def step():
        y = ops.group_norm(Branch(x, bias), GroupNorm(2, 1e-5, bias, bias), bias[None], silu=True)
        heads = ops.conv(y, Conv(weight, bias, 1, (1, 1), doubles=True)).view(out.shape)
        return out.copy_(ops.attention(heads, heads, heads, 0.3))

    before = step().clone()
    replay = ops.kernels.gpu.capture(step)
    x.normal_(), weight.neg_()
    replay()
    assert calls and not torch.equal(out, before) and torch.equal(out.clone(), step())

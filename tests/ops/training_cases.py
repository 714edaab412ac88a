"""Random arguments for each training op, and a comparison of its results and gradients with the reference's."""

from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.ops.kernel_cases import Maker, assert_matches, dtypes, head_dims, rows, widths
from zoo import ops
from zoo.ops import training
from zoo.ops.reference import ACTIVATIONS
from zoo.ops.training import loss

REFERENCE = training.Kernels()
flags = st.booleans()
rates = st.sampled_from([0.0, 0.0, 0.3, 1.0])


class Leaves(Maker):
    """Makes tensors that take gradients. Weights are float32 masters, or gathered in the compute type."""

    def __init__(self, dtype, device, masters):
        super().__init__(dtype, device)
        self.weight_dtype, self.leaves = torch.float32 if masters else dtype, []

    def leaf(self, *shape, scale=1.0, dtype=None):
        # Exact in the compute type, so that it does not matter whether a back end rounds a master.
        self.leaves.append(self.randn(*shape, scale=scale).to(dtype or self.dtype).requires_grad_())
        return self.leaves[-1]

    def weight(self, *shape, scale=1.0, wanted=True):
        return self.leaf(*shape, scale=scale, dtype=self.weight_dtype) if wanted else None

    def branch(self, rows, width, bias):
        return training.Branch(self.leaf(rows, width), self.weight(width, wanted=bias))


def compare(kernels, device, dtype, run, masters=False, reference_run=None):
    results = []
    for one, where, function in ((kernels, device, run), (REFERENCE, "cpu", reference_run or run)):
        torch.manual_seed(0)
        make = Leaves(dtype, torch.empty(0, device=where).device, masters)
        outputs = function(one, make)
        total = sum((output.float() * make.randn(*output.shape or [1]).float()).sum() for output in outputs)
        results.append([*(output.detach() for output in outputs), *torch.autograd.grad(total, make.leaves)])
    for found, expected in zip(*results, strict=True):
        assert_matches(found, expected, dtype)


residual_norm = {
    "dtype": dtypes,
    "masters": flags,
    "rows": rows,
    "width": widths.filter(lambda width: width > 1),  # the norm of one number has no gradient but rounding
    "inputs": st.sampled_from(["both", "both", "residual", "branch"]),
    "bias": flags,
    "rate": rates,
    "norm": st.sampled_from([None, "rms", "layer", "bare"]),
    "uses_sum": flags,
}


def check_residual_norm(kernels, device, dtype, masters, rows, width, inputs, bias, rate, norm, uses_sum):
    def run(kernels, make):
        residual = None if inputs == "branch" else make.leaf(rows, width, dtype=torch.float32)
        branch = None if inputs == "residual" else make.branch(rows, width, bias)
        weights = make.weight(width, wanted=norm in ("rms", "layer")), make.weight(width, wanted=norm == "layer")
        described = norm and ops.Norm("rms" if norm == "rms" else "layer", 1e-5, *weights)
        outputs = kernels.residual_norm(residual, branch, training.Dropout.draw(rate), described, dtype)
        return outputs if uses_sum else outputs[1:]

    compare(kernels, device, dtype, run, masters)


activate = {
    "dtype": dtypes,
    "masters": flags,
    "rows": rows,
    "width": widths,
    "activation": st.sampled_from(list(ACTIVATIONS)),
    "gated": flags,
    "bias": flags,
}


def check_activate(kernels, device, dtype, masters, rows, width, activation, gated, bias):
    def run(kernels, make):
        up, gate = make.branch(rows, width, bias), make.branch(rows, width, bias) if gated else None
        return [kernels.activate(up, gate, activation)]

    compare(kernels, device, dtype, run, masters)


rope = {"dtype": dtypes, "rows": rows, "heads": st.integers(1, 5), "head_dim": head_dims, "strided": flags}


def check_rope(kernels, device, dtype, rows, heads, head_dim, strided):
    def run(kernels, make):
        x = make.leaf(rows, heads, 3 if strided else 1, head_dim)[:, :, -1]
        return [kernels.rope(x, make.randn(rows, head_dim, dtype=torch.float32))]

    compare(kernels, device, dtype, run)


project = {
    "dtype": dtypes,
    "masters": flags,
    "rows": rows,
    "width": widths,
    "features": st.lists(widths, min_size=1, max_size=3),
    "bias": flags,
    "transposed": flags,
}


def check_project(kernels, device, dtype, masters, rows, width, features, bias, transposed):
    def operands(make):
        shapes = [(width, count) if transposed else (count, width) for count in features]
        weights = [make.weight(*shape, scale=width**-0.5) for shape in shapes]
        weights = [weight.t() if transposed else weight for weight in weights]
        return make.leaf(rows, width), [ops.Linear(w, make.weight(len(w), wanted=bias)) for w in weights]

    def plain(_, make):
        x, linears = operands(make)
        return [widely_projected(x, linear).to(dtype) for linear in linears]

    compare(kernels, device, dtype, lambda kernels, make: training.project(kernels, *operands(make)), masters, plain)


def widely_projected(x, linear):
    return F.linear(x.float(), linear.weight.float(), None if linear.bias is None else linear.bias.float())


attention = {
    "dtype": dtypes,
    "batch": st.integers(1, 3),
    "tokens": st.sampled_from([1, 2, 7, 47, 48, 49, 100, 201]),
    "kv_heads": st.integers(1, 2),
    "group": st.integers(1, 3),
    "head_dim": st.sampled_from([1, 7, 16, 64, 80]),
    "alibi": flags,
    "padded": flags,
    "packed": flags,
    "rate": rates,
    "window": st.sampled_from([0, 0, 1, 60]),
    "cap": st.sampled_from([0.0, 1.5]),
}


def check_attention(
    kernels, device, dtype, batch, tokens, kv_heads, group, head_dim, alibi, padded, packed, rate, window=0, cap=0.0
):
    def run(kernels, make):
        counts = kv_heads * group, kv_heads, kv_heads
        qkv = make.leaf(batch * tokens, sum(counts), head_dim).split(counts, 1)
        real = (torch.rand(batch, tokens) > 0.2) & (torch.arange(tokens) >= torch.randint(tokens, (batch, 1)))
        begins, slopes = torch.rand(batch, tokens) < 0.03, torch.rand(counts[0]) / 4
        real, begins, slopes = (
            x.to(make.device) if used else None for x, used in ((real, padded), (begins, packed), (slopes, alibi))
        )
        sequences = training.Sequences.of(batch, tokens, real, begins)
        scoring = ops.Scoring(head_dim**-0.5, slopes, window, cap=0.0 if alibi else cap)
        return [kernels.attention(*qkv, scoring, sequences, training.Dropout.draw(rate))]

    compare(kernels, device, dtype, run)


cross_entropy = {
    "dtype": dtypes,
    "masters": flags,
    "rows": rows,
    "width": st.sampled_from([6, 32, 77]),
    "vocab": st.sampled_from([1, 5, 64, 101, 2056, 5003]),
    "bias": flags,
    "chunk_rows": st.sampled_from([1, 7, 1000]),
    "labelled": st.sampled_from([0.0, 0.5, 1.0]),
}


def check_cross_entropy(kernels, device, dtype, masters, rows, width, vocab, bias, chunk_rows, labelled):
    def operands(make):
        head = ops.Linear(make.weight(vocab, width, scale=width**-0.5), make.weight(vocab, wanted=bias))
        labels = torch.randint(vocab, (rows,)).masked_fill(torch.rand(rows) >= labelled, -100)
        return make.leaf(rows, width), head, labels.to(make.device)

    def fused(kernels, make):
        with mock.patch.dict(loss.CHUNK_BYTES, {make.device.type: chunk_rows * vocab * dtype.itemsize}):
            return [training.linear_cross_entropy(kernels, *operands(make), divisor=2)]

    def plain(_, make):
        x, head, labels = operands(make)
        return [F.cross_entropy(widely_projected(x, head), labels, reduction="sum") / 2]

    compare(kernels, device, dtype, fused, masters, plain)


adam = {
    "sizes": st.lists(st.sampled_from([0, 1, 7, 64, 16384, 16385, 40001]), min_size=1, max_size=5),
    "decay": st.sampled_from([0.0, 0.1]),
    "decoupled": flags,
    "misaligned": flags,
}


def check_adam(kernels, device, sizes, decay, decoupled, misaligned):
    """Against torch's own optimizers. One tensor is transposed, which the kernels leave to the reference."""
    torch.manual_seed(0)
    theirs = [*(torch.randn(size) for size in sizes), torch.randn(5, 3).t()]
    ours = [torch.empty(x.numel() + 1, device=device)[int(misaligned) :][: x.numel()].copy_(x) for x in theirs[:-1]]
    ours.append(theirs[-1].to(device, copy=True))
    moments = [(torch.zeros_like(x), torch.zeros_like(x)) for x in ours]
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(theirs, 0.1, (0.8, 0.9), 1e-3, decay)
    for step in range(1, 4):
        for x in theirs:
            x.grad = torch.randn_like(x)
        optimizer.step()
        grads = [8 * x.grad.to(device) for x in theirs]
        tensors = [
            training.AdamTensor(x, grad, *pair, step) for x, grad, pair in zip(ours, grads, moments, strict=True)
        ]
        kernels.adam(tensors, training.AdamStep(0.1, (0.8, 0.9), 1e-3, decay, decoupled, grad_scale=1 / 8))
        assert_matches(kernels.squares(grads).sum(), sum(x.grad.square().sum() for x in theirs) * 64, torch.float32)
    assert_matches(*(torch.cat([x.flatten() for x in side]) for side in (ours, theirs)), torch.float32)

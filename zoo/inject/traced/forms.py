"""The formulas that have a fused form. Each call hands it the parameters anew, in the order of `paths`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo import ops
from zoo.compat import tracing
from zoo.errors import UnsupportedError
from zoo.inject.traced.terms import INPUT, Term, add, centred, is_a, mul, power, walk
from zoo.ops.training import NO_DROPOUT, Branch, Kernels, project

Weights = Sequence[Any]  # tensors, and None for those that the module does without


def _tanh_gelu(x: Term) -> Term:
    return mul(0.5, x, add(1.0, ("tanh", mul(math.sqrt(2 / math.pi), add(x, mul(0.044715, x, x, x))))))


ACTIVATIONS: list[tuple[ops.Activation, Callable[[Term], Term]]] = [
    ("silu", lambda x: mul(x, ("sigmoid", x))),
    ("gelu", lambda x: ("gelu", x, "none")),
    ("gelu_tanh", lambda x: ("gelu", x, "tanh")),
    ("gelu_tanh", _tanh_gelu),
    ("quick_gelu", lambda x: mul(x, ("sigmoid", mul(1.702, x)))),
    ("relu", lambda x: ("relu", x)),
    ("relu2", lambda x: power(("relu", x), 2)),
]


@dataclass(frozen=True)
class TracedNorm:
    paths: tuple[str | None, ...]  # weight, bias
    kind: Any  # as in ops.Norm
    eps: float

    def width(self, weights: Weights) -> int | None:
        """Of the input; None for any."""
        if weights[0] is None:
            return None
        if any(x is not None and (x.shape, x.dtype) != (weights[0].shape[-1:], weights[0].dtype) for x in weights):
            raise UnsupportedError("its weights are not vectors of one size and type")
        return weights[0].numel()

    def infer(self, backend: ops.Backend, x: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
        rows = x.contiguous().view(-1, x.shape[-1])
        return _laid_out_as(x, backend.norm(rows, ops.Norm(self.kind, self.eps, *weights), dtype).view_as(x))

    def train(self, kernels: Kernels, x: Tensor, weights: Weights, dtype: torch.dtype, autocast: Any = None) -> Tensor:
        norm = ops.Norm(self.kind, self.eps, *weights)
        if self.kind == "rms_plus_one":
            norm = ops.Norm("rms", self.eps, 1 + weights[0].float())
        out = kernels.residual_norm(x.reshape(-1, x.shape[-1]).float(), None, NO_DROPOUT, norm, dtype)[1]
        return _laid_out_as(x, tracing.reshaped(out, x.shape))


def _laid_out_as(x: Tensor, out: Tensor) -> Tensor:
    """The original keeps the order of its input's strides, and a later `view` may count on that."""
    return out if x.is_contiguous() else torch.empty_like(x, dtype=out.dtype).copy_(out)


@dataclass(frozen=True)
class TracedGatedMLP:
    paths: tuple[str | None, ...]  # weight and bias of the gate, of up and of down
    activation: ops.Activation
    gate_half: int | None  # where one layer makes both the gate and up

    def width(self, weights: Weights) -> int:
        gate, _, up, _, down, _ = weights
        parts = 1 if self.gate_half is None else 2
        fits = gate.ndim == down.ndim == 2 and gate.shape == up.shape and len(gate) == parts * down.shape[1]
        pairs = zip(weights[::2], weights[1::2], strict=True)
        if not fits or any(bias is not None and bias.shape != weight.shape[:1] for weight, bias in pairs):
            raise UnsupportedError("its weights do not fit together")
        if len({x.dtype for x in weights if x is not None}) > 1:
            raise UnsupportedError("its weights differ in type")
        return gate.shape[1]

    def infer(self, backend: ops.Backend, x: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
        gate, up, down = map(ops.Linear, weights[::2], weights[1::2])
        if self.gate_half is not None:
            halves = map(ops.Linear, up.weight.chunk(2), (None, None) if up.bias is None else up.bias.chunk(2))
            gate, up = self._gate_first(list(halves))
        rows = x.contiguous().view(-1, x.shape[-1])
        hidden = backend.linear(rows, up, None, self.activation, gate, None, down.weight.dtype)
        return backend.linear(hidden, down, None, "none", None, None, dtype).view(*x.shape[:-1], -1)

    def train(self, kernels: Kernels, x: Tensor, weights: Weights, dtype: torch.dtype, autocast: Any = None) -> Tensor:
        gate, up, down = map(ops.Linear, weights[::2], weights[1::2])
        rows = x.reshape(-1, x.shape[-1]).to(autocast or up.weight.dtype)
        if self.gate_half is None:
            gated, plain = project(kernels, rows, [gate, up])
        else:
            gated, plain = self._gate_first(project(kernels, rows, [up])[0].chunk(2, -1))
        hidden = kernels.activate(Branch(plain), Branch(gated), self.activation)
        return project(kernels, hidden.view(*x.shape[:-1], -1), [down])[0].to(dtype)

    def _gate_first(self, halves: Sequence[Any]) -> Sequence[Any]:
        return halves[::-1] if self.gate_half else halves


Form = TracedNorm | TracedGatedMLP


def match_form(term: Term) -> Form:
    for formula, form in _mlps(term) if is_a("linear", term) else _norms(term):
        if formula == term:
            return form
    raise UnsupportedError("its trace is not that of a norm or a gated MLP")


def _norms(term: Term) -> Iterator[tuple[Term, Form]]:
    """All that could be made of the numbers and parameters in `term`."""
    numbers = {part for part in walk(term) if isinstance(part, float) and 0 <= part < math.inf}
    parameters = {part for part in walk(term) if is_a("parameter", part)}
    for eps, (kind, x) in itertools.product(numbers, (("rms", INPUT), ("layer", centred(INPUT)))):
        normed = mul(x, power(add(("mean", mul(x, x)), eps), -0.5))
        yield normed, TracedNorm((None, None), kind, eps)
        for weight in parameters:
            yield mul(normed, weight), TracedNorm(_paths(weight, None), kind, eps)
            if kind == "rms":
                yield mul(normed, add(1.0, weight)), TracedNorm(_paths(weight, None), "rms_plus_one", eps)
            for bias in parameters if kind == "layer" else ():
                yield add(mul(normed, weight), bias), TracedNorm(_paths(weight, bias), kind, eps)


def _mlps(term: Term) -> Iterator[tuple[Term, Form]]:
    def is_layer(part: Term) -> bool:
        return is_a("linear", part) and is_a("parameter", part[2]) and (not part[3] or is_a("parameter", part[3]))

    down = term[2:]
    layers = {part for part in walk(term) if is_layer(part) and part[1] == INPUT} if is_layer(term) else set()
    for (name, activate), gate, up in itertools.product(ACTIVATIONS, layers, layers):
        paths = _paths(*gate[2:], *up[2:], *down)
        yield ("linear", mul(activate(gate), up), *down), TracedGatedMLP(paths, name, None)
        halves = [("half", up, which) for which in ("first", "second")]
        for index in (0, 1) if gate == up else ():
            yield ("linear", mul(activate(halves[index]), halves[1 - index]), *down), TracedGatedMLP(paths, name, index)


def _paths(*parameters: Term) -> tuple[str | None, ...]:
    return tuple(parameter and parameter[1] for parameter in parameters)

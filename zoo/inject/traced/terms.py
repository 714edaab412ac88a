"""Runs a module's code on tensors that have no values and no shape, and gives the formula that it computes.

So code that branches on a value or a shape fails here, as does any op that no fused form holds.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zoo import compat, ops
from zoo.errors import UnsupportedError
from zoo.inject.swap import original_class

# A number, or an op's name and its operands. Sums and products are flat and sorted, so equal formulas are equal.
Term = Any
INPUT: Term = ("input",)


def _flat(op: str, terms: tuple[Term, ...]) -> Term:
    parts = (part for term in terms for part in (term[1:] if is_a(op, term) else (term,)))
    return op, *sorted(parts, key=repr)


def is_a(op: str, term: Term) -> bool:
    return isinstance(term, tuple) and term[0] == op


def add(*terms: Term) -> Term:
    return _flat("add", terms)


def mul(*terms: Term) -> Term:
    return _flat("mul", terms)


def power(base: Term, exponent: Term) -> Term:
    if is_a("pow", base) and base[2] == 0.5 and exponent == -1:
        return "pow", base[1], -0.5
    return mul(*[base] * int(exponent)) if exponent in (2, 3) else ("pow", base, exponent)


def centred(x: Term) -> Term:
    return "sub", x, ("mean", x)


def walk(term: Term) -> Iterator[Term]:
    yield term
    for operand in term[1:] if isinstance(term, tuple) else ():
        yield from walk(operand)


def _mean(input: Term, dim: Any = None, keepdim: Any = False) -> Term:
    return ("mean", input) if dim in (-1, (-1,)) and keepdim else None


def _var(input: Term, dim: Any = None, *, keepdim: Any = False, unbiased: Any = True, correction: Any = 1) -> Term:
    return None if unbiased and correction else _mean(power(centred(input), 2), dim, keepdim)


# By torch's names. Other arguments than these raise TypeError, and other values give None.
OPS: dict[str, Callable[..., Term]] = {
    "add": lambda a, b: add(a, b),
    "mul": lambda a, b: mul(a, b),
    "sub": lambda a, b: ("sub", a, b),
    "div": lambda a, b: mul(a, power(b, -1.0)),
    "pow": power,
    "square": lambda x: power(x, 2),
    "sqrt": lambda x: power(x, 0.5),
    "rsqrt": lambda x: power(x, -0.5),
    "mean": _mean,
    "var": _var,
    "tanh": lambda x: ("tanh", x),
    "sigmoid": lambda x: ("sigmoid", x),
    "relu": lambda x, inplace=False: None if inplace else ("relu", x),
    "silu": lambda x, inplace=False: None if inplace else mul(x, ("sigmoid", x)),
    "gelu": lambda x, approximate="none": ("gelu", x, approximate),
    "linear": lambda x, weight, bias=None: ("linear", x, weight, bias),
    "dropout": lambda x, p=0.5, training=True, inplace=False: None if p and training else x,
    "contiguous": lambda x: x,
}
CASTS = {"float": torch.float32, "bfloat16": torch.bfloat16, "half": torch.float16}
WIDENED_BY_CUDA_AUTOCAST = ("pow", "rsqrt")


class _Tracer(TorchFunctionMode):
    def __init__(self, autocast: torch.dtype | None, device: torch.device) -> None:
        super().__init__()
        self._autocast, self._widens = autocast, autocast is not None and device.type == "cuda"
        self._dtypes = {torch.float32, autocast}  # a cast to another type would lose digits on purpose
        self.refusal: str | None = None  # kept, as the module's code may catch the error
        self._known: dict[int, tuple[Term, torch.dtype, Tensor]] = {}

    def given(self, term: Term, dtype: torch.dtype) -> Tensor:
        self._dtypes.add(dtype)
        return self._symbol(term, dtype)

    def read(self, x: Any) -> tuple[Term, torch.dtype]:
        if id(x) not in self._known:
            self._refuse("it works on more than its input and its parameters")
        return self._known[id(x)][:2]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        name = name.strip("_") if name.startswith("__") else name  # an operator; but "mul_" works in place
        try:
            result = self._apply(name, args, kwargs or {})
        except TypeError:
            result = None
        if result is None:
            self._refuse(f"its trace holds {name!r} in a way that no fused form does")
        return result

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        raise UnsupportedError(reason)

    def _apply(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "dtype":
            return self.read(args[0])[1]
        if name in ("to", "type", "type_as", *CASTS):
            x, targets = args[0], [*args[1:], *kwargs.values(), *([CASTS[name]] if name in CASTS else [])]
            dtypes = [self.read(target)[1] if isinstance(target, Tensor) else target for target in targets]
            is_plain = len(dtypes) == 1 and dtypes[0] in self._dtypes.intersection(ops.DTYPES)
            return self._symbol(self.read(x)[0], dtypes[0]) if is_plain else None
        if name == "chunk":
            term, dtype = self.read(args[0])
            halves = tuple(self._symbol(("half", term, index), dtype) for index in ("first", "second"))
            return halves if (lambda chunks, dim=0: (chunks, dim) == (2, -1))(*args[1:], **kwargs) else None
        if name not in OPS:
            return None
        term = OPS[name](*map(self._term, args), **{key: self._term(value) for key, value in kwargs.items()})
        dtypes = list({self.read(x)[1] for x in (*args, *kwargs.values()) if isinstance(x, Tensor)})
        if name == "linear" and self._autocast:
            dtypes = [self._autocast]
        if term is None or (name == "linear" and len(dtypes) > 1):
            return None
        is_wide = len(dtypes) > 1 or (self._widens and name in WIDENED_BY_CUDA_AUTOCAST)
        return self._symbol(term, torch.float32 if is_wide else dtypes[0])

    def _term(self, value: Any) -> Term:
        if isinstance(value, Tensor):
            return self.read(value)[0]
        return float(value) if isinstance(value, (int, float)) else tuple(value) if isinstance(value, list) else value

    def _symbol(self, term: Term, dtype: torch.dtype) -> Tensor:
        symbol = torch.empty(0, device="meta")
        self._known[id(symbol)] = term, dtype, symbol
        return symbol


def trace(
    module: nn.Module, dtype: torch.dtype, autocast: torch.dtype | None, device: torch.device
) -> tuple[Term, torch.dtype]:
    """The result for an input of `dtype`, and its type. A parameter is ("parameter", its path)."""
    tracer = _Tracer(autocast, device)
    copy = bare_copy(module, lambda path, weight: tracer.given(("parameter", path), weight.dtype))
    x = tracer.given(INPUT, dtype)
    try:
        with tracer:
            result = tracer.read(copy.forward(x))
    except Exception as error:  # the module may hold any code
        raise UnsupportedError(tracer.refusal or f"it does not run on one tensor ({type(error).__name__})") from None
    if tracer.refusal:
        raise UnsupportedError(tracer.refusal)
    return result


def bare_copy(module: nn.Module, replace: Callable[[str, Tensor], Tensor], prefix: str = "") -> Any:
    """With other parameters, and without hooks or anything of zoo's."""
    copy = object.__new__(original_class(module))
    vars(copy).update({name: x for name, x in vars(module).items() if name != "forward" and name[:4] != "_zoo"})
    compat.detach_module(copy)
    copy.training = module.training
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else bare_copy(child, replace, f"{prefix}{name}.")
    for name, weight in module._parameters.items():
        copy._parameters[name] = None if weight is None else replace(prefix + name, weight)
    return copy

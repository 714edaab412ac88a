"""What a traced module carries, and its `forward`."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat, ops
from zoo.compat import tracing
from zoo.compat.lora import is_adapter
from zoo.errors import KernelError, UnsupportedError
from zoo.inject.blocks.probe import Read
from zoo.inject.swap import original_class
from zoo.inject.traced.forms import Form, TracedGatedMLP, Weights, match_form
from zoo.inject.traced.probe import probe
from zoo.inject.traced.replay import MAX_ELEMENTS, SmallCall
from zoo.inject.traced.sources import Sources
from zoo.inject.traced.terms import trace
from zoo.ops.cpu import CpuBackend
from zoo.ops.training import Kernels
from zoo.ops.training.native import needs_grad
from zoo.parallel.layers import Part, part_of

SITE = "_zoo_site"
# These are not counted. The report has the first as left, and experts that no token chose get the second.
GATHERS, EMPTY = "its layers gather their features from all ranks", "its input is empty"
PLAIN = (Tensor, nn.Parameter)


class Sites:
    """What the traced modules of one model share. With `kernels` they train."""

    def __init__(
        self, verify: bool, kernels: Kernels | None = None, count: Callable[[str], None] | None = None
    ) -> None:
        self.verify, self.kernels, self.count = verify, kernels, count or self._count
        self.fallbacks: Counter[str] = Counter()
        self.lock = threading.RLock()
        self._verdicts: dict[tuple[object, ...], str | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a model in training belongs to no engine, and runs its original code.
        return (type(None), ()) if self.kernels else (Sites, (self.verify,))

    def _count(self, reason: str) -> None:
        with self.lock:
            self.fallbacks[reason] += 1

    def prove(self, fit: "Fit", module: nn.Module, dtype: torch.dtype, device: torch.device, read: Read | None) -> None:
        """Probes one module of each kind. In training that is done in float32, and only before ZeRO takes over."""
        form, kernels, weights = fit.form, self.kernels, list(module.parameters())
        types = () if kernels else (dtype, fit.dtype, device, *(x.dtype for x in weights))
        key = form, *(x.shape for x in weights), *types

        def fused(x: Tensor, weights: Weights) -> Tensor:
            if kernels:
                return form.train(kernels, x, weights, torch.float32)
            return form.infer(fit.backend, x, weights, fit.dtype)

        if self.verify and key not in self._verdicts:
            if kernels and read is None:
                raise UnsupportedError("it was changed after init_training")
            how = (torch.float32 if kernels else dtype), device, read or Tensor.detach
            self._verdicts[key] = probe(form, module, fused, *how, gradients=kernels is not None)
        if refusal := self._verdicts.get(key):
            raise UnsupportedError(refusal)


@dataclass(frozen=True)
class Fit:
    """A module's form, for one type of input and of each weight."""

    form: Form
    slots: list[int]  # of the form's weights, among the module's
    width: int | None
    dtype: torch.dtype  # of the result
    backend: ops.Backend
    _idle: dict[object, SmallCall] = field(default_factory=dict)  # a thread takes it out while it runs

    def infer(self, x: Tensor, weights: Weights, places: list[int]) -> Tensor:
        if type(self.backend) is not CpuBackend or x.numel() > MAX_ELEMENTS or not x.is_contiguous():
            return self.form.infer(self.backend, x, weights, self.dtype)
        if (call := self._idle.pop(key := (x.shape, *places), None)) is None:
            self._idle.clear()
            call = SmallCall(self.form, self.backend, x, weights, self.dtype)
        out = call.run(x)
        self._idle[key] = call
        return out


class Reading:
    """A module as it stands. It is replaced when the module's code, settings or layers change."""

    def __init__(self, module: nn.Module) -> None:
        self.sources, self.fits = Sources(module), dict[tuple[object, ...], Fit | str]()
        named = list(module.named_modules())
        self.paths = [f"{path}.{name}".lstrip(".") for path, inner in named for name in inner._parameters]
        self.slots = [(inner._parameters, name) for _, inner in named for name in inner._parameters]
        self.layers = dict(named[1:])
        self.hooks = [table for layer in self.layers.values() for table in tracing.hook_tables(layer)]


class Site:
    def __init__(self, sites: Sites | None) -> None:
        self.sites = sites
        self._reading: Reading | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.sites,)

    def fit(
        self,
        module: nn.Module,
        dtype: torch.dtype,
        device: torch.device,
        autocast: torch.dtype | None = None,
        read: Read | None = None,
    ) -> tuple[Fit, Weights]:
        """Raises UnsupportedError if the module has no fused form as it stands, hooks aside."""
        if (reading := self._reading) is None or not reading.sources.are_unchanged(module):
            reading = self._reading = Reading(module)
        tensors = [table.get(name) for table, name in reading.slots]
        key = dtype, device, autocast, *[x if x is None else (x.dtype, x.shape) for x in tensors]
        if (fit := reading.fits.get(key)) is None:
            if read is None:  # else the weights may have yet to be loaded or moved
                _addresses(tensors, device)
            try:
                fit = self._find(module, tensors, dtype, device, autocast, read)
            except UnsupportedError as error:
                fit = str(error)
            reading.fits[key] = fit
        if isinstance(fit, str):
            raise UnsupportedError(fit)
        tensors.append(None)
        return fit, [tensors[slot] for slot in fit.slots]

    def _find(
        self,
        module: nn.Module,
        tensors: Weights,
        dtype: torch.dtype,
        device: torch.device,
        autocast: torch.dtype | None,
        read: Read | None,
    ) -> Fit:
        reading = self._reading
        assert self.sites is not None and reading is not None
        if any(map(is_adapter, reading.layers.values())):
            raise UnsupportedError("an adapter wraps one of its layers")
        others = list(inspect.signature(original_class(module).forward).parameters.values())[2:]
        if any(x.default is x.empty and x.kind == x.POSITIONAL_OR_KEYWORD for x in others):
            raise UnsupportedError("it takes more than one input")
        if reading.sources.refusal:
            raise UnsupportedError(reading.sources.refusal)
        if not {dtype, *(x.dtype for x in tensors if x is not None)} <= ops.DTYPES.keys():
            raise UnsupportedError("its input and weights are not all of float32, bfloat16 or float16")
        term, out = trace(module, dtype, autocast, device)
        form = match_form(term)
        slots = [reading.paths.index(path) if path else -1 for path in form.paths]
        weights = [[*tensors, None][slot] for slot in slots]
        backend = ops.REFERENCE if self.sites.kernels else ops.select_backend(device)
        fit = Fit(form, slots, form.width(weights), out, backend)
        with self.sites.lock:
            self.sites.prove(fit, module, dtype, device, read)
        return fit

    def summing_part(self, form: Form) -> Part | None:
        """What adds up the ranks' results, if it is split. Raises UnsupportedError if a hook needs a layer called."""
        assert self._reading is not None
        if not any(self._reading.hooks):
            return None
        layers = self._reading.layers
        if any(compat.is_observed(x) or (any(tracing.hook_tables(x)) and not part_of(x)) for x in layers.values()):
            raise UnsupportedError("a hook is set on one of its layers")
        is_separate = isinstance(form, TracedGatedMLP) and form.gate_half is None
        parts = [part_of(layers[str(path).rpartition(".")[0]]) for path in form.paths[::2]] if is_separate else []
        if [part and part.is_local and part.role for part in parts] != ["outputs", "outputs", "inputs"]:
            raise UnsupportedError(GATHERS)
        return parts[-1]


def traced_forward(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and (site := vars(module).get(SITE)) and (sites := site.sites):
        try:
            if kwargs or len(args) != 1:
                raise UnsupportedError("it was called with more than its input, or by keyword")
            return _fused(site, sites.kernels, module, args[0])
        except (UnsupportedError, KernelError) as reason:
            if str(reason) not in (GATHERS, EMPTY):
                sites.count(f"{type(module).__name__}: {reason}")
    return original(module, *args, **kwargs)


def _fused(site: Site, kernels: Kernels | None, module: nn.Module, x: Tensor) -> Tensor:
    if type(x) not in PLAIN or x.is_nested or x.layout is not torch.strided or x.is_meta:
        raise UnsupportedError("its input is no plain tensor")
    # Training runs under autocast, and torch's checkpointing sets dispatch modes.
    if mode := compat.intercepting_mode(counts_dispatch_modes=kernels is None):
        raise UnsupportedError(mode)
    device = x.device
    kind = "cpu" if x.is_cpu else device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if autocast and not kernels:
        raise UnsupportedError("autocast is on")
    fit, weights = site.fit(module, x.dtype, device, autocast)
    part = site.summing_part(fit.form)
    # With what `fit` goes by, these are all the checks that the ops would make, which cost more than a token's norm.
    if not x.numel():
        raise UnsupportedError(EMPTY)
    if not x.ndim or fit.width not in (None, x.shape[-1]):
        raise UnsupportedError("its input has another width than its weights")
    places = _addresses(weights, device)
    if kernels:
        return fit.form.train(kernels, x, weights, fit.dtype, autocast)
    if needs_grad(x, *weights):
        raise UnsupportedError("gradients are needed")
    out = fit.infer(x, weights, places)
    return out if part is None else part.total(out)


def _addresses(weights: Weights, device: torch.device) -> list[int]:
    found = []
    for x in weights:
        if x is not None:
            is_dense = type(x) in PLAIN and x.layout is torch.strided and x.is_contiguous()
            if not (is_dense and x.device == device and (address := x.data_ptr())):
                raise UnsupportedError("its weights are not plain dense tensors on the device of its input")
            found.append(address)
    return found


def site_of(module: nn.Module) -> Site | None:
    site = vars(module).get(SITE)
    return site if site and site.sites else None

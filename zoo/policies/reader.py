"""Reads a model's modules as the weights that ops take, and refuses any module that it does not know."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from zoo import compat, ops
from zoo.compat.experts import DOWN, GATE_UP, are_plain
from zoo.compat.lora import base_of
from zoo.containers.parts import Rotary
from zoo.errors import UnsupportedError
from zoo.ops.quantized import Quantized
from zoo.policies.description import AttentionSpec, Concatenated, Experts, Interleaved, Separate

ACTIVATIONS: dict[str, ops.Activation] = {
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "QuickGELUActivation": "quick_gelu",
    "AccurateGELUActivation": "gelu_tanh",
    "BloomGelu": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}

PLAIN_LINEARS = ("FalconLinear",)


def is_linear(cls: type) -> bool:
    return cls in (nn.Linear, Conv1D) or cls.__name__ in PLAIN_LINEARS


class Reader:
    def __init__(self, module: nn.Module, prefix: str = "", claimed: set[int] | None = None) -> None:
        self.module, self.prefix = module, prefix
        self.claimed = set() if claimed is None else claimed  # the ids of the parameters that were read

    def within(self, path: str) -> Self:
        return type(self)(self.find(path), f"{self.prefix}{path}.", self.claimed)

    def find(self, path: str) -> Any:
        try:
            return attrgetter(path)(self.module)
        except AttributeError:
            raise UnsupportedError(f"there is no module {self.prefix}{path}") from None

    def has(self, path: str | None) -> bool:
        return path is not None and self.find(path) is not None

    def optional(self, read: Any, path: str | None, *args: Any) -> Any:
        return read(path, *args) if self.has(path) else None

    def linear(self, path: str) -> ops.Linear:
        module = self.find(path)
        if not is_linear(type(module)):
            raise self._unknown(path, "linear layer")
        weight = self._claim(module.weight)
        return ops.Linear(weight.t() if type(module) is Conv1D else weight, self._claim_any(module.bias))

    def has_experts(self, names: Experts | None) -> bool:
        return names is not None and names.experts in dict(self.module.named_modules())

    def router(self, path: str) -> ops.Linear:
        module = self.find(path)
        if not hasattr(module, "top_k") or getattr(getattr(module, "weight", None), "ndim", None) != 2:
            raise self._unknown(path, "router")
        return ops.Linear(self._claim(module.weight))

    def experts(self, names: Experts) -> ops.Experts:
        module = self.find(names.experts)
        if not are_plain(module):
            raise self._unknown(names.experts, "mixture of experts")
        gate_up, down = (self._claim(getattr(module, name)) for name in (GATE_UP, DOWN))
        top_k, normalizes = self._routing(names.router)
        count = base_of(self.find(names.router)).weight.shape[0]  # under ep_size the module holds only some
        if not 0 < top_k <= count:
            raise UnsupportedError(f"{self.prefix}{names.router} chooses {top_k} of {count} experts")
        return ops.Experts(gate_up, down, self.activation(f"{names.experts}.act_fn"), top_k, normalizes)

    def _routing(self, path: str) -> tuple[int, bool]:
        router = base_of(self.find(path))
        return router.top_k, bool(getattr(router, "norm_topk_prob", True))

    def table(self, path: str) -> Tensor:
        module = self.find(path)
        if not isinstance(module, nn.Embedding) or module.max_norm is not None:
            raise self._unknown(path, "embedding")
        return self._claim(module.weight)

    def table_scale(self, path: str) -> float:
        """What an embedding multiplies its rows by. It rounds that to their type first."""
        module = self.find(path)
        scale = getattr(module, "embed_scale", 1.0)
        return float(scale.to(module.weight.dtype) if isinstance(scale, Tensor) else scale)

    def norm(self, path: str, adds_one: bool = False) -> ops.Norm:
        module = self.find(path)
        if type(module) is nn.LayerNorm:
            return ops.Norm("layer", module.eps, self._claim_any(module.weight), self._claim_any(module.bias))
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")) or eps is None:
            raise self._unknown(path, "norm")
        return ops.Norm("rms_plus_one" if adds_one else "rms", eps, self._claim_any(module.weight))

    def activation(self, path: str) -> ops.Activation:
        module = self.find(path)
        if type(module) is nn.GELU:
            return "gelu_tanh" if module.approximate == "tanh" else "gelu"
        if type(module).__name__ not in ACTIVATIONS:
            raise self._unknown(path, "activation")
        return ACTIVATIONS[type(module).__name__]

    def rotary(self, path: str, kinds: Sequence[str], device: torch.device) -> Rotary:
        try:
            scales, limits, sources = zip(*(compat.rope_settings(self.find(path), kind) for kind in kinds), strict=True)
        except (AttributeError, KeyError, TypeError):
            raise self._unknown(path, "rotary embedding") from None
        return Rotary(dict(zip(kinds, scales, strict=True)), min(filter(None, limits), default=None), sources, device)

    def qkv(self, layout: Separate | Concatenated | Interleaved, spec: AttentionSpec) -> ops.QKV:
        dim, counts, run = spec.head_dim, (spec.heads, spec.kv_heads, spec.kv_heads), 1
        if isinstance(layout, Separate):
            linears = [self.linear(path) for path in (layout.query, layout.key, layout.value)]
            firsts, stride, features = (0, 0, 0), dim, [count * dim for count in counts]
        else:
            linears, features = [self.linear(layout.path)] * 3, [sum(counts) * dim] * 3
            if isinstance(layout, Concatenated):
                firsts, stride = (0, spec.heads * dim, (spec.heads + spec.kv_heads) * dim), dim
            else:
                run = spec.heads // spec.kv_heads
                firsts, stride = (0, run * dim, (run + 1) * dim), (run + 2) * dim
        if [linear.features for linear in linears] != features or spec.heads % spec.kv_heads:
            heads = f"{spec.heads} query and {spec.kv_heads} KV heads of size {dim}"
            raise UnsupportedError(f"the projections of {self.prefix[:-1]} do not hold {heads}")
        return ops.QKV(*map(ops.Heads, linears, counts, firsts, [stride] * 3, (run, 1, 1)))

    def _claim(self, parameter: Tensor) -> Tensor:
        if type(parameter) not in (nn.Parameter, Quantized) or parameter.layout != torch.strided:
            raise UnsupportedError(f"a weight in {self.prefix or 'the model'} is not an ordinary dense parameter")
        self.claimed.add(id(parameter))
        return parameter.detach()  # holds the memory, even if the parameter is given other data

    def _claim_any(self, parameter: Tensor | None) -> Tensor | None:
        return None if parameter is None else self._claim(parameter)

    def _unknown(self, path: str, role: str) -> UnsupportedError:
        kind = type(self.find(path)).__name__
        return UnsupportedError(f"{self.prefix}{path} is a {kind}, and zoo has no fused form of that {role}")

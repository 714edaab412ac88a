"""Reads the modules within a block as the parts of its container."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zoo import ops
from zoo.containers.blocks import Called, ConvContainer, Layer, LinearContainer
from zoo.errors import UnsupportedError
from zoo.ops.diffusion import Conv, GroupNorm
from zoo.ops.quantized import Quantized
from zoo.policies.reader import ACTIVATIONS

# A module's or a processor's class by name, if it is the library's own and nothing needs it to be called.
# Anything else gets a description, such as "Linear with a hook".
KindOf = Callable[[Any], str]


class BlockReader:
    def __init__(self, block: Any, kind_of: KindOf) -> None:
        self.block, self.kind_of = block, kind_of
        self.bypassed: list[nn.Module] = []  # the container does their work
        self.weights: list[Tensor] = []

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise UnsupportedError(f"there is no fused form of {what}")

    def bypass(self, module: Any, *kinds: str) -> Any:
        if (kind := self.kind_of(module)) not in kinds:
            raise UnsupportedError(f"the block holds a {kind} where zoo fuses a plain {kinds[0]}")
        self.bypassed.append(module)
        return module

    def attempt(self, read: Callable[..., Any], *args: Any) -> Any:
        """None for a part that cannot be fused, and so has to be called."""
        modules, weights = len(self.bypassed), len(self.weights)
        try:
            return read(*args)
        except UnsupportedError:
            del self.bypassed[modules:], self.weights[weights:]
            return None

    def linear(self, module: Any, *, before: Any = None, after: Any = None) -> Layer:
        """With the dropout that comes before or after it."""
        first, last = self.dropout(before), self.dropout(after)
        if first or last:
            return Called(nn.Sequential(*(part for part in (first, module, last) if part is not None)))
        return self.attempt(lambda: self.plain_linear(self.bypass(module, "Linear"))) or Called(module)

    def conv(self, module: Any) -> Layer:
        return self.attempt(lambda: self.plain_conv(self.bypass(module, "Conv2d"))) or Called(module, takes_images=True)

    def plain_linear(self, module: Any) -> LinearContainer:
        return LinearContainer(ops.Linear(*self.weight_and_bias(module)))

    def plain_conv(self, module: Any) -> ConvContainer:
        weight, bias = self.weight_and_bias(module)
        self.require(module.padding_mode == "zeros", f"{module.padding_mode} padding")
        self.require(module.groups == 1 and module.dilation == (1, 1), "a grouped or dilated convolution")
        pairs = weight.shape[2:], module.stride, module.padding
        self.require(all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs), "this stride or padding")
        is_square = all(first == second for first, second in pairs)
        self.require(is_square, "a convolution that differs between its axes")
        return ConvContainer(Conv(weight, bias, module.stride[0], tuple(module.padding)))

    def group_norm(self, module: Any) -> GroupNorm:
        return self.plain_group_norm(self.bypass(module, "GroupNorm"))

    def plain_group_norm(self, module: Any) -> GroupNorm:
        return GroupNorm(module.num_groups, module.eps, *self.weight_and_bias(module))

    def layer_norm(self, module: Any) -> ops.Norm:
        self.require(len(self.bypass(module, "LayerNorm").normalized_shape) == 1, "a LayerNorm over several axes")
        return ops.Norm("layer", module.eps, *self.weight_and_bias(module))

    def activation(self, module: Any) -> ops.Activation:
        return ACTIVATIONS[self.kind_of(self.bypass(module, *ACTIVATIONS))]

    def dropout(self, module: Any) -> nn.Module | None:
        """None if it does nothing."""
        is_idle = module is None or (self.kind_of(module) == "Dropout" and not (module.training and module.p))
        return None if is_idle else module

    def dropout_rate(self, module: Any) -> float:
        """For a container that drops out by itself."""
        return float(module.p) if self.bypass(module, "Dropout").training else 0.0

    def weight_and_bias(self, module: Any) -> tuple[Any, Any]:
        pair = module.weight, module.bias
        for tensor in pair:
            if tensor is not None:
                is_dense = type(tensor) in (nn.Parameter, Tensor, Quantized) and tensor.layout == torch.strided
                self.require(is_dense and tensor.dtype in ops.DTYPES, "a weight that is no ordinary float tensor")
                self.weights.append(tensor)
        return pair

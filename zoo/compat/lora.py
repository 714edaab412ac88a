"""Reads PEFT's wrappers as the plain layers that they amount to, and changes none of them. Imports nothing of PEFT."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.compat import class_before_sharding
from zoo.errors import UnsupportedError

LINEAR, *_ = LAYERS = [f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper")]
COPIES = "peft.utils.other.ModulesToSaveWrapper"
MODELS = {f"peft.peft_model.PeftModel{task}" for task in ("", "ForCausalLM", "ForSeq2SeqLM")}


def is_peft_model(model: nn.Module) -> bool:
    return _kind(model) in MODELS


def base_model(model: Any) -> Any:
    """The model whose `generate` a PEFT model calls. Any other model is returned as it is."""
    if not is_peft_model(model):
        return model
    if (config := model.active_peft_config).peft_type != "LORA":
        raise UnsupportedError(f"an adapter with a {type(config).__name__} is not merged")
    return model.get_base_model()


def is_adapter(module: Any) -> bool:
    """Whether it wraps a layer, as those of all of PEFT's methods do."""
    return "base_layer" in getattr(module, "_modules", ())


def base_of(module: Any) -> Any:
    """The module inside any adapters."""
    while is_adapter(module):
        module = module.base_layer
    return module


def is_plain_lora(module: Any) -> bool:
    """Whether it only adds to a linear layer's output, and so never reads that layer's weight."""
    return _kind(module) == LINEAR and not module.lora_variant and not module.merged


def unwrap(module: Any) -> tuple[nn.Module, tuple[Any, ...]]:
    """The module that is called now, and the LoRA layers around it."""
    layers = []
    while (kind := _kind(module)).startswith("peft."):
        if kind == COPIES:
            names = [] if module.disable_adapters else module.active_adapters
            is_replaced = names and all(name in module.modules_to_save for name in names)
            module = module.modules_to_save[names[0]] if is_replaced else module.original_module
        elif kind in LAYERS:
            _require_mergeable(module)
            layers.append(module)
            module = module.base_layer
        else:
            raise UnsupportedError(f"an adapter's {type(module).__name__} is not merged")
    return module, tuple(layers)


def adapting(layers: Sequence[Any], parameter: str) -> list[Any]:
    """Those that may change the parameter with this name."""
    return [x for x in layers if parameter == _target(x) or (parameter == "bias" and any(x.lora_bias.values()))]


def merge_into(
    target: Tensor, weight: Tensor, parameter: str, layers: Sequence[Any], cut: Callable[[Tensor, int], Tensor]
) -> None:
    """Sums in float32, so that the result is rounded once.

    Adapters are whole. `cut` takes what `weight` has of a tensor's dim 0, its outputs or rows, or of dim 1, its inputs.
    """
    adapters = [(layer, name) for layer in layers for name in _active(layer)]
    total = weight.to(torch.float32, copy=True) if adapters else weight
    for layer, name in adapters:
        if parameter != _target(layer):
            if layer.lora_bias[name]:
                total.add_(cut(layer.lora_B[name].bias, 0), alpha=layer.scaling[name])
        elif _kind(layer) == LINEAR:  # in place, at half the time of PEFT's delta
            rows = total.t() if layer.fan_in_fan_out else total
            up, down = cut(layer.lora_B[name].weight, 0), cut(layer.lora_A[name].weight, 1)
            rows.addmm_(up.float(), down.float(), alpha=layer.scaling[name])
            if name in layer.lora_variant:  # DoRA sets the length of each row
                rows *= (layer.lora_magnitude_vector[name].weight / torch.linalg.vector_norm(rows, dim=1))[:, None]
        else:
            total += cut(layer.get_delta_weight(name), 0)
    target.copy_(total)


def _kind(module: nn.Module) -> str:
    cls = class_before_sharding(module)
    return f"{cls.__module__}.{cls.__name__}"


def _target(layer: Any) -> str:
    return vars(layer).get("parameter_name", "weight")


def _active(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]


def _require_mergeable(layer: Any) -> None:
    if layer.disable_adapters and layer.merged:
        raise UnsupportedError("an adapter is both merged and disabled")
    for name in (names := _active(layer)):
        variant = type(layer.lora_variant[name]).__name__ if name in layer.lora_variant else None
        if variant and (variant != "DoraLinearVariant" or len(names) > 1):
            raise UnsupportedError(f"an adapter's {variant} is not merged")
        if layer.lora_bias[name] and getattr(layer.base_layer, "bias", None) is None:
            raise UnsupportedError("an adapter has a bias, and its layer has none to merge that into")

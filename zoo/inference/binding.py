"""Finds out whether whole steps of a model, from token to logits, can be replayed now."""

from typing import Any

from zoo import ops
from zoo.inference.head import read_head
from zoo.inject.injection import Binding, Fallback, injection_of
from zoo.inject.install import backbone_of


def bind_with_head(model: Any) -> tuple[Binding, ops.Linear] | None:
    """None if the call has to go through the model's `forward`."""
    backbone = backbone_of(model)
    if (injection := injection_of(backbone)) is None:
        return None
    try:
        binding = injection.for_call(backbone)
    except Fallback:
        return None  # each `forward` counts it
    try:
        with injection.lock:
            return binding, read_head(model, backbone, binding)
    except Fallback as reason:
        injection.count(str(reason))
        return None

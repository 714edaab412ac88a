"""Puts a model back as it was, if sharding it fails half-way."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from zoo.compat import fsdp


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    def contents(module: nn.Module) -> dict[str, object]:
        return {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}

    modules = [(module, type(module), contents(module)) for module in model.modules()]
    tensors = [
        (tensor, tensor.data, tensor.requires_grad)
        for tensor in (*model.parameters(), *model.buffers())
        if not tensor.is_meta
    ]
    try:
        yield
    except BaseException:
        for module, cls, saved in modules:
            module.__class__ = cls
            fsdp.forget(module)
            vars(module).clear()
            vars(module).update(saved)
        for tensor, data, is_trainable in tensors:
            tensor.data = data
            if tensor.requires_grad != is_trainable:
                tensor.requires_grad = is_trainable
        raise

"""Builds a model whose parameters have no memory yet."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from zoo.checkpoint.load import loading
from zoo.compat import pretrained


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Only parameters go to the meta device, each before it is initialized. Buffers are computed as usual."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        yield


def build_empty(loader: Any, config: Any, dtype: torch.dtype, revision: str | None, trust_remote_code: bool) -> Any:
    with parameters_on_meta():
        if issubclass(loader, PreTrainedModel):
            return pretrained.build_model(loader, config, dtype)
        is_remote = trust_remote_code and loader.__name__ in getattr(config, "auto_map", ())
        options = {"code_revision": revision} if is_remote else {}
        return loader.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code, **options)


def empty_model(name: str, config: Any, loader: Any, revision: str | None, trust_remote_code: bool) -> Any:
    """A transformers model on the meta device, buffers and all."""
    with loading(name), torch.device("meta"):
        return build_empty(loader, config, torch.float32, revision, trust_remote_code)

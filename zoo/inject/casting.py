"""Casts and moves a model, keeping wide what `from_pretrained` would."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zoo import compat
from zoo.compat import pretrained


def wanted_dtypes(model: nn.Module, dtype: torch.dtype | None) -> Iterator[tuple[Tensor, torch.dtype]]:
    """Each tensor, and its type as `from_pretrained` has it: RoPE's frequencies and a few weights are not narrowed."""
    models = [module for module in model.modules() if dtype and isinstance(module, PreTrainedModel)]
    wide = {
        id(x) for each in models for name, x in each.named_parameters() if pretrained.stays_float32(each, name, dtype)
    }
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if dtype is None or not tensor.is_floating_point() or compat.is_rope_buffer(name):
            yield tensor, tensor.dtype
        else:
            yield tensor, torch.float32 if id(tensor) in wide else dtype


def needs_conversion(model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> bool:
    return any((tensor.device, tensor.dtype) != (device, wanted) for tensor, wanted in wanted_dtypes(model, dtype))


def cast_and_move(model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
    if needs_conversion(model, dtype, device):
        dtypes = {id(tensor): wanted for tensor, wanted in wanted_dtypes(model, dtype)}

        def convert(tensor: Tensor) -> Tensor:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():  # or it could never train again
                return tensor.to(device, dtypes.get(id(tensor)))

        model._apply(convert)

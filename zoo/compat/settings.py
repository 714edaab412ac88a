"""Settings that decide what a module's call runs, and that no argument shows."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def attributes(module: nn.Module) -> dict[str, Any]:
    """Without torch's own tables of children, tensors and hooks."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def circumstances(device: torch.device) -> Hashable:
    """What this thread's calls of the libraries go by."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return (
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        device.type == "cuda" and torch.cuda.current_stream(device),
        *(library.fp32_precision for library in (cuda.matmul, cudnn.conv, mkldnn.matmul)),  # type: ignore[attr-defined]
        *(cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.matmul.allow_fp16_accumulation),
        *(cuda.matmul.allow_bf16_reduced_precision_reduction, cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        getattr(getattr(dispatch, "_AttentionBackendRegistry", None), "_active_backend", None),
    )

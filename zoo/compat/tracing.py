"""The private parts of torch that tracing a module leans on."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_tensor_op(function: Any) -> bool:
    """Whether it is one of torch's computations, and not a switch or a query such as `is_grad_enabled`."""
    name = getattr(function, "__name__", "")
    is_listed = hasattr(torch._C._VariableFunctions, name) or hasattr(torch._C._nn, name)
    home = str(getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", ""))
    return home == F.__name__ or (is_listed and home.partition(".")[0] == "torch")


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """For a result that nothing else holds. It is no view to autograd, which loses a view's hooks on an edit."""
    return torch.ops.aten._unsafe_view(x, shape)

"""What torch takes for a view of a quantized weight is a copy, so a write to it would be lost without a word."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo.errors import UnsupportedError

READ_ONLY = (
    "A quantized weight cannot be changed. Edit, resize, train or merge into the original model, and quantize that."
)


class WidenedView(Tensor):
    """An ordinary tensor that raises when it is written to, as do its own views."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            views = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls) and not x.is_inference()]
            versions = [view._version for view in views]
            result = func(*args, **kwargs or {})
            if versions != [view._version for view in views]:
                raise UnsupportedError(READ_ONLY)

            def guarded(x: Tensor) -> Tensor:
                is_view = type(x) is Tensor and any(torch._C._is_alias_of(x, view) for view in views)  # type: ignore[attr-defined]
                return x.as_subclass(cls) if is_view else x

            return tree_map_only(Tensor, guarded, result)

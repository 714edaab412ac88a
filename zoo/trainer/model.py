"""What a Trainer's methods get as `model`."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zoo import compat
from zoo.ops.training import LazyLogits
from zoo.parallel import World
from zoo.training.engine import Engine


def widened(tree: Any, keeps_lazy: bool = False) -> Any:
    """Half types as float32, in which losses and metrics get them under transformers' mixed precision."""

    def widen(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.bfloat16, torch.float16)
        return tensor.float() if is_half and not (keeps_lazy and isinstance(tensor, LazyLogits)) else tensor

    return compat.map_tensors(widen, tree)


def share_statistics(model: nn.Module, world: World) -> None:
    """Collective. Batch norms take rank 0's running statistics, so that an evaluation is of the model that is saved."""
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    with world.guard():
        for buffer in (buffer for norm in norms for buffer in norm.buffers(recurse=False) if world.size > 1):
            dist.broadcast(buffer, 0, world.group)


class OnEngine(nn.Module):
    """Wraps `module` as DDP would. Attributes that it lacks are the module's."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine, self.module = engine, engine.module
        # Label smoothing shifts the labels only for the class names of causal models, and FSDP2 renames the class.
        for module in filter(compat.is_sharded, engine.module.modules()):
            vars(module)["_get_name"] = partial(str, compat.class_before_sharding(module).__name__)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.engine(*args, **kwargs)
        # Widening the logits that the fused loss has put off would compute them.
        return output if self.engine.dtype == torch.float32 else widened(output, keeps_lazy=True)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.engine.generate(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.engine.zero_grad()

    def to(self, *args: Any, **kwargs: Any) -> "OnEngine":
        """`bf16_full_eval` asks for the compute type, which the engine uses anyway. The masters must stay."""
        return self

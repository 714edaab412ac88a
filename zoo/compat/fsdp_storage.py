"""Has FSDP2 keep a parameter's shard in memory that zoo provides, and ask zoo for its values."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import alloc_storage

from zoo.compat import give_memory
from zoo.compat.fsdp import groups_of


class Shard:
    """This rank's rows of one parameter. In memory they are padded to the size of the first rank's."""

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self.master: Tensor = parameter.sharded_param
        self.shape: torch.Size = parameter.sharded_size
        self.padded_count: int = parameter.padded_sharded_param_size.numel()

    @property
    def padded(self) -> Tensor:
        return self._parameter._sharded_param_data

    def sharded(self, flat: Tensor) -> Tensor:
        """A view that is laid out and placed like the master."""
        return self._parameter.to_sharded_dtensor(flat[: self.shape.numel()].view(self.shape))

    def move_to(self, padded: Tensor) -> None:
        """Copies nothing. The master stays the same object."""
        moved: Any = self.sharded(padded)
        if self.master.is_meta:
            give_memory(self.master, moved)
        self._parameter.sharded_param._local_tensor = moved._local_tensor
        self._parameter._sharded_param_data = padded

    def supply_by(self, fill: Callable[[Tensor], None]) -> None:
        """Each gather calls `fill` on a flat tensor of the padded size, on the device and in the compute type."""
        self._parameter.__class__, self._parameter.zoo_fill = _supplied(self._parameter.__class__), fill


def shards_by_unit(model: nn.Module) -> list[list[Shard]]:
    """In the order of `model.modules()`. It works before the units are joined."""
    states = (module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule))
    return [[Shard(parameter) for group in groups_of(state) for parameter in group.fsdp_params] for state in states]


@functools.cache
def _supplied(cls: type) -> type:
    def all_gather_inputs(self: Any) -> list[Tensor]:
        data = self._sharded_param_data
        if self.all_gather_outputs and self.all_gather_outputs[0].numel() == data.numel():
            # The only shard goes straight to its place. FSDP2 then copies that onto itself, which costs nothing.
            alloc_storage(values := self.all_gather_outputs[0])
        else:
            values = torch.empty_like(data, dtype=self.param_dtype or data.dtype, device=self.device)
        self.zoo_fill(values.data)
        return [values]

    return type(cls.__name__, (cls,), {"all_gather_inputs": property(all_gather_inputs)})

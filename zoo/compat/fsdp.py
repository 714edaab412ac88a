"""What ZeRO needs of FSDP2 that it does not make public. `root` is the outermost sharded module."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

reduce_scatter = getattr(torch.distributed, "reduce_scatter_single", torch.distributed.reduce_scatter_tensor)


def start(root: Any) -> None:
    """Joins the units into one tree, as the first forward pass would."""
    root._get_fsdp_state()._lazy_init()


def is_running(unit: Any) -> bool:
    return unit._get_fsdp_state()._training_state == TrainingState.FORWARD


def forget(module: nn.Module) -> None:
    _composable_state._module_state_mapping.pop(module, None)


def call_within(unit: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)` in the place of the unit's forward, with its weights gathered and its gradients reduced.

    So are those of units inside it, as spread experts are. They go outermost, which has them fetched ahead.
    """
    for module in unit.modules():
        if isinstance(module, FSDPModule):
            function = partial(_call_as_forward, module, function)
    return function(x)


def _call_as_forward(unit: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    vars(unit)["_zoo_call"] = function
    register_fsdp_forward_method(unit, "_zoo_call")
    return vars(unit).pop("_zoo_call")(x)


def keep_gathered_in_state_dict(root: Any) -> None:
    """`state_dict` would reshard, and on one rank alone that leaves it to gather with no partner."""
    for group in _groups(root):
        for handle in group._module_to_pre_save_state_dict_hook_handle.values():
            handle.remove()


def end_pass(root: Any) -> None:
    """A pass that raised leaves units marked as running, and those would not be resharded."""
    context = root._get_fsdp_state()._state_ctx
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
    for part in (*context.all_states, *_groups(root)):
        part._training_state = TrainingState.IDLE


def end_prefetching(root: Any) -> None:
    """A backward pass fetches ahead by a record of the forward passes, which grows apart where ranks do."""
    for group in _groups(root):
        group.wait_for_unshard()  # what a failed pass has fetched would be used later, whatever the weights are then
        group.comm_ctx.post_forward_order.clear()
        group._post_forward_indices.clear()


def reduce_held_gradients(root: Any) -> None:
    """Unit by unit, in a fixed order."""
    root._get_fsdp_state()._root_post_backward_final_callback()


class Weight:
    """One trainable parameter. Its whole gradient is held in either of two places until it is reduced."""

    def __init__(self, parameter: Any, is_outermost: bool) -> None:
        self._parameter, self.is_outermost = parameter, is_outermost
        self.master: Tensor = parameter.sharded_param

    @property
    def whole(self) -> Tensor | None:
        """None until it was first gathered."""
        return getattr(self._parameter, "_unsharded_param", None)

    @property
    def held(self) -> Tensor | None:
        accumulated, whole = self._parameter.unsharded_accumulated_grad, self.whole
        return whole.grad if accumulated is None and whole is not None else accumulated

    def hold(self, dtype: torch.dtype) -> None:
        """Readies it to be reduced in `dtype`, as zeros if this rank has no gradient."""
        whole = self._parameter._unsharded_param
        self._parameter.accumulate_unsharded_grad_if_needed()
        held = self.held
        held = torch.zeros(whole.shape, dtype=dtype, device=whole.device) if held is None else held.to(dtype)
        whole.grad, self._parameter.unsharded_accumulated_grad = None, held

    def drop(self) -> None:
        self._parameter.unsharded_accumulated_grad = None
        if (whole := self.whole) is not None:
            whole.grad = None


def trainable_weights(root: Any) -> list[Weight]:
    pairs = ((parameter, root in group.modules) for group in _groups(root) for parameter in group.fsdp_params)
    return [Weight(*pair) for pair in pairs if pair[0].sharded_param.requires_grad]


def groups_of(state: Any) -> Iterator[Any]:
    """Of one unit's parameters. Older releases of torch have at most one."""
    return filter(None, state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])


def _groups(root: Any) -> Iterator[Any]:
    return (group for state in root._get_fsdp_state()._state_ctx.all_states for group in groups_of(state))

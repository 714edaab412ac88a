"""What a profile needs of torch that it does not make public."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.compat import fsdp, is_sharded

OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class LookingMode(TorchDispatchMode):
    """Changes no result, so zoo need not take its slow path for it."""

    zoo_only_looks = True
    supports_higher_order_operators = True


def parts_of_operator(operator: Any) -> Callable[..., Any] | None:
    """What torch would run for one that is only made of others. Inference mode hands such a one to a mode whole."""
    name, has = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name) or not has(name, "CompositeImplicitAutograd"):
        return None
    if any(has(name, key) for key in OWN_KERNELS):
        return None
    # Not `decompose`, which prefers the compiler's Python forms. Those may round otherwise.
    return lambda *args, **kwargs: operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def next_node_number() -> int:
    """That which this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """None outside of a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def running_backward_pass() -> int:
    """Its number, or -1."""
    return torch._C._current_graph_task_id()


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def trace_range(name: str) -> AbstractContextManager[Any]:
    """As `record_function`, but with no operator of its own for a dispatch mode to see."""
    return torch._C._profiler._RecordFunctionFast(name)


def is_profiler_on() -> bool:
    return torch.autograd._profiler_enabled()


def words_at(address: int, count: int, device: torch.device) -> list[int]:
    """The int64 values that lie there in the device's memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, 8 * count)
    return torch.empty(0, dtype=torch.int64, device=device).set_(storage).tolist()


def local_part(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def sharded_weights(model: nn.Module) -> Iterator[tuple[str, Tensor, Tensor | None, Tensor | None]]:
    """Each one's name, shard, gathered copy and gradient that is yet to be reduced. A model shows one of these."""
    if (root := next(filter(is_sharded, model.modules()), None)) is None:
        return
    for parameter in (parameter for group in fsdp._groups(root) for parameter in group.fsdp_params):
        weight = fsdp.Weight(parameter, is_outermost=False)
        yield parameter._param_fqn or "", weight.master, weight.whole, weight.held

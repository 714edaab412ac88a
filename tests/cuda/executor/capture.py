"""A CUDA graph, on the CPU: launches and torch ops are replayed with frozen pointers and arguments."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.compat import tensors_in

aten = torch.ops.aten
# Each of these waits for the GPU or copies from the host, which a capture does not allow.
HOST_FUNCTIONS = {Tensor.tolist, Tensor.cpu, Tensor.numpy, torch.tensor, torch.as_tensor, torch.frombuffer}
HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
COMPOSITE = (
    torch._C.DispatchKey.CompositeImplicitAutograd
)  # in inference mode such ops arrive whole; `reshape` may copy
ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}


class HostSync(RuntimeError):
    pass


class ForbidHostFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in HOST_FUNCTIONS:
            raise HostSync(f"{function.__name__} waits for the host")
        return function(*args, **(kwargs or {}))


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self._nodes, self._pool = [], [], []

    @contextmanager
    def recording(self):
        with ForbidHostFunctions(), self:
            yield

    def add_launch(self, launch, run):
        self.launches.append(launch)
        self._nodes.append(run)

    def add_node(self, run):
        self._nodes.append(run)

    def replay(self):
        # On a GPU other graphs of the pool write over all that was allocated during the capture.
        with torch.inference_mode():
            for tensor in self._pool:
                tensor.fill_(torch.nan if tensor.is_floating_point() or tensor.is_complex() else -1)
            for node in self._nodes:
                node()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if waits_for_host(op, args):
            raise HostSync(f"{op} waits for the host")
        if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable:  # nothing runs during a capture
            self._nodes.append(lambda: op(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = op(*args, **kwargs)
        self._pool += tensors_in(result)
        if op.overloadpacket not in ALLOCATIONS:
            self._nodes.append(lambda: list(map(Tensor.copy_, tensors_in(result), tensors_in(op(*args, **kwargs)))))
        return result


def waits_for_host(op, args):
    if op is aten.index.Tensor:  # only a mask makes the shape depend on values
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool(HOST_TAGS & set(op.tags))

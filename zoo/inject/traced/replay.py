"""On a CPU, making a small call's launches takes longer than the original code does. So the last ones are kept."""

import torch
from torch import Tensor

from zoo.inject.traced.forms import Form, Weights
from zoo.ops.cpu import CpuBackend, Recorder, addresses

MAX_ELEMENTS = 1 << 14  # of the input


class SmallCall:
    """Holds no weight, so it may run only once the weights are known to lie where they lay."""

    def __init__(self, form: Form, backend: CpuBackend, x: Tensor, weights: Weights, dtype: torch.dtype) -> None:
        self._backend, self._recorder = backend, Recorder(backend)
        with torch.inference_mode(False), torch.no_grad():  # later calls write to it from outside inference mode
            self._input = torch.empty_like(x)
            self._result = form.infer(self._recorder, self._input, weights, dtype)
        self._recorder.tensors.clear()
        self._launches = addresses(self._recorder.launches)

    def run(self, x: Tensor) -> Tensor:
        self._input.copy_(x)
        self._backend.run(self._launches)
        return self._result.clone()

"""Training on a GPU. Products go to cuBLAS."""

from zoo.ops.cuda import CudaBackend
from zoo.ops.training.native import NativeKernels


class CudaKernels(NativeKernels):
    def __init__(self, backend: CudaBackend) -> None:
        super().__init__(backend, backend.gpu.device)

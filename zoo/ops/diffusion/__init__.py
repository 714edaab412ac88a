"""The fused ops of diffusion models and encoders. All but `fingerprint` are differentiable."""

import functools

from zoo.ops.diffusion.cpu import CpuOps
from zoo.ops.diffusion.cuda import CudaOps
from zoo.ops.diffusion.operands import Conv, GroupNorm
from zoo.ops.diffusion.packing import Packing
from zoo.ops.diffusion.reference import DiffusionOps
from zoo.ops.training import Kernels
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.training.cuda import CudaKernels

__all__ = ["Conv", "DiffusionOps", "GroupNorm", "Packing", "diffusion_ops"]


@functools.cache
def diffusion_ops(kernels: Kernels) -> DiffusionOps:
    if isinstance(kernels, CpuKernels):
        return CpuOps(kernels)
    return CudaOps(kernels) if isinstance(kernels, CudaKernels) else DiffusionOps(kernels)

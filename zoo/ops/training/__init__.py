"""The fused ops of training. A `Kernels` object is passed along, as backward passes run on torch's own threads."""

import functools

from zoo.ops.backends import Backend
from zoo.ops.cpu import CpuBackend
from zoo.ops.cuda import CudaBackend
from zoo.ops.training.cpu import CpuKernels
from zoo.ops.training.cuda import CudaKernels
from zoo.ops.training.dropout import NO_DROPOUT, Dropout
from zoo.ops.training.logits import LazyLogits, lazy_logits
from zoo.ops.training.lookup import tied_lookup
from zoo.ops.training.loss import linear_cross_entropy
from zoo.ops.training.operands import AdamStep, AdamTensor, Branch, Sequences
from zoo.ops.training.products import project
from zoo.ops.training.reference import Kernels

__all__ = [
    "NO_DROPOUT",
    "AdamStep",
    "AdamTensor",
    "Branch",
    "Dropout",
    "Kernels",
    "LazyLogits",
    "Sequences",
    "kernels_for",
    "lazy_logits",
    "linear_cross_entropy",
    "project",
    "tied_lookup",
]


@functools.cache
def kernels_for(backend: Backend) -> Kernels:
    if isinstance(backend, CpuBackend):
        return CpuKernels(backend)
    return CudaKernels(backend) if isinstance(backend, CudaBackend) else Kernels()

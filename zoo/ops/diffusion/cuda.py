from zoo.ops.diffusion.native import NativeOps


class CudaOps(NativeOps):
    pass

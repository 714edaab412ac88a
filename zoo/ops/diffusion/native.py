from zoo.ops.diffusion.reference import DiffusionOps


class NativeOps(DiffusionOps):
    pass

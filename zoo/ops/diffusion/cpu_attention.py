from zoo.ops.diffusion.reference import DiffusionOps

attend = DiffusionOps.attention

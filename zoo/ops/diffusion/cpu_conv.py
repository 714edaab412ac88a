from zoo.ops.diffusion.reference import DiffusionOps

convolve, multiply = DiffusionOps.conv, DiffusionOps.linear

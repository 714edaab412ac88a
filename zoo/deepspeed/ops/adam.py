"""`deepspeed.ops.adam`: zoo's fused Adam, which runs wherever the weights are, under DeepSpeed's two signatures."""

from typing import Any

import torch

from zoo import ops
from zoo.deepspeed import refusals
from zoo.ops.training import Kernels, kernels_for
from zoo.training.adamw import FusedAdamW
from zoo.training.selfcheck import trusted_kernels

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
__getattr__ = refusals.for_module(__name__)


def _kernels_on(device: torch.device) -> Kernels:
    if device.type == "cpu":  # where offloaded shards lie, even if ZOO_BACKEND names the GPU
        return kernels_for(ops.select_backend(device, is_offload=True))
    return trusted_kernels(device, torch.float32, verify=True)


class FusedAdam(FusedAdamW):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, _kernels_on, adam_w_mode, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        corrects = all(group.get("bias_correction", bias_correction) for group in self.param_groups)
        for name, is_given in (("amsgrad", amsgrad), ("bias_correction=False", not corrects)):
            refusals.refuse_keyword(type(self).__name__, name, is_given, "Leave it out, or use a torch optimizer.")


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)

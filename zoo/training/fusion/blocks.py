"""Training the models that are fused block by block: diffusion models, encoders and T5."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat, ops
from zoo.errors import UnsupportedError
from zoo.inject.blocks.plan import BlockPlan, Survey
from zoo.inject.blocks.probe import Read
from zoo.inject.blocks.state import Block, Fusion
from zoo.parallel import World
from zoo.policies.blocks.form import BlockPolicy
from zoo.training.fusion.state import Training, training_of

UNPROBED = "a block was not probed for this call, which only init_training can do"


class TrainingFusion(Fusion):
    """Probes only until its verdicts are settled: after that the weights may be sharded, and the ranks apart."""

    def __init__(self, policy: type[BlockPolicy], verify: bool, training: Training, device: torch.device) -> None:
        super().__init__(policy, graph=False, verify=verify, trains=True)
        self._training, self._is_settled = training, False
        if training.kernels.name == ops.REFERENCE.name:  # perhaps because the kernels failed their check
            self.backends[device] = ops.REFERENCE

    def count(self, reason: str) -> None:
        self._training.count(reason)

    def prove(
        self, block: Block, module: nn.Module, dtype: torch.dtype, device: torch.device, read: Read = Tensor.detach
    ) -> None:
        if self.verify and self._is_settled and (block.kind, dtype, device) not in self._refusals:
            raise UnsupportedError(UNPROBED)
        super().prove(block, module, dtype, device, read)

    def settle(self, dtype: torch.dtype, world: World) -> None:
        """Collective. What one rank refuses, all do. The probe of a half type has covered float32."""
        for verdicts in world.gather({key[0]: refusal for key, refusal in self._refusals.items()}):
            for kind, refusal in verdicts.items():
                for key in ((kind, dtype, world.device), (kind, torch.float32, world.device)):
                    self._refusals[key] = self._refusals.get(key) or refusal
        self._is_settled = True


def plan_blocks(
    model: nn.Module, policy: type[BlockPolicy], training: Training, dtype: torch.dtype, world: World, read: Read | None
) -> tuple[BlockPlan, Survey]:
    """Collective. Leaves the model in training mode."""
    fusion = TrainingFusion(policy, read is not None, training, world.device)
    plan = BlockPlan(model, fusion)
    with world.together():
        for mode in (False, True):  # dropout changes which blocks are called
            model.train(mode)
            plan.survey(dtype, world.device, read or Tensor.detach)
    fusion.settle(dtype, world)
    survey = plan.survey(dtype, world.device)
    survey.skipped = {path: reason for found in world.gather(survey.skipped) for path, reason in found.items()}
    survey.fused = {path: name for path, name in survey.fused.items() if path not in survey.skipped}
    return plan, survey


def block_units(plan: BlockPlan) -> list[nn.Module]:
    """The innermost members of lists that hold a block of several layers. No container bypasses one of those."""
    blocks = {module for module in plan.blocks if any(module.children())}
    lists = (module for module in plan.model.modules() if isinstance(module, nn.ModuleList))
    members = {member: None for found in lists for member in found.children() if blocks & set(member.modules())}
    shared = {plan.model.get_submodule(path) for path in plan.fusion.policy.shared}
    return [member for member in members if members.keys() & member.modules() == {member} and member not in shared]


def direct_call(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline or a `loss_fn` may call this by way of neither the engine nor the outermost `forward`."""
    if (training := training_of(model)) is None:
        return original(model, *args, **kwargs)
    half = next((x for x in compat.tensors_in((args, kwargs)) if x.dtype in (torch.bfloat16, torch.float16)), None)
    with training.entering():
        if half is None or torch.is_autocast_enabled(half.device.type):
            return original(model, *args, **kwargs)
        with torch.autocast(half.device.type, half.dtype, cache_enabled=False):  # the masters are float32
            return original(model, *args, **kwargs)


def viewless_forward(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 hooks the results of a unit, and a view loses its hooks if it is edited in place."""
    result = original(module, *args, **kwargs)
    if training_of(module) is None:
        return result
    return compat.map_tensors(lambda x: _Alias.apply(x) if x.requires_grad and x._base is not None else x, result)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad

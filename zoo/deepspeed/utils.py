"""`deepspeed.utils`. All ranks call the `safe_` functions together."""

import logging
from collections.abc import Container

import torch.distributed as dist
from torch import Tensor

from zoo.deepspeed import parameters, refusals
from zoo.deepspeed.data import RepeatingLoader
from zoo.errors import InputError
from zoo.observe.logs import log as logger
from zoo.training.engine import Engine

__all__ = [
    "RepeatingLoader",
    "log_dist",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
]
__getattr__ = refusals.for_module(__name__)


def log_dist(message: str, ranks: Container[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on `ranks`, among which -1 stands for all."""
    if not dist.is_initialized() or (ranks and (-1 in ranks or dist.get_rank() in ranks)):
        logger.log(level, message)


def _find(param: Tensor, call: str) -> tuple[Engine, str]:
    if (found := parameters.find(param)) is None:
        raise InputError(f"{call}() was given no parameter of an engine. Call zoo.deepspeed.initialize first.")
    known, name = found
    known.require_closed(f"{call}()", name)
    return known.engine, name


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    engine, name = _find(param, "safe_get_full_fp32_param")
    return engine.full_parameter(name).float()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    engine, name = _find(param, "safe_set_full_fp32_param")
    engine.set_full_parameter(name, value)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """As in DeepSpeed, and unlike `engine.full_grad`, it is still multiplied by float16's loss scale."""
    engine, name = _find(param, "safe_get_full_grad")
    grad = engine.full_grad(name)
    return None if grad is None else grad.mul_(engine.loss_scale)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    engine, name = _find(param, "safe_set_full_grad")
    engine.set_full_grad(name, value.float() / engine.loss_scale if isinstance(value, Tensor) else value)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    engine, name = _find(param, "safe_get_full_optimizer_state")
    return engine.full_optimizer_state(name, optim_state_key)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    engine, name = _find(param, "safe_set_full_optimizer_state")
    engine.set_full_optimizer_state(name, optim_state_key, value)

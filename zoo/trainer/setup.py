"""Checks a Trainer's arguments, and starts its engine when it is first needed."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers
from transformers.utils import is_accelerate_available

from zoo.errors import ArgumentError, InputError, UnsupportedError
from zoo.inference.api import choose_world
from zoo.parallel.layout import Layout
from zoo.trainer.arguments import check_arguments, check_launch
from zoo.trainer.config import TrainerConfig
from zoo.trainer.export import require_exportable
from zoo.trainer.model import OnEngine
from zoo.trainer.optimizers import check_optim, choose_optimizer, is_sharded, keep_optimizer
from zoo.training.api import init_training
from zoo.training.engine import Engine

OVERRIDDEN = (
    *("_move_model_to_device", "_wrap_model", "_prepare_for_training", "_clip_grad_norm", "_get_grad_norm"),
    *("_save_optimizer_and_scheduler", "_load_from_checkpoint", "_load_best_model", "_save"),
)
OPTIMIZER_ARGUMENTS = (
    "optim",
    "optim_args",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)


def _require_private_methods() -> None:
    """If transformers renamed one, its loop would pass over the engine without a word."""
    if missing := [name for name in OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
        raise UnsupportedError(
            f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, which zoo.Trainer builds "
            "on. Upgrade zoo, or install an earlier transformers."
        )


class TrainerWithEngine(transformers.Trainer):
    _fixed: tuple[str, float]  # the compute type and the clipping that the engine was started with
    _first_arguments: dict[str, Any]
    model: Any
    optimizer: Any
    lr_scheduler: Any
    _created_lr_scheduler: bool

    def __init__(
        self, *args: Any, zoo_config: Mapping[str, Any] | str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> None:
        if not is_accelerate_available():
            raise UnsupportedError("zoo.Trainer needs accelerate, as transformers.Trainer does: pip install accelerate")
        _require_private_methods()
        self.engine: Engine | None = None  # until the first run or evaluation
        self._source = zoo_config
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """The constructor calls this first, before it touches the model."""
        from zoo.trainer.accelerator import EngineAccelerator  # accelerate is an extra

        args = self.args
        if not isinstance(self.model, torch.nn.Module | None):
            raise ArgumentError(
                f"Trainer takes a loaded model, not a {type(self.model).__name__}. Load it with from_pretrained."
            )
        check_arguments(args)
        self._world = world = choose_world("cpu" if args.device.type == "cpu" else args.device, None)
        with world.together():
            self._config = config = TrainerConfig(self._source, world.size)
            self._sizes, self._is_sharded = config.settings.sizes, is_sharded(config.settings, world.size)
        super().create_accelerator_and_postprocess()
        with world.together():
            check_launch(args, self.accelerator, world, self._sizes)
        world.require_same({"the layout": self._sizes})
        EngineAccelerator.adopt(self.accelerator, Layout.of(world, self._sizes))
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )
        self._check()

    @property
    def _has_engine(self) -> bool:
        return self.engine is not None and self.engine.module is self.model

    def _check(self) -> None:
        with self._world.together():
            self._config.check(self.args)
            check_optim(self.args, self._config, self._world.size)
            require_exportable(self.model, self._is_sharded and self._config.settings.stage == 3)
            if self._is_sharded and self.args.save_only_model and self.args.load_best_model_at_end:
                raise UnsupportedError(
                    "load_best_model_at_end reads a sharded model from what save_only_model leaves out. Remove one."
                )

    def _start(self, total_steps: int | None = None) -> Engine:
        """The engine lasts as long as the model and the optimizer do."""
        from zoo.trainer.accelerator import EngineOptimizer

        config, engine = self._config, self.engine
        keywords = config.keywords(self.args)
        fixed = keywords["dtype"], keywords["gradient_clipping"]
        if engine and self._has_engine and self.optimizer is self.accelerator.engine_optimizer:
            if fixed != self._fixed:
                raise InputError("max_grad_norm or the precision has changed since the first run. Make a new Trainer.")
            # transformers makes its optimizer only when the first run begins.
            for name in OPTIMIZER_ARGUMENTS if total_steps and not engine.global_step else ():
                if getattr(self.args, name) != self._first_arguments[name]:
                    raise InputError(f"{name} has changed since an evaluation made the optimizer. Set it before that.")
            self.model_wrapped = OnEngine(engine)
            return engine
        if config.has_decay_schedule:
            keywords["total_steps"] = total_steps or self._count_steps()
        self._operations = super().floating_point_ops({getattr(self.model, "main_input_name", ""): torch.empty(1)})
        with self._world.together():
            keywords |= self._choose_optimizer()[1]
            if self._is_sharded and isinstance(keywords["optimizer"], transformers.Adafactor):
                raise UnsupportedError(
                    'Adafactor needs whole weights. Pass zoo_config={"zero_optimization": {"stage": 0}}.'
                )
        self.engine = init_training(self.model, config.for_engine, device=self._world.device, **keywords)
        self._chosen_optimizer, self._fixed = keywords["optimizer"], fixed
        self._first_arguments = {name: getattr(self.args, name) for name in OPTIMIZER_ARGUMENTS}
        self.optimizer = self.accelerator.engine_optimizer = EngineOptimizer(self.engine)
        self.model_wrapped = OnEngine(self.engine)
        return self.engine

    def _choose_optimizer(self) -> tuple[Any, dict[str, Any]]:
        """The Trainer's, and what `init_training` is to get for it."""
        if self.optimizer is not None:
            return self.optimizer, keep_optimizer(self.optimizer, self._config)
        returned = self.create_optimizer()  # an override may return it, or set it, or both
        made, self.optimizer = self.optimizer or returned, None
        if self.optimizer_cls_and_kwargs:
            return made, keep_optimizer(made, self._config)
        return made, choose_optimizer(made, self.model, self.args, self._config)

    def _count_steps(self) -> int:
        if self.train_dataset is None:
            return 1
        return self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]

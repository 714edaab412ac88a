"""The loop stays transformers' own. This class gives it a model, an optimizer and an accelerator on zoo's engine."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import is_accelerate_available

from zoo.errors import InputError, UnsupportedError
from zoo.inference.api import choose_world
from zoo.parallel.layout import Layout
from zoo.trainer import checkpoints, pipeline
from zoo.trainer.arguments import check_arguments, check_launch
from zoo.trainer.config import TrainerConfig
from zoo.trainer.model import OnEngine, widened
from zoo.trainer.optimizers import check_optim, choose_optimizer, is_sharded, keep_optimizer
from zoo.training.api import init_training
from zoo.training.engine import Engine
from zoo.training.fusion.forward import dropping_outputs
from zoo.training.schedules import build_scheduler


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` on zoo's engine. `zoo_config` is a dict or a file in DeepSpeed's schema, whose "auto"
    values come from `args`. All ranks call `train`, `evaluate`, `predict` and `save_model`."""

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self, *args: Any, zoo_config: Mapping[str, Any] | str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> None:
        if not is_accelerate_available():
            raise UnsupportedError("zoo.Trainer needs accelerate, as transformers.Trainer does: pip install accelerate")
        _require_private_methods()
        self.engine: Engine | None = None  # until the first run or evaluation
        self._source, self._window = zoo_config, list[Any]()
        self._plain_state: checkpoints.PlainState | None = None
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """The constructor calls this first, before it touches the model."""
        from zoo.trainer.accelerator import EngineAccelerator  # accelerate is an extra

        args = self.args
        check_arguments(args)
        self._world = world = choose_world("cpu" if args.device.type == "cpu" else args.device, None)
        with world.together():
            self._config = config = TrainerConfig(self._source, world.size)
            self._is_sharded = is_sharded(config.settings, world.size)
        super().create_accelerator_and_postprocess()
        with world.together():
            check_launch(args, self.accelerator, world, config.settings.sizes)
        world.require_same({"the layout": config.settings.sizes})
        EngineAccelerator.adopt(self.accelerator, Layout.of(world, config.settings.sizes))
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )
        self._check()

    # ---- transformers' public methods ----

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._world.barrier()  # rank 0 may still be writing what the others are to resume from
        result = super().train(*args, **kwargs)
        self._world.barrier()
        return result

    def compute_loss_context_manager(self) -> ExitStack:
        stack = super().compute_loss_context_manager()
        stack.enter_context(dropping_outputs())
        return stack

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        step = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        if self._config.settings.sizes.pp == 1:
            return step(inputs)
        self._window.append(dict(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self._world.device)
        window, self._window = self._window, []
        return pipeline.train_window(self.accelerator, window, step)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def step(batch: Any) -> Any:
            result = super(Trainer, self).prediction_step(model, batch, *args, **kwargs)
            return widened(result)

        if self._config.settings.sizes.pp == 1:
            return step(inputs)
        return pipeline.predict_batch(self.accelerator, dict(inputs), step)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._config.settings.sizes.per_batch

    def floating_point_ops(self, inputs: Any) -> float:
        """This rank's share, as the Trainer adds them up."""
        given = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if self._config.settings.sizes.per_batch * self._config.settings.sizes.ep == 1 or given is None:
            return super().floating_point_ops(inputs)
        return self._operations * given.numel() / self._config.settings.sizes.per_batch

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.engine is None or self.engine.module is not self.model:
            return super().save_model(output_dir, _internal_call)
        folder = self.args.output_dir if output_dir is None else output_dir
        self.engine.save_pretrained(folder)
        with self._world.together():
            if self.args.should_save:
                tokenizer = getattr(self.data_collator, "tokenizer", None)
                if (processor := tokenizer if self.processing_class is None else self.processing_class) is not None:
                    processor.save_pretrained(Path(folder).expanduser())
                torch.save(self.args, Path(folder, TRAINING_ARGS_NAME).expanduser())
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    # ---- transformers' private methods. `_require_private_methods` checks that it still has each ----

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """The engine moves it a block at a time, since the whole may not fit."""

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> OnEngine:
        self._start()
        return self.model_wrapped

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._check()
        schedule = self._config.schedule(self.args, max_steps)
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        is_overridden = type(self).create_scheduler is not transformers.Trainer.create_scheduler
        if schedule and (self.lr_scheduler is not None or is_overridden):
            raise InputError("zoo_config has a scheduler, and the Trainer has one of its own. Give only one.")
        engine, self._window = self._start(max_steps), []
        if schedule:
            self.lr_scheduler, self._created_lr_scheduler = build_scheduler(schedule, self.optimizer), True
        else:
            self.create_scheduler(num_training_steps=max_steps)
        checkpoints.include(engine, self.lr_scheduler)
        plain, self._plain_state = self._plain_state, None
        if resume_from_checkpoint is not None and plain:
            plain.load(engine, self._given_optimizer, self.lr_scheduler, self._is_sharded, self._world)
        elif resume_from_checkpoint is not None:
            size = None if self.args.ignore_data_skip else self.get_total_train_batch_size(self.args)
            checkpoints.load(engine, resume_from_checkpoint, size)
        handler = self.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = self.model, self.optimizer, self.lr_scheduler
        handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _clip_grad_norm(self, model: Any) -> None:
        """The engine's step does that."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> torch.Tensor:
        return self.optimizer.grad_norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save(self._start(), output_dir, self.get_total_train_batch_size(self.args))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Comes before the engine starts. zoo's own checkpoints are loaded after that."""
        folder, self._plain_state = resume_from_checkpoint, None
        with self._world.together():
            checkpoints.require_resumable(folder)
            if checkpoints.is_own(folder):
                return
            if self._is_sharded and self.engine and self.engine.module is self.model:
                raise UnsupportedError(
                    f"{folder} is from transformers.Trainer, and this model is sharded already. "
                    "Resume before you train or evaluate, or with a new model."
                )
            self._plain_state = checkpoints.PlainState(folder)
            super()._load_from_checkpoint(folder, model)

    def _load_best_model(self) -> None:
        if checkpoints.is_own(folder := self.state.best_model_checkpoint):
            self._start().load_checkpoint(folder, checkpoints.TAG, weights_only=True)
        elif self._is_sharded:
            raise UnsupportedError(
                f"The best checkpoint, {folder}, is from transformers.Trainer, and this model is sharded. "
                "The run is complete; load that folder with from_pretrained."
            )
        else:
            super()._load_best_model()

    # ---- zoo's own ----

    def _check(self) -> None:
        with self._world.together():
            self._config.check(self.args)
            check_optim(self.args, self._config, self._world.size)
            if self._is_sharded and self.args.save_only_model and self.args.load_best_model_at_end:
                raise UnsupportedError(
                    "load_best_model_at_end reads a sharded model from what save_only_model leaves out. Remove one."
                )

    def _start(self, total_steps: int | None = None) -> Engine:
        """The engine lasts as long as the model and the optimizer do."""
        from zoo.trainer.accelerator import EngineOptimizer

        args, config, engine, given = self.args, self._config, self.engine, self.optimizer
        keywords = config.keywords(args)
        fixed = keywords["dtype"], keywords["gradient_clipping"]
        if engine is not None and engine.module is self.model and given is self.accelerator.engine_optimizer:
            if fixed != self._fixed:
                raise InputError("max_grad_norm or the precision has changed since the first run. Make a new Trainer.")
            self.model_wrapped = OnEngine(engine)
            return engine
        if config.has_decay_schedule:
            keywords["total_steps"] = total_steps or self._count_steps()
        self._operations = super().floating_point_ops({getattr(self.model, "main_input_name", ""): torch.empty(1)})
        try:
            with self._world.together():
                if given is not None or self.optimizer_cls_and_kwargs:
                    keywords |= keep_optimizer(given or self._make_optimizer(), args, config)
                else:
                    keywords |= choose_optimizer(self._make_optimizer(), self.model, args, config)
            self.engine = init_training(self.model, config.for_engine, device=self._world.device, **keywords)
        finally:
            self.optimizer = given
        self._given_optimizer, self._fixed = keywords["optimizer"], fixed
        self.optimizer = self.accelerator.engine_optimizer = EngineOptimizer(self.engine)
        self.model_wrapped = OnEngine(self.engine)
        return self.engine

    def _make_optimizer(self) -> Any:
        made = self.create_optimizer()  # an override may return it, or set it, or both
        return made if self.optimizer is None else self.optimizer

    def _count_steps(self) -> int:
        if self.train_dataset is None:
            return 1
        return self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]


OVERRIDDEN = (
    *("_move_model_to_device", "_wrap_model", "_prepare_for_training", "_clip_grad_norm", "_get_grad_norm"),
    *("_save_optimizer_and_scheduler", "_load_from_checkpoint", "_load_best_model"),
)


def _require_private_methods() -> None:
    """If transformers renamed one, its loop would pass over the engine without a word."""
    if missing := [name for name in OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
        raise UnsupportedError(
            f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, which zoo.Trainer builds "
            "on. Upgrade zoo, or install an earlier transformers."
        )

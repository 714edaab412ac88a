"""The loop stays transformers' own. This class gives it a model, an optimizer and an accelerator on zoo's engine."""

import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINING_ARGS_NAME

from zoo import checkpoint
from zoo.checkpoint.layout import original_classes
from zoo.errors import DistributedError, InputError, UnsupportedError, ZooWarning
from zoo.parallel import World
from zoo.trainer import checkpoints, export, pipeline
from zoo.trainer.model import share_statistics, widened
from zoo.trainer.setup import TrainerWithEngine
from zoo.training.engine import Engine
from zoo.training.fusion.forward import dropping_outputs
from zoo.training.schedules import build_scheduler


class Trainer(TrainerWithEngine):
    """A `transformers.Trainer` on zoo's engine. `zoo_config` is a dict or a file in DeepSpeed's schema, whose "auto"
    values come from `args`. All ranks call `train`, `evaluate`, `predict` and `save_model`."""

    _plain_state: checkpoints.PlainState | None = None  # of the run that is being resumed
    _window: list[Any]  # the micro-batches that wait for a pipeline's step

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
        if self._sizes.pp == 1:
            return step(inputs)
        self._window.append(dict(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self._world.device)
        window, self._window = self._window, []
        return pipeline.train_window(self.accelerator, window, step)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def step(batch: Any) -> Any:
            return widened(super(Trainer, self).prediction_step(model, batch, *args, **kwargs))

        if self._sizes.pp == 1:
            return step(inputs)
        return pipeline.predict_batch(self.accelerator, dict(inputs), step)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._sizes.per_batch

    def floating_point_ops(self, inputs: Any) -> float:
        """This rank's share, as the Trainer adds them up."""
        given = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if self._sizes.per_batch * self._sizes.ep == 1 or given is None or not self._has_engine:
            return super().floating_point_ops(inputs)
        return self._operations * given.numel() / self._sizes.per_batch

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.engine is None or not self._has_engine:
            return super().save_model(output_dir, _internal_call)
        folder = Path(self.args.output_dir if output_dir is None else output_dir).expanduser()
        is_checkpoint = _internal_call and output_dir is not None
        if is_checkpoint or not export.has_exact_copy(self.engine):
            try:
                self._export(self.engine, folder, self._world)
            except DistributedError as error:
                error.add_note(export.ALL_RANKS)
                raise
        elif self.args.should_save:  # scripts written for DDP may come here on rank 0 alone
            self._export(self.engine, folder, World(0, 1, 1, self._world.device))
        if is_checkpoint:
            with self._world.together():
                if self.args.should_save:
                    checkpoints.clear_stale(str(folder), self.args.save_only_model)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _export(self, engine: Engine, folder: Path, world: World) -> None:
        """`world` is the job's, or rank 0 alone, which then writes its own copy."""
        is_alone, is_plain = world is not self._world, not export.needs_transformers(self)
        if is_plain and is_alone:
            checkpoint.save_pretrained(self.model, folder, world, engine._stored_dtypes)
        elif is_plain:
            engine.save_pretrained(folder)
        state = None if is_plain or is_alone else engine.full_state_dict()
        with world.together():
            if self.args.should_save and is_plain:
                tokenizer = getattr(self.data_collator, "tokenizer", None)
                if (processor := tokenizer if self.processing_class is None else self.processing_class) is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
            elif self.args.should_save:
                with original_classes(self.model):
                    self._save(str(folder), state_dict=state)

    # ---- transformers' private methods. Each is in `setup.OVERRIDDEN` ----

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """The engine moves one that it shards a block at a time, since the whole may not fit. Subclasses also pass
        other models, such as a teacher."""
        is_own = self.model is None or model is self.model  # with `model_init` it is None at first
        if not (is_own and self._is_sharded):
            super()._move_model_to_device(model, device)

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        """For an evaluation."""
        if not (self._has_engine or self._sizes.pp > 1 or any(weight.requires_grad for weight in model.parameters())):
            message = "The model has no trainable weight, so each rank evaluates it whole, on its original code."
            warnings.warn(message, ZooWarning, stacklevel=4)
            return super()._wrap_model(model, training)
        engine = self._start()
        if engine._layout.mesh is None and self.args.ddp_broadcast_buffers is None:
            share_statistics(self.model, self._world)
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
            plain.load(engine, self._chosen_optimizer, self.lr_scheduler)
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
            if self._is_sharded and self._has_engine:
                raise UnsupportedError(
                    f"{folder} is from transformers.Trainer, and this model is sharded already. "
                    "Resume before you train or evaluate, or with a new model."
                )
            state = checkpoints.PlainState(folder, self.model)
            if self._has_engine:
                made, chosen = self.optimizer, self._chosen_optimizer
            else:
                made, keywords = self._choose_optimizer()
                chosen = keywords["optimizer"]
            state.check(made, chosen, self._config.settings, self._is_sharded)
        with self._world.together():
            super()._load_from_checkpoint(folder, model)
        self._plain_state = state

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

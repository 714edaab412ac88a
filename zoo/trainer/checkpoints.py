"""A Trainer's checkpoint is a Hugging Face folder, with the engine's checkpoint in its subfolder "zoo"."""

import pickle
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from zoo.checkpoint.files import find_weights
from zoo.checkpoint.layout import files_of
from zoo.checkpoint.staging import PEFT
from zoo.errors import CheckpointError, UnsupportedError
from zoo.training.checkpoints.optimizer_state import NOT_SAVED
from zoo.training.config import Settings
from zoo.training.engine import Engine
from zoo.training.groups import NamedGroups

TAG = "zoo"
VERSION = 1  # of the state that goes with the engine's checkpoint


def is_own(folder: str) -> bool:
    """transformers' Trainer may have written over it since."""
    return Path(folder, TAG).is_dir() and not Path(folder, OPTIMIZER_NAME).exists()


def clear_stale(folder: str, saves_only_model: bool) -> None:
    """Of a checkpoint that is being written over: what this save would leave, and a resume take for its state."""
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
        Path(folder, name).unlink(missing_ok=True)
    if saves_only_model and is_own(folder):
        shutil.rmtree(Path(folder, TAG))


def require_resumable(folder: str) -> None:
    if not Path(folder, TRAINER_STATE_NAME).is_file():
        raise CheckpointError(
            f"{folder} has no {TRAINER_STATE_NAME}, so it is no Trainer's checkpoint, or its save was cut short. "
            "Pass a whole checkpoint-N folder, and remove an unfinished one."
        )
    if not is_own(folder) and not all(Path(folder, name).is_file() for name in (OPTIMIZER_NAME, SCHEDULER_NAME)):
        raise CheckpointError(
            f"{folder} holds no optimizer state that zoo.Trainer can read, as after save_only_model, DeepSpeed or "
            "FSDP. Load its weights with from_pretrained, and start a new run."
        )


def include(engine: Engine, scheduler: Any) -> None:
    """The Trainer steps the scheduler, so the engine has not heard of it. An adapter's base is not worth saving."""
    engine._checkpoints.scheduler, engine._checkpoints.skips_frozen = scheduler, files_of(engine.module) is PEFT


def save(engine: Engine, folder: str, batch_size: int) -> None:
    engine.save_checkpoint(folder, TAG, {"version": VERSION, "batch_size": batch_size})


def load(engine: Engine, folder: str, batch_size: int | None) -> None:
    """`batch_size` is that of all ranks, if the run's place in the data follows from it."""
    saved = engine.load_checkpoint(folder, TAG)["batch_size"]
    if batch_size not in (None, saved) and engine.dp_rank == 0:
        warnings.warn(
            f"{folder} was trained on {saved} rows a step, and this run takes {batch_size}. It goes on at the same "
            "step, which is another place in the data, so rows are repeated or left out. Set "
            "per_device_train_batch_size or gradient_accumulation_steps to keep the old number.",
            stacklevel=5,
        )


class PlainState:
    """The optimizer and the scheduler in a checkpoint of `transformers.Trainer`."""

    def __init__(self, folder: str, model: torch.nn.Module) -> None:
        self._folder = folder
        # transformers would only warn, and go on without those weights.
        if spare := (find_weights(folder, None) or {}).keys() - model.state_dict().keys():
            raise CheckpointError(
                f"{folder} holds {min(spare)}, which this model has under no such name. "
                "Load its weights with from_pretrained, and start a new run."
            )
        self._optimizer, self._scheduler = self._read(OPTIMIZER_NAME), self._read(SCHEDULER_NAME)

    def check(self, made: torch.optim.Optimizer, chosen: Any, settings: Settings, is_sharded: bool) -> None:
        """`made` is the Trainer's optimizer, and `chosen` what `init_training` is to get in its place."""
        saved = self._optimizer["param_groups"]
        found, own = ([len(group["params"]) for group in groups] for groups in (saved, made.param_groups))
        if found != own:
            raise self._foreign(f"its optimizer's groups hold {found} weights, and this run's {own}")
        if unknown := made.defaults.keys() - saved[0].keys() - NOT_SAVED - {"decoupled_weight_decay"}:
            raise self._foreign(f"its optimizer is of another kind, with no {min(unknown)}")
        regroups = settings.lr_multipliers or not settings.decay_norms_and_biases
        if regroups or settings.scheduler or settings.optimizer.kind != "adamw":
            raise self._foreign("zoo_config changes the optimizer, its groups or the scheduler")
        if is_sharded and not isinstance(chosen, NamedGroups):
            raise UnsupportedError(
                f"{self._folder} is from transformers.Trainer, of whose optimizers zoo can shard only the default "
                'AdamW. Resume with zoo_config={"zero_optimization": {"stage": 0}}; later checkpoints fit any stage.'
            )

    def load(self, engine: Engine, chosen: Any, scheduler: Any) -> None:
        """Collective."""
        scheduler.load_state_dict(self._scheduler)
        if not isinstance(chosen, NamedGroups):
            engine.optimizer.load_state_dict(self._optimizer)
            return
        groups = zip(engine.optimizer.param_groups, chosen.groups, self._optimizer["param_groups"], strict=True)
        for group, named, old in groups:
            group.update({key: value for key, value in old.items() if key not in NOT_SAVED})
            for name, number in zip(named["params"], old["params"], strict=True):
                for key, value in self._optimizer["state"].get(number, {}).items():
                    engine.set_full_optimizer_state(name, key, torch.as_tensor(value))

    def _read(self, name: str) -> Any:
        path = Path(self._folder, name)
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=name == OPTIMIZER_NAME)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise CheckpointError(
                f"{path} is damaged, or holds more than tensors and numbers. Resume from another checkpoint."
            ) from error

    def _foreign(self, difference: str) -> CheckpointError:
        return CheckpointError(f"{self._folder} is from another run: {difference}. Set the Trainer up as that run did.")

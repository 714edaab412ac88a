"""Joins `zoo_config` and `TrainingArguments`. Where both have a setting, the config may only repeat the argument."""

import copy
import math
import os
from collections.abc import Mapping
from typing import Any

from zoo.errors import ArgumentError, InputError, UnsupportedError
from zoo.training.config import SchedulerSpec, read_settings
from zoo.training.config.check import Checked
from zoo.training.config.file import read_file

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
Pairs = dict[str, tuple[str, Any]]  # by the config's key: the argument's name and its value


class TrainerConfig:
    """Reads the arguments anew for each run, as a hyperparameter search changes them."""

    def __init__(self, source: Mapping[str, Any] | str | os.PathLike[str] | None, ranks: int) -> None:
        if isinstance(source, (str, os.PathLike)):
            source = read_file(source)
        elif source is None:
            source = {"zero_optimization": {"stage": "auto"}}
        elif not isinstance(source, Mapping):
            raise ArgumentError(f"zoo_config cannot be a {type(source).__name__}. Pass a dict or a JSON file's path.")
        self._raw = copy.deepcopy(dict(source))
        self._keys = Checked(self._raw, ("aio",)).config
        # The arguments give the batch size, and the Trainer steps the scheduler.
        self.for_engine = {key: value for key, value in self._raw.items() if key not in (*BATCH_KEYS, "scheduler")}
        decays = self._keys.zoo.weight_decay_schedule.given()
        self.has_decay_schedule, self.has_optimizer = bool(decays), self._keys.optimizer.type is not None
        self.decays_all = self._keys.zoo.given().get("decay_norms_and_biases") is True
        unknown_yet = {"total_steps": 1} | ({"weight_decay": 0.0} if decays else {})
        self.settings = read_settings(self.for_engine | {"scheduler": self._raw.get("scheduler")}, unknown_yet, ranks)
        self._data_ranks = ranks // self.settings.sizes.per_batch
        if self.settings.async_checkpoints:
            raise UnsupportedError(
                "zoo.Trainer does not take zoo.async_checkpoints, as save_total_limit could remove the last whole "
                "checkpoint while the next is being written. Remove the key."
            )

    def check(self, args: Any) -> None:
        keys, micro, steps = self._keys, args.per_device_train_batch_size, args.gradient_accumulation_steps
        product = "per_device_train_batch_size * gradient_accumulation_steps * data-parallel ranks"
        pairs: Pairs = {
            "train_batch_size": (product, micro * steps * self._data_ranks),
            "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
            "gradient_accumulation_steps": ("gradient_accumulation_steps", steps),
            "gradient_clipping": ("max_grad_norm", _clipping(args)),
            "optimizer.params.lr": ("learning_rate", args.learning_rate),
            "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
            "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
            "zoo.weight_decay_schedule.end": ("weight_decay", args.weight_decay),
            "zoo.keep_checkpoints": ("save_total_limit", args.save_total_limit),
        }
        pairs |= {f"{half}.enabled": (half, args.mixed_precision == half) for half in DTYPES}
        if self.settings.optimizer.kind in ("adam", "adamw"):
            pairs["optimizer.params.betas"] = "(adam_beta1, adam_beta2)", (args.adam_beta1, args.adam_beta2)
            pairs["optimizer.params.eps"] = "adam_epsilon", args.adam_epsilon
        if args.gradient_checkpointing:
            pairs["zoo.activation_checkpointing"] = "gradient_checkpointing=True", "full"
        self._require_same(pairs)
        if keys.scheduler.type and (args.lr_scheduler_type != "linear" or args.lr_scheduler_kwargs):
            raise InputError(
                f"zoo_config has the scheduler {keys.scheduler.type}, but TrainingArguments has lr_scheduler_type="
                f"{args.lr_scheduler_type.value!r} and lr_scheduler_kwargs={args.lr_scheduler_kwargs}. Give only one."
            )

    def keywords(self, args: Any) -> dict[str, Any]:
        """For `init_training`."""
        is_switched_off = self._given("bf16.enabled") is False or self._given("fp16.enabled") is False
        return {
            "dtype": DTYPES.get(args.mixed_precision, "float32" if is_switched_off else "auto"),
            "gradient_clipping": _clipping(args),
            "micro_batch_size": args.per_device_train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
        }

    def schedule(self, args: Any, total_steps: int) -> SchedulerSpec | None:
        if (kind := self._keys.scheduler.type) is None:
            return None
        warmup = args.get_warmup_steps(total_steps)
        self._require_same(
            {
                "scheduler.params.warmup_num_steps": ("warmup_steps", warmup),
                "scheduler.params.total_num_steps": ("the number of steps", total_steps),
            }
        )
        params = self._keys.scheduler.params.given()
        params.update(warmup_num_steps=warmup, total_num_steps=total_steps)
        params.pop("warmup_max_lr", None)  # each group keeps its own rate
        return SchedulerSpec(kind, **params)

    def _given(self, key: str) -> Any:
        """None if it is left out or "auto"."""
        value: Any = self._keys.given()
        for name in key.split("."):
            value = (value or {}).get(name)
        return value

    def _require_same(self, pairs: Pairs) -> None:
        found = ((key, self._given(key), *pair) for key, pair in pairs.items())
        clashes = [
            f"{key} is {given}, but {name} gives {value}"
            for key, given, name, value in found
            if given is not None and given != value
        ]
        if clashes:
            raise InputError(
                f"zoo_config contradicts TrainingArguments: {'; '.join(clashes)}. "
                'Change the argument, or write "auto" in the config.'
            )


def _clipping(args: Any) -> float:
    return args.max_grad_norm if 0 < (args.max_grad_norm or 0) < math.inf else 0.0

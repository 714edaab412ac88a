"""The engine's counters and settings, under DeepSpeed's names."""

import torch

from zoo.errors import InputError
from zoo.training.engine import Engine

NO_BATCH_SIZE = "The config gives no batch size. Add train_batch_size or train_micro_batch_size_per_gpu."


class EngineWithGetters(Engine):
    @property
    def global_steps(self) -> int:
        return self.global_step

    @global_steps.setter
    def global_steps(self, count: int) -> None:
        self._count_steps(count, self.skipped_steps)

    @property
    def micro_steps(self) -> int:
        return self.global_step * self.settings.accumulation + self._micro_steps

    @property
    def dp_world_size(self) -> int:
        return self.dp_size

    def train_batch_size(self) -> int:
        return self.train_micro_batch_size_per_gpu() * self.settings.accumulation * self.dp_size

    def train_micro_batch_size_per_gpu(self) -> int:
        if self.settings.micro_batch_size is None:
            raise InputError(NO_BATCH_SIZE)
        return self.settings.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self.settings.accumulation

    def gradient_clipping(self) -> float:
        return self.settings.clipping

    def steps_per_print(self) -> int | None:
        return self.settings.steps_per_print

    def zero_optimization(self) -> bool:
        return self.settings.stage > 0

    def zero_optimization_stage(self) -> int:
        return self.settings.stage

    def fp16_enabled(self) -> bool:
        return self.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self.dtype == torch.bfloat16

"""zoo's engine, with DeepSpeed's methods and their signatures."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from zoo.deepspeed import data, files, refusals
from zoo.deepspeed.comm import get_local_rank
from zoo.deepspeed.getters import EngineWithGetters
from zoo.deepspeed.parameters import Parameters
from zoo.deepspeed.restoring import open_saved, restore
from zoo.deepspeed.zero import GatheredParameters
from zoo.errors import InputError, UnsupportedError
from zoo.training.checkpoints import generators
from zoo.training.engine import Engine, Folder
from zoo.training.update import StepResult

# DeepSpeed's engine is a module that holds the model, so the names that these give start with "module.".
AS_PARENT = ("named_parameters", "named_buffers", "named_modules", "state_dict")


class DeepSpeedEngine(EngineWithGetters):
    """What `initialize` returns. It keeps zoo's own methods, such as `train_step`."""

    local_rank: int
    global_rank: int
    world_size: int
    training_dataloader: data.Loader | None
    _parameters_of: Parameters
    _trains: bool
    _collate_fn: Callable[[list[Any]], Any] | None
    _drops_last: bool
    _last_norm: float | None = None
    _was_applied = False
    _boundary: bool | None = None  # None: by the count of micro-batches
    _kept: tuple[tuple[Tensor, Tensor], ...] = ()  # masters, with the gradients that `zero_grad` must not take

    @classmethod
    def adopt(
        cls, engine: Engine, originals: dict[str, Tensor], trains: bool, collate_fn: Any, drops_last: bool
    ) -> Self:
        """`originals` are the model's parameters before it was sharded."""
        engine.__class__ = cls
        self = cast(Self, engine)
        self.local_rank, self.global_rank, self.world_size = get_local_rank(), self._world.rank, self._world.size
        self._trains, self._collate_fn, self._drops_last = trains, collate_fn, drops_last
        self._parameters_of, self.training_dataloader = Parameters(self, self._zero, originals), None
        # DeepSpeed's optimizer of stage 3 does start the accumulation anew.
        zero_grad = Engine.zero_grad if self.settings.stage == 3 else cls.zero_grad
        vars(self.optimizer)["zero_grad"] = partial(zero_grad, self)
        return self

    def __getattr__(self, name: str) -> Any:
        if name in AS_PARENT:
            return getattr(nn.ModuleDict({"module": self.module}), name)
        if f"engine.{name}" not in refusals.ADVICE or name not in dir(nn.Module):
            try:
                return super().__getattr__(name)
            except AttributeError:
                pass
        raise refusals.MissingAttribute(refusals.message(f"engine.{name}"))

    # ---- Training ----

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:  # type: ignore[override]
        """Returns the loss over the number of micro-batches in a step."""
        refusals.refuse_keyword("backward", "retain_graph", retain_graph, "Add the losses up, and call it once.")
        if not self._trains:
            raise InputError("This engine has no optimizer. Pass one to initialize, or add one to the config.")
        self._parameters_of.require_closed("backward()")
        self._take_back_gradients()
        weight = 1 / self.settings.accumulation if scale_wrt_gas else 1.0
        super().backward(loss, weight=weight, is_last=self.is_gradient_accumulation_boundary())
        if self.settings.stage >= 2:
            self._kept = tuple((master, master.grad) for master in self._zero.parameters if master.grad is not None)
        return loss * weight

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> StepResult | None:
        refusals.refuse_keyword("step", "lr_kwargs", lr_kwargs, "Keep the scheduler from initialize, and step it.")
        self._parameters_of.require_closed("step()")
        if self._awaits_step and self._is_last != self.is_gradient_accumulation_boundary():
            raise InputError("The boundary of accumulation was moved after backward(). Set it before that call.")
        self._take_back_gradients()
        self._was_applied = False
        return super().step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in DeepSpeed, it cannot reach what stages 2 and 3 have accumulated. A step drops its own gradients."""
        if self.settings.stage < 2 or not self._losses:
            super().zero_grad()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return self._micro_steps + 1 >= self.settings.accumulation if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._was_applied

    def get_global_grad_norm(self) -> Tensor | None:
        """Of the last update, before clipping."""
        return None if self._last_norm is None else torch.tensor(self._last_norm)

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self._trains else []

    def train_step(self, *args: Any, **kwargs: Any) -> StepResult:
        self._parameters_of.require_closed("train_step()")
        return super().train_step(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._parameters_of.require_unedited()
        return super().generate(*args, **kwargs)

    def to(self, device: Any) -> Self:
        """For scripts that move the engine to where it is."""
        if isinstance(device, torch.dtype) or torch.empty(0, device=device).device != self.device:
            raise UnsupportedError(f"The engine stays on {self.device}, in the config's type. Remove .to({device}).")
        return self

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> data.Loader:
        """This rank's micro-batches, in DeepSpeed's order."""
        data.require_indexed(dataset)
        if data_sampler is None:
            data_sampler = DistributedSampler(dataset, self.dp_size, self.dp_rank, route not in ("eval", "predict"))
        return data.Loader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            sampler=data_sampler,
            num_workers=data.WORKERS if num_local_io_workers is None else num_local_io_workers,
            collate_fn=collate_fn or self._collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self._drops_last,
        )

    # ---- Saving and loading ----

    def save_checkpoint(  # type: ignore[override]
        self,
        save_dir: Folder,
        tag: Any = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """In zoo's format. The file `latest` names it only once it is complete, so such a save is synchronous."""
        if exclude_frozen_parameters:
            refusals.tell("exclude_frozen_parameters has no effect in zoo: a checkpoint holds all weights.")
        self._zero.meet()
        self._world.require_same({"save_latest": bool(save_latest)})
        if save_latest and tag == files.LATEST:
            raise InputError("The tag 'latest' would take the place of the file of that name. Choose another.")
        tag, state = None if tag is None else str(tag), {} if client_state is None else client_state
        path = super().save_checkpoint(save_dir, tag, state, asynchronous=False if save_latest else None)
        if save_latest:
            files.write_latest(path, self._world)
        return True

    def load_checkpoint(  # type: ignore[override]
        self,
        load_dir: Folder,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, Any]:
        """Returns the checkpoint's folder and the client state, or twice None if there is no tag and no `latest`."""
        refusals.refuse_keyword("load_checkpoint", "custom_load_fn", custom_load_fn, "Load before initialize instead.")
        self._parameters_of.require_closed("load_checkpoint()")
        self._zero.meet()
        self.wait_for_checkpoint()
        if (path := files.choose(load_dir, tag, self._world)) is None:
            return None, None
        with_optimizer = bool(load_optimizer_states and self._trains and not load_module_only)
        with_scheduler = bool(load_lr_scheduler_states and not load_module_only)
        flags = bool(load_module_strict), with_optimizer, with_scheduler, bool(load_module_only)
        self._world.require_same({"the flags of load_checkpoint": flags})
        if all(flags[:3]) and not files.is_deepspeeds(path):
            streams = generators.capture(self.device)  # DeepSpeed leaves them alone, and scripts count on that
            state = super().load_checkpoint(path.parent, path.name)
            generators.restore(streams, self.device)
            return str(path), {} if state is None else state
        with self._world.together():
            saved = open_saved(path, self, self._zero, with_optimizer)
        restore(self, self._zero, saved, load_module_strict, with_scheduler)
        self._start_over()
        if not load_module_only:
            self._count_steps(saved.global_step, saved.skipped_steps)
            self._watch.resume(self, {} if saved.global_samples is None else {"global_samples": saved.global_samples})
        return str(path), saved.client_state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Into the masters, from rank 0's `state_dict`."""
        with GatheredParameters(self.module.parameters(), modifier_rank=0):
            return nn.ModuleDict({"module": self.module}).load_state_dict(state_dict, strict)

    def save_16bit_model(
        self, save_dir: Folder, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        """One file for `torch.load`, with the weights in the compute type. Rank 0 writes it."""
        self._parameters_of.require_closed("save_16bit_model()")
        files.write_weights(self, self._zero, save_dir, save_filename, exclude_frozen_parameters)
        return True

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """While a rank has whole weights this is the model's own, which scripts call on rank 0 alone."""
        (self.module.save_pretrained if self._holds_whole_model else super().save_pretrained)(*args, **kwargs)

    # ---- Private ----

    def _take_back_gradients(self) -> None:
        """Scripts also call the model's `zero_grad`, which sees the masters in stage 3."""
        for master, grad in self._kept:
            if master.grad is None:
                master.grad = grad

    def _update(self, *args: Any, **options: Any) -> StepResult:
        result = super()._update(*args, **options)
        self._last_norm, self._was_applied = result.grad_norm, not result.skipped
        return result

    def _start_over(self) -> None:
        self._kept = ()
        super()._start_over()

    @contextmanager
    def _masters(self) -> Iterator[None]:
        self._parameters_of.require_closed("Saving, loading or a step")
        with super()._masters():
            yield

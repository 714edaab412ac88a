"""Adam on state that lies in files: each piece is read ahead, updated in a buffer, and written behind."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.checkpoint.rows import own_rows
from zoo.errors import DiskError
from zoo.ops.training import AdamTensor, Kernels
from zoo.training.adamw import FusedAdamW, step_of
from zoo.training.offload.state import MOMENTS, StateFiles

CPU = torch.device("cpu")


class DiskAdamW(FusedAdamW):
    def __init__(
        self,
        groups: Any,
        kernels: Callable[[torch.device], Kernels],
        decoupled: bool,
        files: StateFiles,
        **options: Any,
    ) -> None:
        super().__init__(groups, kernels, decoupled, **options)
        self.state_files, files.squares_of = files, lambda numbers: kernels(CPU).squares([numbers])
        self._grads = {
            slots["grad"].flat.data_ptr(): slots["grad"] for slots in files.slots.values() if "grad" in slots
        }

    def squares(self, groups: Iterable[Sequence[Tensor]], are_untouched: bool) -> list[Tensor]:
        """Collective. The kernel of that name, for each group of gradients. Raises if one could not be written."""
        if not are_untouched:
            self.state_files.squares.clear()
        with self.state_files.world.together():
            self.state_files.transfers.check()
            return [self._squares(grads) for grads in groups]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, grad_scale: float = 1.0) -> Any:
        """Collective, so that all ranks know if one's disk has failed."""
        files = self.state_files
        files.require_intact()
        files.take_back()
        try:
            with files.world.together():
                loss = super().step(closure, grad_scale)
                try:
                    self._stream(grad_scale)
                finally:
                    files.transfers.settle()
                files.transfers.check()
        except BaseException as error:
            files.damage = str(error) or type(error).__name__
            if isinstance(error, DiskError):
                raise DiskError(f"{error} Only some weights were updated, so load a checkpoint to go on.") from error
            raise
        return loss

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if self._is_in_memory(parameter):
            return super().state_of(parameter)
        self.state_files.take_back()
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device="cpu")
        for key in MOMENTS:
            slot = self.state_files.slots[parameter][key]
            if key not in state:
                self.state_files.clear(slot)
            elif not slot.is_shown_by(state[key]):  # as after `load_state_dict`
                self.state_files.fill(slot, state[key])
                self.state_files.transfers.settle()
            state[key] = slot.view
        return state

    def room_for(self, parameter: Tensor, key: str) -> Tensor | None:
        """Where that state lies, for a checkpoint to be read into. None if it is kept in memory."""
        if key not in MOMENTS or self._is_in_memory(parameter):
            return None
        self.state_files.take_back()
        slot = self.state_files.slots[parameter][key]
        slot.is_used = True
        return slot.view

    def _is_in_memory(self, parameter: Tensor) -> bool:
        return "grad" not in self.state_files.slots.get(parameter, ())

    def _squares(self, grads: Sequence[Tensor]) -> Tensor:
        files, sums, pieces = self.state_files, [], []
        for grad in grads:
            slot = self._grads.get(grad.data_ptr())
            if not slot or grad.numel() != own_rows(slot.view)[0].numel():
                sums.append(self.kernels(grad.device).squares([grad]).cpu())
            elif slot in files.squares:
                sums.append(files.squares[slot])
            else:
                pieces += [[piece] for piece in slot.pieces]
        try:
            for (piece,), (buffer,) in zip(pieces, files.transfers.stream(pieces), strict=True):
                sums.append(self.kernels(CPU).squares([buffer[: piece.size].view(torch.float32)]))
                files.transfers.release(buffer)
        finally:
            files.transfers.settle()
        return torch.cat([part.flatten().double() for part in sums])

    def _stream(self, grad_scale: float) -> None:
        files, transfers, jobs = self.state_files, self.state_files.transfers, []
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not self._is_in_memory(parameter):
                    slots, state = files.slots[parameter], self.state_of(parameter)
                    if not slots["grad"].is_shown_by(parameter.grad):
                        files.fill(slots["grad"], parameter.grad)
                    state["step"] += 1
                    torch.autograd.graph.increment_version(parameter)
                    fours = zip(*(slots[kind].pieces for kind in ("weight", "grad", *MOMENTS)), strict=True)
                    jobs += [(four, int(state["step"]), step_of(group, grad_scale)) for four in fours]
        for (four, count, step), buffers in zip(jobs, transfers.stream([job[0] for job in jobs]), strict=True):
            weight, grad, mean, square = (buffer[: four[0].size].view(torch.float32) for buffer in buffers)
            self.kernels(CPU).adam([AdamTensor(weight, grad, mean, square, count)], step)
            transfers.release(buffers[1])
            for index in (0, 2, 3):
                transfers.write(four[index], buffers[index])
            transfers.check()

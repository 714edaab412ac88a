"""The engine's calls that read and set one whole tensor, by its parameter's name."""

from torch import Tensor

from zoo.errors import InputError
from zoo.training.access import Access
from zoo.training.update import Updater


class TensorsByName:
    _access: Access
    _updater: Updater
    _losses: list[Tensor]

    @property
    def loss_scale(self) -> float:
        return self._updater.scaler.scale

    def full_parameter(self, name: str) -> Tensor:
        """A copy of a master weight."""
        return self._access.parameter(name)

    def set_full_parameter(self, name: str, value: Tensor) -> None:
        """The next forward pass uses it. Like the other setters, it takes rank 0's value."""
        self._access.set_parameter(name, value)

    def full_grad(self, name: str) -> Tensor | None:
        """A copy of this step's gradient so far: the ranks' mean, unclipped and without the loss scale."""
        return self._access.grad(name, self.loss_scale)

    def set_full_grad(self, name: str, value: Tensor) -> None:
        """Replaces what `full_grad` gives. Later micro-batches add to it."""
        if not self._losses:
            raise InputError("set_full_grad() needs a step in progress. Call it between backward() and step().")
        self._access.set_grad(name, value, self.loss_scale)

    def full_optimizer_state(self, name: str, key: str) -> Tensor | None:
        """A copy of a state such as "exp_avg", or None if the optimizer has none for this parameter."""
        return self._access.optimizer_state(name, key)

    def set_full_optimizer_state(self, name: str, key: str, value: Tensor) -> None:
        self._access.set_optimizer_state(name, key, value)

"""DeepSpeed's functions take a parameter, and zoo's engine takes its name. This finds the one from the other."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.distributed.tensor import DTensor

from zoo.errors import ArgumentError, InputError
from zoo.training.engine import Engine
from zoo.training.zero import Replicas

_known: list[weakref.ref["Parameters"]] = []  # oldest first


class Parameters:
    """One engine's, under all the objects that a script may hold for them."""

    def __init__(self, engine: Engine, zero: Replicas, originals: dict[str, Tensor]) -> None:
        self.engine, self.zero = engine, zero
        self.gathered: dict[str, Callable[[], bool]] = {}  # by open GatheredParameters; a call tells if it was edited
        self._names = {master: name for name, master in reversed(zero.named_masters().items())}
        for name, original in originals.items():
            self._names[original] = name
            if (shown := engine.module.get_parameter(name)) is not original:
                # A list made before initialize would keep the whole model in memory, and show its first values.
                is_whole = not (isinstance(shown, DTensor) or shown.is_meta)
                original.data = shown.data if is_whole else original.new_empty(0)
        _known[:] = [*(known for known in _known if known()), weakref.ref(self)]

    def name_of(self, parameter: Tensor) -> str | None:
        if parameter in self._names:
            return self._names[parameter]
        self._names |= {shown: name for name, shown in self.engine.module.named_parameters()}
        return self._names.get(parameter)

    def require_closed(self, call: str, name: str | None = None) -> None:
        """The engine needs the shards, which a GatheredParameters hides. By default those of all parameters."""
        if name in self.gathered if name else self.gathered:
            raise InputError(f"{call} cannot run inside GatheredParameters. Move it out of the `with` block.")

    def require_unedited(self) -> None:
        for name, is_edited in self.gathered.items():
            if is_edited():
                raise InputError(
                    f"{name} was edited inside GatheredParameters, and the model does not see that until the block "
                    "ends. Pass modifier_rank, and run the model after the block."
                )


def find(parameter: Tensor) -> tuple[Parameters, str] | None:
    """None for a parameter that no engine has."""
    if not isinstance(parameter, Tensor):
        raise ArgumentError(f"A {type(parameter).__name__} is no parameter. Pass those of model.parameters().")
    for reference in reversed(_known):
        if (known := reference()) and (name := known.name_of(parameter)) is not None:
            return known, name
    if isinstance(parameter, DTensor):
        raise InputError(
            "This sharded tensor is no parameter of an engine that zoo.deepspeed.initialize made. Pass the parameter "
            "itself and keep its engine, or call engine.full_parameter(name)."
        )
    return None

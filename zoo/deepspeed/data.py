"""The loaders that DeepSpeed hands to a script."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from zoo.errors import InputError

WORKERS = 2  # as in DeepSpeed, so that a dataset which draws random numbers draws the same


def require_indexed(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise InputError(
            f"A {type(dataset).__name__} cannot be dealt out to the ranks. Pass a dataset with a length and an index, "
            "or build a DataLoader on this rank's share."
        )


class Loader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        """Scripts call its `set_epoch`, without which every epoch has the same order."""
        return self.sampler


class RepeatingLoader:
    """Starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)

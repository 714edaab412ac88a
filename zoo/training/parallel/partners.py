"""Keeps the ranks with one dp_rank in step while they generate: one prompt, one path, one random stream, one end."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import GenerationMixin

from zoo import compat, ops
from zoo.errors import InputError, UnsupportedError
from zoo.inference.lockstep import agreeing, digest, first_ranks_generators
from zoo.parallel.layout import Layout
from zoo.parallel.teams import join_team
from zoo.training.parallel.lockstep import team_of


class Partners:
    """All methods are collective. Under ZeRO alone a rank has no partner, and they do nothing."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dimensions = [ranks for ranks in (layout.tensor, layout.sequence, layout.pipeline) if ranks.size > 1]
        self.need_all_ranks = layout.sizes.pp * layout.sizes.ep > 1  # of the job, to fill a copy of the model
        self._deciding = [layout.world] if self.need_all_ranks else self._dimensions

    def team(self) -> ops.Team | None:
        """The tensor ranks. They keep the cores that they train on."""
        ranks = self._layout.tensor
        return join_team(ranks, ranks.size, binds_cores=False) if ranks.size > 1 else None

    def require_same_call(self, *arguments: Any) -> None:
        code = zlib.crc32(digest(arguments).encode()) if self._dimensions else 0
        differs = self._largest(code, -code) != [code, -code]
        if self._layout.world.max([differs])[0] if self.need_all_ranks else differs:
            raise InputError(
                "Ranks with one dp_rank called generate with different arguments, but they work on the same prompts "
                "together. Share out the prompts by engine.dp_rank and engine.dp_size."
            )

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """An UnsupportedError on one rank is that on all, so that they take the same path."""
        refusal = None
        with ExitStack() as stack:
            for ranks in self._deciding:
                stack.enter_context(ranks.together())
            try:
                yield
            except UnsupportedError as error:
                refusal = str(error)
        for ranks in self._deciding:
            refusal = next(filter(None, ranks.gather(refusal)), None)
        if refusal is not None:
            raise UnsupportedError(refusal)

    @contextmanager
    def generating(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for ranks in self._dimensions:
                stack.enter_context(first_ranks_generators(team_of(ranks), ranks.device))
            for module in model.modules() if self._dimensions else ():
                if isinstance(module, GenerationMixin):
                    stack.enter_context(self._stopping_together(module))
            yield

    def _stopping_together(self, model: nn.Module) -> AbstractContextManager[None]:
        original = getattr(model, name := compat.CRITERIA_METHOD)
        return compat.shadowed(model, name, lambda *args, **kwargs: agreeing(original(*args, **kwargs), self._largest))

    def _largest(self, *values: int) -> list[int]:
        found = list(values)
        for ranks in self._dimensions:
            found = ranks.max(found)
        return found

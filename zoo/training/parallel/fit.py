"""Refuses a layout that does not fit the ranks or the model, and names the nearest ones that do."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from zoo.checkpoint.diffusion import CONFIG, FromDiffusersError
from zoo.checkpoint.empty import empty_model
from zoo.checkpoint.files import read_config
from zoo.checkpoint.load import find_model, loading
from zoo.errors import InputError, LoadError, UnsupportedError
from zoo.inject.match import decoders
from zoo.parallel.layout import Sizes
from zoo.policies.training import TrainingStack
from zoo.training.config import Settings
from zoo.training.parallel.placement import Placement, plan_placement, require_fused

SUGGESTIONS = 3
REFUSALS = InputError, UnsupportedError


class Fitter:
    """Tries layouts on a model's shapes. What follows from `settings` about a pipeline's cuts is left out."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._tried: dict[tuple[Sizes, int], Placement | Exception] = {}

    def place(self, sizes: Sizes, chunks: int = 1) -> Placement | Exception:
        """The placement, or why there is none."""
        if (sizes, chunks) not in self._tried:
            try:
                settings = replace(self._settings, sizes=sizes, pp_chunks=chunks, pp_cuts=None)
                self._tried[sizes, chunks] = _place(self._model, settings)
            except REFUSALS as refusal:
                self._tried[sizes, chunks] = refusal
        return self._tried[sizes, chunks]

    def takes(self, sizes: Sizes) -> bool:
        # A size that fails by itself fails in any company, which spares most trials.
        alone = (Sizes(**{name: size}) for name, size in vars(sizes).items() if size > 1)
        return all(isinstance(self.place(trial), Placement) for trial in (*alone, sizes))


def require_fit(model: nn.Module, settings: Settings, ranks: int) -> Placement:
    """Reads no weight, and raises the same error on every rank."""
    sizes = settings.sizes
    causes: list[Exception] = [] if sizes.fits(ranks) else [InputError(_world_misfit(sizes, ranks))]
    try:
        placement = _place(model, settings)
    except REFUSALS as refusal:
        causes.append(refusal)
    if not causes:
        return placement
    if sizes == Sizes():  # other sizes would not help
        raise causes[0]
    said = " ".join(f"{str(cause).rstrip('.')}." for cause in causes)
    raise type(causes[0])(f"{said} {_advice(Fitter(model, settings), sizes, ranks)}") from None


def require_fit_by_config(
    source: Any, revision: str | None, trust_remote_code: bool, settings: Settings, ranks: int
) -> None:
    """For a hub name or a folder. Opening that downloads its weights, and reads some kinds of them whole."""
    if settings.sizes != Sizes() and isinstance(source, (str, os.PathLike)):
        with suppress(LoadError):  # opening it says more
            require_fit(_shapes_of(source, revision, trust_remote_code), settings, ranks)


def divisors(number: int) -> list[int]:
    low = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*low, *(number // size for size in low)})


def all_sizes(ranks: int) -> Iterator[Sizes]:
    """Those that fit `ranks`, whatever the model."""
    for tp in divisors(ranks):
        for pp in divisors(ranks // tp):
            for sp, ep in itertools.product(divisors(ranks // (tp * pp)), repeat=2):
                yield Sizes(tp, sp, pp, ep)


def _shapes_of(source: str | os.PathLike[str], revision: str | None, trust_remote_code: bool) -> nn.Module:
    try:
        return empty_model(*find_model(source, revision, trust_remote_code), revision, trust_remote_code)
    except FromDiffusersError:
        with loading(name := os.path.expanduser(source)), torch.device("meta"):
            import diffusers

            config = read_config(name, CONFIG, revision) or {}
            if not issubclass(cls := getattr(diffusers, config["_class_name"]), nn.Module):
                raise  # a scheduler, say
            return cls.from_config(config)


def _place(model: nn.Module, settings: Settings) -> Placement:
    placement, reasons = plan_placement(model, settings), {}
    if replace(settings.sizes, tp=1) != Sizes():  # fusion would find this out only after its probe has read weights
        for match in (matches := decoders(model)):
            try:
                TrainingStack(match.policy(match.backbone.config), match.backbone)
            except UnsupportedError as reason:
                reasons[match.root_path] = str(reason)
        require_fused(settings, reasons, len(reasons) < len(matches))
    return placement


def _world_misfit(sizes: Sizes, ranks: int) -> str:
    step = sizes.tp * sizes.pp * math.lcm(sizes.sp, sizes.ep)
    if ranks == 1:
        return (
            f"{sizes} needs {step} ranks or a multiple of that, but this process runs alone. Start ranks with "
            f"`torchrun --nproc-per-node {step} script.py`, or with zoo.launch(fn, {step})."
        )
    rule = "tp_size * sp_size * pp_size"
    if ranks % sizes.per_batch == 0:
        rule = "tp_size * pp_size * ep_size"  # the experts are spread over the data and sequence ranks
    return f"{sizes} needs {step} ranks or a multiple of that, but there are {ranks}: {rule} must divide their number."


def _advice(fitter: Fitter, asked: Sizes, ranks: int) -> str:
    def distance(sizes: Sizes) -> tuple[int, float]:
        pairs = list(zip(vars(asked).values(), vars(sizes).values(), strict=True))
        return sum(was == 1 < size for was, size in pairs), sum(abs(math.log(size / was)) for was, size in pairs)

    if asked.fits(ranks) and fitter.takes(asked):
        return f"{asked} fits this model without pp_cuts and pp_chunks."
    if ranks == 1:
        return "To train in one process, leave the sizes out."
    others = sorted((sizes for sizes in all_sizes(ranks) if sizes != Sizes()), key=distance)
    nearest = [*itertools.islice(filter(fitter.takes, others), SUGGESTIONS), "ZeRO alone, with none of these sizes"]
    return f"On {ranks} ranks this model can take: {'; '.join(map(str, nearest))}."

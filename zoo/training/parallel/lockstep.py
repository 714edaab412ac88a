"""Keeps the tensor and sequence ranks of one batch on one input, and gives them the right random numbers."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from zoo import ops
from zoo.errors import InputError
from zoo.inference.lockstep import default_generators, digest
from zoo.parallel import World
from zoo.parallel.layout import Layout

DIFFERENT_BATCHES = (
    "Ranks with one dp_rank got different batches, but they work on the same one together. "
    "Share out the data by engine.dp_rank and engine.dp_size, and shuffle it with one seed."
)


def team_of(ranks: World) -> ops.Team:
    """On their own process group, with no shared memory."""
    return ops.Team(ranks.rank, ranks.size, ranks.group, ranks.timeout.total_seconds(), ranks.guard)


def draw_seed() -> int:
    """From torch's CPU generator, which recomputation and checkpoints restore."""
    return int(torch.randint(2**61, (), device="cpu"))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    generators = default_generators(device)
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def own_randomness(layout: Layout) -> Iterator[None]:
    """For work on rows or heads that no other rank has: its dropout must not repeat theirs."""
    with nullcontext() if layout.mesh is None else seeded(draw_seed() + layout.world.rank, layout.world.device):
        yield


@contextmanager
def in_step(layout: Layout, arguments: Any) -> Iterator[None]:
    """Collective. Around a forward pass: what these ranks all compute gets one dropout, whatever their seeds."""
    if layout.tensor.size * layout.sequence.size == 1:
        yield
        return
    code = zlib.crc32(digest(arguments).encode())
    highest, lowest, seed = layout.sequence.max(layout.tensor.max([code, -code, draw_seed()]))
    if highest != -lowest:
        raise InputError(DIFFERENT_BATCHES)
    with seeded(seed, layout.world.device):
        yield

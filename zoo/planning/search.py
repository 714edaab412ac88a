"""Finds the fastest layout that fits, for each way of combining the dimensions."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from zoo.errors import InputError
from zoo.parallel.layout import Sizes
from zoo.planning.job import Checkpointing, Choice, Job, Offload
from zoo.planning.memory import Memory, offloaded, peak_memory
from zoo.planning.shapes import Part, Shapes
from zoo.planning.traffic import DIMENSIONS, compute_seconds, exchanges, idle_factor
from zoo.training.parallel.fit import all_sizes, divisors

USABLE = 0.9  # of a device's memory. The rest is for the estimate's error
CLOSE = 1.1  # times within this factor count as equal, and the layout with the fewest dimensions wins
LEAST_ROWS = 1024  # of a sequence, for each of more than two sequence ranks
TILE = 4096
PLAIN = "none", 1  # the offload and the shard size of stage 0
MICRO_BATCH_TOKENS = 1 << 16  # more gain nothing


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    memory: Memory  # of the fullest rank
    offloaded: float  # bytes of a rank, on the host or the disk
    sent: dict[str, float]  # bytes in a step by dimension, of the rank that sends most
    seconds: float


def estimate(shapes: Shapes, parts: list[Part], choice: Choice, job: Job) -> Estimate:
    by_part = [exchanges(shapes, part, choice, job) for part in parts]
    busiest = max(by_part, key=lambda found: sum(exchange.sent for exchange in found))
    sent = {name: sum(exchange.sent for exchange in busiest if exchange.dimension == name) for name in DIMENSIONS}
    held = max(offloaded(shapes, part, choice, job) for part in parts)
    return Estimate(choice, _memory(shapes, parts, choice, job), held, sent, _seconds(shapes, parts, choice, job))


def count_dimensions(sizes: Sizes) -> int:
    return sum(size > 1 for size in vars(sizes).values())


def _memory(shapes: Shapes, parts: list[Part], choice: Choice, job: Job) -> Memory:
    return max((peak_memory(shapes, part, choice, job) for part in parts), key=lambda memory: memory.total)


def _seconds(
    shapes: Shapes, parts: list[Part], choice: Choice, job: Job, at_least: bool = False, enough: float = math.inf
) -> float:
    """`at_least` leaves out what ZeRO and offload add. The count stops once it has reached `enough`."""

    def of(part: Part) -> float:
        busy, of_weights = compute_seconds(shapes, part, choice, job), 0.0
        for exchange in exchanges(shapes, part, choice, job):
            if exchange.dimension in ("data", "offload"):
                of_weights += exchange.seconds
            else:
                busy += exchange.seconds
        return busy * idle_factor(choice, job) + of_weights * (not at_least)

    slowest = 0.0
    for part in reversed(parts):  # the last has the head, and is often the slowest
        if (slowest := max(slowest, of(part))) >= enough:
            break
    return slowest


@dataclass
class Search:
    shapes: Shapes
    job: Job
    memory: float  # bytes of a device
    host_memory: float
    pins: dict[str, Any] = field(default_factory=dict)  # fields of `Sizes` and `Choice` that the user has set

    def fits(self, found: Estimate) -> bool:
        on_host = found.offloaded * min(self.job.per_host, self.job.devices) * (found.choice.offload == "cpu")
        return self._has_room(found.memory) and on_host <= USABLE * self.host_memory

    def fits_without_offload(self) -> bool:
        """Much quicker than `run`, as it tries only what is smallest."""
        for sizes, chunks in self._all_sizes():
            shardings, micro_batches = list(self._shardings(sizes, "none")), self._micro_batches(sizes, chunks)
            if shardings and micro_batches and (parts := self.shapes.parts(sizes, chunks)):
                *_, choice = self._savings(Choice(sizes, *shardings[-1], micro_batches[0], chunks=chunks))
                if self._has_room(_memory(self.shapes, parts, choice, self.job)):
                    return True
        return False

    def run(self) -> list[Estimate]:
        """The recommended layout, and then the best of each other family: its fastest that fits, or else its smallest.

        Each ZeRO stage and offload alone is a family, and so is each set of dimensions.
        """
        best: dict[Any, Estimate] = {}
        for offload in self._allowed("offload", list(get_args(Offload))):
            if offload == "cpu" and self.job.hardware.name == "cpu" and "offload" not in self.pins:
                continue  # the state is there already
            if any(map(self.fits, best.values())):
                break  # an offload is for what fits in no other way
            for sizes, chunks in sorted(self._all_sizes(), key=lambda each: count_dimensions(each[0])):
                if parts := self.shapes.parts(sizes, chunks):
                    self._try(parts, sizes, chunks, offload, best)
        if not (found := sorted(best.values(), key=self._rank)):
            raise self._no_layout()
        if not self.fits(found[0]):
            return found
        close = [each for each in found if self.fits(each) and each.seconds <= CLOSE * found[0].seconds]
        simplest = min(close, key=lambda each: count_dimensions(each.choice.sizes))
        others = (each for each in found if each in close or count_dimensions(each.choice.sizes) < 2)
        return [simplest, *(each for each in others if each is not simplest)]

    def _no_layout(self) -> InputError:
        job, sizes = self.job, Sizes(**{name: self.pins.get(name, 1) for name in vars(Sizes())})
        if isinstance(refusal := self.shapes.fitter.place(sizes), Exception):
            return InputError(str(refusal))
        if not sizes.fits(job.devices):
            return InputError(f"{sizes} does not fit {job.devices} devices. Use sizes whose product divides that.")
        if self.pins.get("stage") == 0 and (self.pins.get("offload", "none"), self.pins.get("shard_size", 1)) != PLAIN:
            return InputError("--offload and --shard-size need a --zero-stage of 1 or more.")
        if (ranks := job.devices // (sizes.tp * sizes.pp)) % self.pins.get("shard_size", 1):
            return InputError(f"--shard-size must divide the {ranks} ranks that hold the same weights.")
        unit = job.devices // sizes.per_batch * self.pins.get("micro_batch", 1)
        return InputError(f"No layout shares {job.batch} sequences out evenly. Make --batch a multiple of {unit}.")

    def _has_room(self, memory: Memory) -> bool:
        return memory.total <= USABLE * self.memory

    def _rank(self, found: Estimate) -> tuple[bool, float, float]:
        return (False, found.seconds, found.memory.total) if self.fits(found) else (True, found.memory.total, 0)

    def _try(self, parts: list[Part], sizes: Sizes, chunks: int, offload: Offload, best: dict[Any, Estimate]) -> None:
        shapes, job, used = self.shapes, self.job, tuple(size > 1 for size in vars(sizes).values())
        # Several dimensions at once are of interest only if they come close to the fastest.
        fastest = min((each.seconds for each in best.values() if self.fits(each)), default=math.inf)
        limit, shardings = CLOSE * fastest if sum(used) > 1 else math.inf, list(self._shardings(sizes, offload))
        for micro_batch in self._micro_batches(sizes, chunks):
            floor = None
            for stage, shard_size in list(shardings):
                family = used, offload, None if any(used) or offload != "none" else stage
                plain, rival = Choice(sizes, stage, shard_size, micro_batch, "none", offload, chunks), best.get(family)
                to_beat = min(limit, rival.seconds if rival and self.fits(rival) else math.inf)
                if to_beat < math.inf:
                    floor = floor or _seconds(shapes, parts, plain, job, at_least=True, enough=limit)
                    if floor >= to_beat or _seconds(shapes, parts, plain, job, enough=to_beat) >= to_beat:
                        continue
                choices = self._savings(plain)
                choice, smallest = choices[-1], _memory(shapes, parts, choices[-1], job)
                if self._has_room(smallest):
                    choice = next(each for each in choices if self._has_room(_memory(shapes, parts, each, job)))
                else:
                    if smallest.total > 2 * self.memory:  # a larger one could only save the gradients' sum
                        shardings.remove((stage, shard_size))
                    if to_beat < math.inf or (rival and rival.memory.total <= smallest.total):
                        continue
                found = estimate(shapes, parts, choice, job)
                best[family] = min(rival or found, found, key=self._rank)

    def _allowed(self, name: str, usual: list[Any]) -> list[Any]:
        return [self.pins[name]] if name in self.pins else usual

    def _all_sizes(self) -> Iterator[tuple[Sizes, int]]:
        job = self.job
        most_tp = self.pins.get("tp", job.per_host)  # they exchange too much to lie on different hosts
        most_sp = self.pins.get("sp", max(2, job.tokens // LEAST_ROWS))
        for sizes in all_sizes(job.devices):
            if any(self.pins.get(name, size) != size for name, size in vars(sizes).items()):
                continue
            if self.shapes.experts % sizes.ep and "ep" not in self.pins:
                continue  # some ranks would have more experts to run
            if sizes.tp <= most_tp and sizes.sp <= most_sp and job.batch % (job.devices // sizes.per_batch) == 0:
                yield from ((sizes, chunks) for chunks in ((1, 2) if sizes.pp > 1 else (1,)))

    def _micro_batches(self, sizes: Sizes, chunks: int) -> list[int]:
        share = self.job.batch // (self.job.devices // sizes.per_batch)
        # The largest of each power of two, which keeps the list short whatever the batch.
        usual = {size.bit_length(): size for size in divisors(share) if size * self.job.tokens <= MICRO_BATCH_TOKENS}
        allowed = self._allowed("micro_batch", list(usual.values()) or [1])
        # Interleaving goes in rounds of one micro-batch for each pipeline rank.
        return [size for size in allowed if share % (size * (sizes.pp if chunks > 1 else 1)) == 0]

    def _shardings(self, sizes: Sizes, offload: str) -> Iterator[tuple[int, int]]:
        """Stages and shard sizes: all ranks, or those of 1, 4, 16 and so on hosts."""
        ranks, on_host = self.job.devices // (sizes.tp * sizes.pp), max(1, self.job.per_host // sizes.tp)
        runs = itertools.takewhile(lambda size: size < ranks, (on_host * 4**power for power in itertools.count()))
        shard_sizes = self._allowed("shard_size", [*(size for size in runs if size > 1), ranks])
        for stage in self._allowed("stage", [0, 1, 2, 3] if ranks > 1 or offload != "none" else [0]):
            if stage:
                yield from ((stage, size) for size in shard_sizes if ranks % size == 0)
            elif offload == "none" and self.pins.get("shard_size", 1) == 1:
                yield 0, 1

    def _savings(self, plain: Choice) -> list[Choice]:
        """Ever slower and smaller."""
        kinds = self._allowed("checkpointing", list(get_args(Checkpointing)))
        choices = [replace(plain, checkpointing=kind) for kind in kinds]
        is_long = plain.micro_batch * self.job.tokens >= 4 * TILE * plain.sizes.sp
        if is_long and kinds[-1] != "none" and plain.sizes.ep == 1:  # spread experts take no tiles
            choices.append(replace(choices[-1], tile=TILE))
        if plain.offload != "none":
            choices.append(replace(choices[-1], offloads_activations=True))
        return choices

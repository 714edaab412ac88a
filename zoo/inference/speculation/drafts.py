"""How much of a guess is worth checking. No clock is asked, so all ranks of a split model decide alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

from zoo.containers import Stack
from zoo.containers.parts import MLP
from zoo.inference.speculation.rejection import Distribution
from zoo.ops.quantized import Quantized

STEP_SIZES = (2, 4, 8, 16)  # each is a recording
MAX_CPU_STEP = 8  # more tokens take the kernels for prompts, which cost twice as much
OVERHEAD = 0.05  # of a step that checks a draft, in plain steps
# What each further token adds to a step, in plain steps. The fewer bits a weight has, the sooner arithmetic binds.
GPU_TOKEN_PRICE = 0.04
CPU_TOKEN_PRICES = {32: 0.1, 16: 0.16, 8: 0.28, 4: 0.33}
EXPERTS_TOKEN_PRICE = 0.5  # each token reads experts of its own
LEARNING_RATE = 1 / 8


def weight_bits(stack: Stack) -> int:
    weight = stack.blocks[0].attention.qkv.query.linear.weight
    return weight.bits if isinstance(weight, Quantized) else 8 * weight.dtype.itemsize


def token_price(stack: Stack) -> float:
    price = CPU_TOKEN_PRICES[weight_bits(stack)] if stack.layout.device.type == "cpu" else GPU_TOKEN_PRICE
    return price if all(isinstance(block.mlp, MLP) for block in stack.blocks) else max(price, EXPERTS_TOKEN_PRICE)


class Prices:
    """What the steps of a model cost, in plain steps of one token."""

    def __init__(self, stack: Stack, most_tokens: int) -> None:
        largest = MAX_CPU_STEP if stack.layout.device.type == "cpu" else STEP_SIZES[-1]
        self.most_tokens = min(most_tokens, largest - 1)  # in a draft
        self.token = token_price(stack)
        sizes = sorted({min(size, self.most_tokens + 1) for size in STEP_SIZES})
        self._costs = {size: 1 + OVERHEAD + self.token * (size - 1) for size in sizes}

    def fit(self, guesses: list[int], chances: list[float], room: int) -> list[int]:
        """Cuts or fills `guesses` to the step of at most `room` tokens that promises the most tokens for its cost.

        A guess's chance is that it and all before it are right.
        """
        expected = list(accumulate(chances, initial=1.0))
        best_size, best_rate = 1, 1.0
        for size, cost in self._costs.items():
            if size <= room and (rate := expected[min(size - 1, len(chances))] / cost) > best_rate:
                best_size, best_rate = size, rate
        return (guesses + guesses[-1:] * best_size)[: best_size - 1]


class Odds:
    """How often the guesses of each grade have lately been right."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.rates = list(priors)

    def note(self, grade: int, is_right: bool) -> None:
        self.rates[grade] += LEARNING_RATE * (is_right - self.rates[grade])


class Drafter(ABC):
    """Guesses how one sequence goes on. A wrong guess costs only time."""

    @property
    def proposal(self) -> tuple[int, Distribution] | None:
        """Its guess for the next token and what that was drawn from, if it was drawn."""
        return None

    @abstractmethod
    def add(self, token: int) -> None:
        """The sequence's next token."""

    @abstractmethod
    def draft(self, wanted: int, room: int) -> list[int]:
        """For a step of at most `room` tokens, which starts with the last one added. Only `wanted` are of use."""

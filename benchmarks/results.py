"""A measured figure beside its target."""

import statistics
from dataclasses import dataclass


@dataclass
class Result:
    name: str
    values: list[float]
    target: float | None = None
    at_most: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def verdict(self) -> str:
        met = self.median <= self.target if self.at_most else self.median >= self.target
        return "met" if met else "MISSED"

    def __str__(self) -> str:
        line = f"  {self.name:<44}{self.median:>9.2f}  ({min(self.values):.2f} to {max(self.values):.2f})"
        if self.target is None:
            return line
        return f"{line:<78}target {'<=' if self.at_most else '>='} {self.target:<5} {self.verdict}"


@dataclass
class Comparison:
    """zoo's figure and another, from the same rounds. The target is for their ratio."""

    case: str
    ours: list[float]
    peer: str
    theirs: list[float]
    target: float
    at_most: bool = False
    unit: str = "tokens/s"

    @property
    def ratio(self) -> Result:
        return Result(f"{self.case} / {self.peer}", ratios(self.ours, self.theirs), self.target, self.at_most)

    @property
    def medians(self) -> list[str]:
        values = map(statistics.median, (self.ours, self.theirs))
        return [f"{value:.0f}" if value >= 100 else f"{value:#.3g}" for value in values]


def ratios(a: list[float], b: list[float]) -> list[float]:
    return [x / y for x, y in zip(a, b, strict=True)]

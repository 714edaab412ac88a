"""A measured figure beside its target."""

import statistics
from dataclasses import dataclass


@dataclass
class Result:
    name: str
    values: list[float]
    target: float | None = None
    at_most: bool = False

    def __str__(self) -> str:
        median = statistics.median(self.values)
        line = f"  {self.name:<44}{median:>9.2f}  ({min(self.values):.2f} to {max(self.values):.2f})"
        if self.target is None:
            return line
        met = median <= self.target if self.at_most else median >= self.target
        return f"{line:<78}target {'<=' if self.at_most else '>='} {self.target:<5} {'met' if met else 'MISSED'}"


def ratios(a: list[float], b: list[float]) -> list[float]:
    return [x / y for x, y in zip(a, b, strict=True)]

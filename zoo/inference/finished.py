"""When and how the finished rows of a batch make way."""

from zoo import ops
from zoo.graph import fills_batches, recorded_batch
from zoo.ops.state import RUNNING

# About what a smaller step costs to record, in steps of one row. A GPU's rows are cheap, and its captures dear.
RECORDING_COST, CAPTURE_COST = 8, 256
LEAST_SHARE = 1 / 8  # of the rows, so that a large batch does not record every size


class IdleRows:
    """Counts what a step of `rows` spends on finished ones. They go once they have cost as much as dropping them.

    It reads no clock, so the ranks of a split model decide alike, and so does a repeated call.
    """

    def __init__(self, backend: ops.Backend, rows: int) -> None:
        self._backend, self._rows, self._wasted = backend, rows, 0
        self.is_worth_dropping = False

    def count(self, running: int, steps_left: float) -> None:
        """Before each step."""
        spare = self._rows - recorded_batch(self._backend, running)
        if spare >= LEAST_SHARE * self._rows:
            cost = CAPTURE_COST if fills_batches(self._backend) else RECORDING_COST
            self._wasted += spare
            self.is_worth_dropping = min(self._wasted, spare * steps_left) >= cost


def close_gaps(status: list[int]) -> list[int]:
    """The running rows, in an order that moves the fewest: the last ones take the places of the finished."""
    running = [row for row, value in enumerate(status) if value == RUNNING]
    last = iter(reversed(running))
    return [row if status[row] == RUNNING else next(last) for row in range(len(running))]

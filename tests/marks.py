"""Which cases of a test `make test` leaves to `make test-full`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def some_slow(values, quick=()):
    """`quick` names cases by their first value."""
    cases = [value if isinstance(value, tuple) else (value,) for value in values]
    return [pytest.param(*case) if case[0] in quick else slow(*case) for case in cases]

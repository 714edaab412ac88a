"""What scripts count on, though the manual shows another way."""

import pytest

import zoo
from tests.training.runs import batches, steady


def test_zero_grad_drops_the_gradients_of_a_plain_backward():
    engine, batch = zoo.init_training(steady()), next(batches(1))
    engine(**batch).loss.backward()
    engine.zero_grad()
    assert engine.train_step(batch) == zoo.init_training(steady()).train_step(batch)


def test_a_warning_of_init_training_points_at_the_caller():
    with pytest.warns(UserWarning, match="tuning hints") as caught:
        zoo.init_training(steady(), {"dump_state": True})
    assert [each.filename for each in caught if "tuning hints" in str(each.message)] == [__file__]

"""Compares a layout with one plain process."""

import zoo
from tests.training.runs import assert_same_history, assert_trains_fused, batches, plain_run, sgd, share, steady

STEPS = 5


def history_of(engine, data, loss_fn=None):
    results = [engine.train_step(share(batch, engine), loss_fn) for batch in data]
    return [(result.loss, result.grad_norm) for result in results]


def check_layout(make_model=steady, data=None, **options):
    """Call on every rank. Returns the engine, and the plain run's final weights."""
    data = list(batches(STEPS, tokens=13) if data is None else data)
    expected, weights = plain_run(make_model(), data, sgd)
    engine = zoo.init_training(make_model(), optimizer=sgd, **options)
    assert_same_history(history_of(engine, data), expected)
    assert_trains_fused(engine)
    return engine, weights

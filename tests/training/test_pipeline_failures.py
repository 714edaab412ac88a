"""A step that fails on one pipeline stage raises on all, and leaves the run as it was."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist

import zoo
from tests.models import VOCAB
from tests.training.layouts import history_of
from tests.training.runs import assert_same_history, batches, plain_run, sgd, share
from tests.training.test_pipeline import deep
from zoo.errors import InputError, OutOfRangeError, UnsupportedError


def check_bad_steps(**options):
    """Each raises on all ranks, and the run goes on as if it had not been tried."""
    data = list(batches(2))
    expected, _ = plain_run(deep(), data, sgd)
    engine = zoo.init_training(deep(), optimizer=sgd, pp_size=2, **options)
    batch, calls = share(data[0], engine), itertools.count()

    def spoilt(name, value=VOCAB):
        tensor = batch[name].clone()
        tensor[-1, 5] = value if engine.dp_rank == 0 else tensor[-1, 5]
        return batch | {name: tensor}

    def embedding_first(model, part):
        return model(inputs_embeds=model.get_input_embeddings()(part["input_ids"]), labels=part["labels"]).loss

    def penalized(model, part):
        return model(**part).loss + model.get_input_embeddings().weight.square().sum()

    def penalized_in_place(model, part):
        return model(**part).loss.clone().add_(model.get_input_embeddings().weight.square().sum())

    def tied_by_hand(model, part):
        states = model(**part, output_hidden_states=True).hidden_states
        return (states[-1] @ model.get_input_embeddings().weight.T).mean()

    is_first = dist.get_rank() < dist.get_world_size() // 2
    cases = [
        (OutOfRangeError, "labels holds 101", spoilt("labels"), None),
        (OutOfRangeError, "token id 101", spoilt("input_ids"), None),
        (InputError, "different batches", batch if is_first else spoilt("labels", 1), None),
        (InputError, "different batches", batch if is_first else {k: v[:1] for k, v in batch.items()}, None),
        (InputError, "returned no loss", {"input_ids": batch["input_ids"]}, None),
        (UnsupportedError, "cannot be fused", batch | {"output_attentions": True}, None),
        (UnsupportedError, "only once", batch, lambda model, part: model(**part).loss + model(**part).loss),
        (InputError, "must call the model", batch, lambda model, part: torch.ones(())),
        (InputError, "other inputs", batch, lambda model, part: model(part["input_ids"] * 0 + next(calls)).logits),
        (UnsupportedError, "weights or layers by themselves", batch, penalized),
        (UnsupportedError, "weights or layers by themselves", batch, penalized_in_place),
        (zoo.ZooError, "one number", batch, lambda model, part: model(**part).logits),
    ]
    if not options:  # a shard of the embedding cannot be called in any case
        cases.append((UnsupportedError, "weights or layers by themselves", batch, embedding_first))
    for kind, message, bad, loss_fn in cases:
        with pytest.raises(kind, match=message):
            engine.train_step(bad, loss_fn)
    with pytest.raises(OutOfRangeError, match="labels holds 101"):
        engine.evaluate([batch, spoilt("labels")])
    with pytest.raises(UnsupportedError, match="weights or layers by themselves"):
        engine.evaluate([batch], tied_by_hand)
    direct = [engine, engine.module, engine.module.model]
    for call in (*(partial(f, batch["input_ids"]) for f in direct), partial(engine.backward, None), engine.step):
        with pytest.raises(UnsupportedError, match="train_step"):
            call()
    assert_same_history(history_of(engine, data), expected)


def test_bad_steps_raise_on_all_ranks(ranks):
    ranks(2).run(check_bad_steps)


def test_a_failed_backward_pass_raises_on_all_ranks(ranks):
    def run():
        data = list(batches(2))
        engine = zoo.init_training(deep(), optimizer=sgd, pp_size=2)
        hook = engine.module.model.layers[0].mlp.up_proj.register_full_backward_hook(lambda *_: 1 / 0)
        with pytest.raises(Exception, match="division by zero"):
            engine.train_step(data[0])
        hook.remove()
        assert_same_history(history_of(engine, data), plain_run(deep(), data, sgd)[0])

    ranks(2).run(run)

"""A batch goes on without its finished rows."""

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tests import seq2seq
from tests.inference.test_generate import SAMPLING, Collector, seeded
from tests.inference.test_tensor_parallel import split
from tests.models import assert_close, assert_fused, assert_same_tokens, left_padded, pair, tiny
from zoo import compat
from zoo.cache import KVCache, storage
from zoo.compat import dynamic_cache
from zoo.errors import NumericalError
from zoo.inference.finished import IdleRows, close_gaps
from zoo.ops import REFERENCE
from zoo.ops.state import FINISHED, RUNNING

LENGTHS = (3, 9, 5, 7, 2, 8)


class Ends(hf.StoppingCriteria):
    """Ends each row after its own number of tokens. It passes for one of transformers', which a replay serves."""

    __module__ = hf.StopStringCriteria.__module__

    def __init__(self, *lengths):
        self.lengths = torch.tensor(lengths)

    def __call__(self, input_ids, scores, **kwargs):
        return (input_ids.shape[1] == self.lengths).to(input_ids.device)


def ending_at(*lengths):
    return {"stopping_criteria": [Ends(*lengths)], "eos_token_id": 101, "max_new_tokens": 60}


def watch_batches(monkeypatch):
    """The rows that each dropping keeps."""
    kept, original = [], KVCache.keep_sequences
    monkeypatch.setattr(KVCache, "keep_sequences", lambda cache, rows: (kept.append(rows), original(cache, rows))[1])
    return kept


def stop_tokens(plain, inputs, steps=40):
    """Tokens that end some rows early, and one never."""
    rows = plain.generate(**inputs, max_new_tokens=steps)[:, -steps:].tolist()
    stops = {next((t for t in row[2 * i :] if t not in rows[-2]), -1) for i, row in enumerate(rows)} - {-1}
    return {"eos_token_id": sorted(stops), "max_new_tokens": steps}


@pytest.mark.parametrize("variant", ["opt", "bloom", "llama-dynamic"])
def test_rows_end_in_turn_while_the_cache_grows(variant, monkeypatch):
    monkeypatch.setattr(storage, "MIN_HEADROOM", 2)
    (plain, model), kept = pair(variant), watch_batches(monkeypatch)
    inputs, streams = left_padded(*LENGTHS) | ending_at(11, 22, 11, 34, 45, 22), (Collector(), Collector())
    found, expected = (m.generate(**inputs, streamer=s) for m, s in zip((model, plain), streams, strict=True))
    assert (found.tolist(), streams[0].events) == (expected.tolist(), streams[1].events)
    assert kept == [[5, 1, 4, 3], [3, 2], [1]]
    assert_fused(model)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_stop_tokens(backend, monkeypatch):
    monkeypatch.setenv("ZOO_BACKEND", backend)
    (plain, model), kept, inputs = pair(), watch_batches(monkeypatch), left_padded(*LENGTHS)
    assert_same_tokens(plain, model, **inputs, **stop_tokens(plain, inputs))
    assert kept
    assert_fused(model)


def test_a_sampled_row_does_not_depend_on_when_others_end(monkeypatch):
    (_, model), kept, inputs = pair(), watch_batches(monkeypatch), left_padded(*LENGTHS) | SAMPLING
    together = seeded(model, **inputs, **ending_at(*[45] * 6))
    assert not kept
    in_turn = seeded(model, **inputs, **ending_at(11, 22, 11, 34, 45, 22))
    assert len(kept) == 3
    assert (in_turn[4].tolist(), in_turn[3, :34].tolist()) == (together[4].tolist(), together[3, :34].tolist())


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_cache_that_the_caller_sees_stays_whole(is_passed):
    inputs, caches = left_padded(*LENGTHS) | ending_at(11, 22, 11, 34, 45, 22), []
    for model in pair():
        if is_passed:
            model.generate(**inputs, past_key_values=(cache := hf.DynamicCache()))
        else:
            cache = model.generate(**inputs, return_dict_in_generate=True)[compat.CACHE]
        caches.append(dynamic_cache.cached_tensors(cache))
    for ours, theirs in zip(*caches, strict=True):
        assert_close(theirs, ours)


def test_without_a_stop_token_a_stopped_row_runs_on():
    assert_same_tokens(*pair(), **left_padded(3, 9), stopping_criteria=[Ends(11, 40)], max_new_tokens=40)


def test_an_error_names_the_sequence_as_the_caller_counts(monkeypatch):
    _, model = pair()
    keep = KVCache.keep_sequences

    def spoil_first(cache, rows):
        keep(cache, rows)
        cache.storage[:, :, 0] = torch.nan

    monkeypatch.setattr(KVCache, "keep_sequences", spoil_first)
    with pytest.raises(NumericalError, match="sequence 2"):
        model.generate(**left_padded(3, 9, 5), **ending_at(11, 40, 40))


def test_an_encoder_decoder(monkeypatch):
    (plain, model), kept = seq2seq.pair(), watch_batches(monkeypatch)
    assert_same_tokens(plain, model, **seq2seq.source(), **ending_at(3, 16, 30))
    assert kept == [[2, 1], [2, 1], [0], [0]]
    seq2seq.assert_fused(model)


def test_a_split_model(ranks):
    def run():
        plain, inputs = tiny().requires_grad_(False), left_padded(*LENGTHS)
        model = split(plain)
        with pytest.MonkeyPatch.context() as monkeypatch:
            kept = watch_batches(monkeypatch)
            assert_same_tokens(plain, model, **inputs, **stop_tokens(plain, inputs))
        assert_fused(model)
        return kept

    first, second = ranks(2).run(run)
    assert first == second != []


@pytest.mark.parametrize(
    ("rows", "running", "steps_left", "steps"), [(8, 7, 99, 8), (8, 4, 99, 2), (8, 7, 3, None), (64, 60, 99, None)]
)
def test_rows_are_dropped_only_where_that_pays(rows, running, steps_left, steps):
    idle = IdleRows(REFERENCE, rows)
    due = [(idle.count(running, steps_left), idle.is_worth_dropping)[1] for _ in range(20)]
    assert (due.index(True) + 1 if any(due) else None) == steps


@given(st.lists(st.sampled_from([RUNNING, FINISHED]), max_size=12))
def test_gaps_close_without_overwriting_a_running_row(status):
    rows = close_gaps(status)
    assert sorted(rows) == [row for row, value in enumerate(status) if value == RUNNING]
    assert all(source == target or source >= len(rows) for target, source in enumerate(rows))

import pytest
import torch
from transformers import AutoModel

import zoo
from tests.models import FAMILIES, assert_fused, assert_same_tokens, fuse, left_padded, pair, prompt, tiny
from zoo.graph.pool import MAX_IDLE, Pool
from zoo.graph.replay import CpuReplay
from zoo.inject.injection import injection_of
from zoo.ops.cpu import CpuBackend


@pytest.fixture
def native_calls(monkeypatch):
    """The number of ops in each native call."""
    calls, run = [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda self, ops: (calls.append(len(ops)), run(self, ops)))
    return calls


@pytest.mark.parametrize(
    "options", [{"do_sample": False}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}]
)
def test_a_decode_step_is_one_native_call(native_calls, options):
    _, model = pair()
    model.generate(prompt(2, 5), max_new_tokens=1, **options)
    native_calls.clear()
    model.generate(prompt(2, 5), max_new_tokens=1, **options)
    for_prompt = len(native_calls)
    model.generate(prompt(2, 5), max_new_tokens=8, **options)
    # Five ops a layer, and embedding, RoPE table, head, sampling and advance.
    assert native_calls[2 * for_prompt :] == [5 * 2 + 5] * 7


def test_beam_search_replays_too(native_calls):
    _, model = pair()
    model.generate(prompt(1, 5), max_new_tokens=6, num_beams=3)
    assert native_calls.count(5 * 2 + 3) == 5


def test_one_recording_serves_every_prompt_cache_size_and_setting(monkeypatch):
    plain, model = pair()
    assert_same_tokens(plain, model, prompt(2, 3))
    monkeypatch.setattr(CpuReplay, "__init__", None)  # a new recording would now fail
    assert_same_tokens(plain, model, **left_padded(4, 30), max_new_tokens=300, repetition_penalty=1.3)
    assert_fused(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_replay_gives_the_eager_result_exactly(family, native_calls):
    plain, inputs = tiny(family), left_padded(3, 9)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    eager = fuse(plain, graph=False)
    expected = eager.generate(**inputs, **options).logits
    assert not zoo.report(eager).graph
    assert set(native_calls) == {1}
    assert torch.equal(torch.stack(fuse(plain).generate(**inputs, **options).logits), torch.stack(expected))
    assert max(native_calls) > 1


def test_results_are_not_overwritten_by_a_later_replay():
    _, model = pair(auto=AutoModel)
    first = model(torch.tensor([[5]])).last_hidden_state
    kept = first.clone()
    assert not torch.equal(model(torch.tensor([[6]])).last_hidden_state, kept)
    assert torch.equal(first, kept)


def test_recordings_are_bounded_and_hold_no_cache():
    _, model = pair()
    for batch in range(1, MAX_IDLE + 4):
        model.generate(prompt(batch, 2), max_new_tokens=2)
    steps = injection_of(model.model).binding.steps
    assert len(steps) == MAX_IDLE
    assert not any(hasattr(step.buffers.cache, "storage") for _, step in steps._idle)


def test_a_pool_lends_to_one_caller_at_a_time_and_drops_what_failed():
    pool = Pool()
    with pool.lend("a", object) as first, pool.lend("a", object) as second:
        assert first is not second
    with pytest.raises(KeyError), pool.lend("a", object) as failed:
        raise KeyError
    with pool.lend("a", object) as again:
        assert {again, failed} == {first, second}

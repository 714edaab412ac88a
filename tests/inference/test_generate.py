"""The options of a fused `generate`, against the plain model's."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from tests.models import (
    FAMILIES,
    VOCAB,
    assert_close,
    assert_fused,
    assert_same_tokens,
    fuse,
    left_padded,
    pair,
    prompt,
    tiny,
)
from zoo import compat

families = pytest.mark.parametrize("family", FAMILIES)
SCORES = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 8}
SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.2}


class Collector:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append((tokens.dtype, tokens.tolist()))

    def end(self):
        self.events.append("end")


class FavourSuccessor(hf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        scores[torch.arange(len(scores)), (input_ids[:, -1] + 1) % VOCAB] += 3  # in place, as many do
        return scores


class StopRowsInTurn(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids.shape[1] == 8 + 2 * torch.arange(len(input_ids))


def seeded(model, *args, seed=7, **options):
    torch.manual_seed(seed)
    return model.generate(*args, **options)


@families
def test_left_padded_rows_come_out_as_when_alone(family):
    (plain, model), inputs = pair(family), left_padded(3, 20)
    together = model.generate(**inputs, max_new_tokens=10)
    for row, length in enumerate((3, 20)):
        alone = plain.generate(inputs["input_ids"][row : row + 1, -length:], max_new_tokens=10)
        assert together[row, -10:].tolist() == alone[0, -10:].tolist()
    assert_fused(model)


@pytest.mark.parametrize("copies", [4, 11])
def test_one_prompt_many_times_gives_equal_rows(copies):
    plain, model = pair()
    assert len(assert_same_tokens(plain, model, prompt(1, 7).repeat(copies, 1)).unique(dim=0)) == 1
    assert_fused(model)


@families
def test_beam_search(family):
    (plain, model), inputs = pair(family), left_padded(4, 7)
    found, expected = (m.generate(**inputs, num_beams=3, num_return_sequences=2, **SCORES) for m in (model, plain))
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.sequences_scores, expected.sequences_scores)
    assert_fused(model)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 1.8, "no_repeat_ngram_size": 2, "bad_words_ids": [[5], [7, 8]]},
        {"logits_processor": [FavourSuccessor()]},
        {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=4)]},
        {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=9)]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 9, 50]},
        {"stopping_criteria": [StopRowsInTurn()]},
        {"stopping_criteria": [StopRowsInTurn()], "eos_token_id": 100},
        {"max_new_tokens": 1},
        {"max_new_tokens": None, "max_length": 9},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"position_ids": torch.arange(6).repeat(2, 1) + torch.tensor([[3], [40]])},
    ],
    ids=lambda options: "+".join(options),
)
def test_greedy_options(options):
    plain, model = pair()
    assert_same_tokens(plain, model, **left_padded(3, 6), **options)
    assert_fused(model)


@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 5}, {"min_length": 12}, {"pad_token_id": 77}])
def test_rows_end_at_their_own_stop_tokens(options):
    (plain, model), ids = pair(), prompt(3, 6)
    free = plain.generate(ids, max_new_tokens=12)
    stops = [int(free[0, 7]), int(free[1, 10]), int(free[2, 13])]
    expected = assert_same_tokens(plain, model, ids, eos_token_id=stops, **options)
    assert not torch.equal(expected, free)
    assert_fused(model)


def test_a_huge_limit_costs_nothing_if_a_stop_token_comes():
    (plain, model), ids = pair("gpt2"), prompt(1, 6)
    stop = int(plain.generate(ids, max_new_tokens=3)[0, -1])
    assert_same_tokens(plain, model, ids, eos_token_id=stop, max_new_tokens=10**12)


@families
def test_embeddings_as_the_prompt(family):
    plain, model = pair(family)
    mask = left_padded(2, 5)["attention_mask"]
    assert_same_tokens(plain, model, inputs_embeds=torch.randn(2, 5, 48), attention_mask=mask)
    assert_same_tokens(plain, model)  # no prompt at all
    assert_fused(model)


def test_scores_logits_cache_and_hidden_states():
    (plain, model), inputs = pair(), left_padded(3, 6)
    for extra in ({"output_logits": True}, {"output_hidden_states": True}):
        found, expected = (m.generate(**inputs, repetition_penalty=1.5, **extra, **SCORES) for m in (model, plain))
        assert (type(found), found.keys()) == (type(expected), expected.keys())
        assert_close(torch.stack(found.scores), torch.stack(expected.scores))
        assert_close(found[compat.CACHE].layers[0].values, expected[compat.CACHE].layers[0].values)
        assert_close(*(torch.stack(out.logits or out.hidden_states[-1]) for out in (found, expected)))
    assert_fused(model)


def test_streamer():
    (plain, model), ids = pair(), prompt(1, 5)
    ours, theirs = Collector(), Collector()
    model.generate(ids, max_new_tokens=6, streamer=ours)
    plain.generate(ids, max_new_tokens=6, streamer=theirs)
    assert ours.events == theirs.events
    assert_fused(model)


def test_sampling_repeats_under_a_seed(target):
    (_, model), inputs = pair(), left_padded(3, 6)
    options = {**inputs, **SAMPLING, "max_new_tokens": 20, "num_return_sequences": 2}
    first = seeded(model, **options)
    assert torch.equal(seeded(model, **options), first)
    assert not torch.equal(seeded(model, seed=8, **options), first)
    assert len(first.unique(dim=0)) == 4
    # With scores, transformers' processors do the filtering that the kernel did.
    with_scores = seeded(model, **options, return_dict_in_generate=True, output_scores=True)
    assert torch.equal(with_scores.sequences, first)
    assert_fused(model)


def test_sampled_tokens_follow_transformers_distribution():
    (plain, model), ids, draws = pair(), prompt(1, 4), 4000
    options = {**SAMPLING, "top_k": 4, "max_new_tokens": 2, "num_return_sequences": draws}

    def frequencies(m):
        tokens = seeded(m, ids, **options)[:, -2:]
        return (tokens[:, 0] * VOCAB + tokens[:, 1]).bincount(minlength=VOCAB**2) / draws

    found, expected = frequencies(model), frequencies(plain)
    assert torch.equal(found > 0, expected > 0)
    assert ((found - expected).abs() <= 4 * (2 * expected / draws).sqrt()).all()
    assert_fused(model)


@families
def test_assisted_decoding(family):
    (plain, model), ids = pair(family), prompt(1, 6).repeat(1, 2)
    expected = plain.generate(ids, max_new_tokens=20)
    close_draft, poor_draft = fuse(plain), fuse(tiny(family, num_hidden_layers=1))
    for helper in ({"assistant_model": close_draft}, {"assistant_model": poor_draft}, {"prompt_lookup_num_tokens": 3}):
        assert torch.equal(model.generate(ids, max_new_tokens=20, **helper), expected)
    for m in (model, close_draft, poor_draft):
        assert_fused(m)


def test_a_processor_may_call_the_model():
    plain, model = pair()
    assert_same_tokens(plain, model, prompt(1, 5), guidance_scale=2.0, negative_prompt_ids=prompt(1, 3))
    assert_fused(model)


def test_pipeline_and_stop_strings():
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    plain, model = pair("gpt2", vocab_size=len(tokenizer))
    texts, options = ["Hello there, my", "A"], {"max_new_tokens": 8, "do_sample": False, "batch_size": 2}
    found, expected = (hf.pipeline("text-generation", m, tokenizer=tokenizer)(texts, **options) for m in (model, plain))
    assert found == expected

    ids = tokenizer(texts[0], return_tensors="pt").input_ids
    stop = tokenizer.decode(plain.generate(ids, max_new_tokens=3)[0, -1])
    assert assert_same_tokens(plain, model, ids, stop_strings=[stop], tokenizer=tokenizer).shape[1] <= ids.shape[1] + 3
    assert_fused(model)


@pytest.mark.parametrize("variant", ["gpt2", "llama"])
def test_threads_share_a_model(variant):
    plain, model = pair(variant)
    prompts = [prompt(1 + i % 2, 3 + i) for i in range(8)]
    model.to(torch.float64).to(torch.float32)  # so that the threads also race to bind it
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda ids: model.generate(ids, max_new_tokens=40).tolist(), prompts))
    assert found == [plain.generate(ids, max_new_tokens=40).tolist() for ids in prompts]
    assert_fused(model)


def test_ctrl_c_stops_a_generation_and_the_model_goes_on():
    plain, model = pair("bloom")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model.generate(prompt(1, 4), max_new_tokens=500_000)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same_tokens(plain, model, prompt(1, 4))
    assert_fused(model)

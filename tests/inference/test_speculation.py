"""Prompt lookup and assistants on zoo's own loop, against plain decoding in transformers."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests import conformance, seq2seq
from tests.inference.test_generate import SAMPLING, Collector, FavourSuccessor, seeded
from tests.models import VOCAB, assert_close, assert_fused, assert_same_tokens, fuse, pair, prompt, tiny
from tests.speculation import LOOKUP, check_drafts, near_copy, own_loop_only, run, trusting
from zoo import compat
from zoo.errors import InputError, OutOfRangeError
from zoo.inference.speculation import SpeculativeLoop
from zoo.inference.speculation.assistant import Assistant
from zoo.inference.speculation.drafts import Prices
from zoo.inference.speculation.lookup import Lookup
from zoo.inference.speculation.rejection import draw, keep_or_replace
from zoo.inject.injection import injection_of

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def llama():
    plain, model = pair()
    return plain, model, fuse(near_copy(plain))


@pytest.fixture(params=["lookup", "assistant"])
def drafting(request, llama):
    with trusting():
        yield LOOKUP if request.param == "lookup" else {"assistant_model": llama[2]}


@pytest.mark.parametrize("family", ["llama", "opt", *(pytest.param(f, marks=slow) for f in ("gpt2", "bloom"))])
def test_greedy_tokens_and_cache_after_a_padded_prompt(family):
    plain, model = pair(family)
    mask = (torch.arange(9) > 2).long()[None]
    check_drafts(plain, model, input_ids=prompt(1, 9) * mask, attention_mask=mask)
    assert_fused(model)


@slow
def test_the_reference_back_end_and_no_recording(monkeypatch):
    plain = tiny().requires_grad_(False)
    check_drafts(plain, fuse(plain, graph=False), input_ids=prompt(1, 5))
    monkeypatch.setenv("ZOO_BACKEND", "reference")
    check_drafts(plain, fuse(plain), input_ids=prompt(1, 5))


@pytest.mark.parametrize("case", ["mistral", "mixtral"])
def test_windows_and_experts(case):
    plain = conformance.build(case).requires_grad_(False)
    check_drafts(plain, model := fuse(plain), input_ids=prompt(1, 7))
    conformance.assert_all_fused(model)


@slow
@pytest.mark.parametrize("case", conformance.CASES)
def test_every_architecture(case):
    plain = conformance.build(case).requires_grad_(False)
    if not conformance.is_causal(plain) or case == "phi3-longrope":
        pytest.skip("no decoder alone, or one that starts its cache over")
    check_drafts(plain, fuse(plain), input_ids=prompt(1, 7))


@pytest.mark.parametrize("variant", ["llama-dynamic", "llama-longrope"])
def test_rope_that_changes_with_the_length(variant):
    """Transformers' own assisted loop gives a whole draft the frequencies of its last token."""
    plain, model = pair(variant)
    check_drafts(plain, model, input_ids=prompt(1, 3))
    assert_fused(model)


@pytest.mark.parametrize("variant", ["flan", pytest.param("t5", marks=slow)])
def test_t5(variant):
    plain, model = seq2seq.pair(variant)
    check_drafts(plain, model, **{name: rows[1:] for name, rows in seq2seq.source(12, 8).items()})
    seq2seq.assert_fused(model)


@pytest.mark.parametrize("scheme", ["int8", pytest.param("int4", marks=slow)])
def test_a_quantized_model_gives_its_own_plain_tokens(scheme):
    model = fuse(tiny(), quantize=scheme)
    check_drafts(model, model, assistant=fuse(tiny()), input_ids=prompt(1, 6))
    assert_fused(model)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 1.1, "no_repeat_ngram_size": 5, "bad_words_ids": [[5], [7, 8]]},
        {"max_new_tokens": 1},
        {"max_new_tokens": 2},
        {"position_ids": torch.arange(6)[None] + 40},
        {"input_ids": None, "inputs_embeds": torch.randn(1, 5, 48, generator=torch.Generator().manual_seed(0))},
    ],
    ids=lambda options: "+".join(options),
)
def test_options(llama, drafting, options):
    plain, model, _ = llama
    options = {"input_ids": prompt(1, 6), "max_new_tokens": 30} | options
    assert run(model, **options, **drafting)[0].sequences.tolist() == plain.generate(**options).tolist()
    assert_fused(model)


def test_the_cache_grows_under_drafts(llama, drafting):
    (_, model, _), options = llama, {"input_ids": prompt(1, 6), "max_new_tokens": 150}
    assert run(model, **options, **drafting)[0].sequences.tolist() == model.generate(**options).tolist()


def test_a_stop_token_within_a_draft_and_minimum_lengths(llama):
    (plain, model, _), ids, helper = llama, prompt(1, 6), fuse(llama[0])
    free = plain.generate(ids, max_new_tokens=16)[0, 6:].tolist()
    for index, least in [(1, 0), (3, 0), (9, 0), (3, 3), (3, 4), (2, 11)]:
        options = {"max_new_tokens": 16, "eos_token_id": free[index], "min_new_tokens": least}
        found, _ = run(model, input_ids=ids, assistant_model=helper, **options)
        assert found.sequences.tolist() == plain.generate(ids, **options).tolist()
        assert found[compat.CACHE].get_seq_length() == found.sequences.shape[1] - 1


def test_a_stop_string_within_a_draft():
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    (plain, model), ids = pair("gpt2", vocab_size=len(tokenizer), n_layer=1), prompt(1, 4)
    free, steps = run(model, input_ids=ids, max_new_tokens=12, assistant_model=model)
    assert steps[1] > 1
    options = {"max_new_tokens": 12, "stop_strings": tokenizer.decode(free.sequences[0, 4:6]), "tokenizer": tokenizer}
    found, _ = run(model, input_ids=ids, assistant_model=model, **options)
    assert found.sequences.tolist() == plain.generate(ids, **options).tolist() == free.sequences[:, :6].tolist()


def test_scores_and_logits(llama, drafting):
    (plain, model, _), options = llama, {"input_ids": prompt(1, 6), "max_new_tokens": 30, "repetition_penalty": 1.1}
    options |= {"output_scores": True, "output_logits": True}
    found, expected = run(model, **options, **drafting)[0], plain.generate(**options, return_dict_in_generate=True)
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    for name in ("scores", "logits"):
        assert_close(torch.stack(found[name]), torch.stack(expected[name]))


@pytest.mark.parametrize("gives_all_ids", [True, False])
def test_a_passed_cache(llama, drafting, gives_all_ids):
    plain, model, _ = llama
    first, _ = run(model, input_ids=prompt(1, 6), max_new_tokens=9, **drafting)
    ids, cache = torch.cat([first.sequences, prompt(1, 3)], 1), first[compat.CACHE]
    keys = cache.layers[0].keys
    before, expected = keys.clone(), plain.generate(ids, max_new_tokens=20)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 20, compat.CACHE: cache}
    ids[0, 2] = 10**9  # the cache stands for it
    found, _ = run(model, input_ids=ids if gives_all_ids else ids[:, -4:], **options, **drafting)
    assert found.sequences[0, -20:].tolist() == expected[0, -20:].tolist()
    assert torch.equal(keys, before) and cache.get_seq_length() == expected.shape[1] - 1


@pytest.mark.parametrize("family", ["gpt2", pytest.param("opt", marks=slow)])
def test_no_draft_passes_a_table_of_positions(family):
    size = "n_positions" if family == "gpt2" else "max_position_embeddings"
    (plain, model), ids = pair(family, **{size: 21}), prompt(1, 5)
    expected = plain.generate(ids, max_new_tokens=17).tolist()
    short = fuse(tiny(family, **{size: 9}))
    for drafting in (LOOKUP, {"assistant_model": model}, {"assistant_model": short}):
        with trusting():
            assert run(model, input_ids=ids, max_new_tokens=17, **drafting)[0].sequences.tolist() == expected
            with pytest.raises(OutOfRangeError, match="Position 21 is outside"):
                run(model, input_ids=ids, max_new_tokens=30, eos_token_id=VOCAB + 1, **drafting)


def test_a_streamer_gets_each_steps_tokens_as_from_transformers(llama):
    (plain, model, _), ids, ours, theirs = llama, prompt(1, 5), Collector(), Collector()
    plain.generate(ids, max_new_tokens=12, streamer=theirs, assistant_model=plain)
    with own_loop_only(), trusting():
        model.generate(ids, max_new_tokens=12, streamer=ours, assistant_model=model)

    def joined(events):
        return {dtype for dtype, _ in events[:-1]}, [t for _, (row,) in events[:-1] for t in row], events[-1]

    assert joined(ours.events) == joined(theirs.events) and len(ours.events) < 8


def test_sampling_gives_the_plain_loops_tokens_for_a_seed(llama, drafting):
    (_, model, _), options = llama, {"input_ids": prompt(1, 6), "max_new_tokens": 60, **SAMPLING, "temperature": 0.5}
    options["top_k"] = 30 if drafting is LOOKUP else 0  # or an assistant would draw its guesses
    torch.manual_seed(7)
    found, steps = run(model, **options, **drafting)
    assert found.sequences.tolist() == seeded(model, **options).tolist()
    assert max(steps) > 1


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
def test_sampled_tokens_follow_the_models_distribution(drafter):
    """Each token, placed within its own distribution with the drafter's favourites first, must be uniform.

    A rule that favours the draft, or draws from the whole distribution after a miss, crowds the low end.
    """
    (plain, model), other = pair(vocab_size=4, num_hidden_layers=1), tiny("gpt2", vocab_size=4, n_layer=1)
    ids, options = torch.tensor([[1, 2, 3]]), {"do_sample": True, "temperature": 2.0, "top_k": 3}
    drafting = LOOKUP if drafter == "lookup" else {"assistant_model": fuse(other)}
    with trusting(), mock.patch.object(SpeculativeLoop, "_accept", spy_on_guesses(guesses := [])):
        found, steps = run(model, input_ids=ids, max_new_tokens=500, **options, **drafting)
    tokens, guesses = found.sequences[0, 3:, None], torch.tensor(guesses)[:, None]
    p, q = (hf.TopKLogitsWarper(3)(None, m(found.sequences).logits[0, 2:-1] / 2).softmax(-1) for m in (plain, other))
    favoured = F.one_hot(guesses[:, 0], 4) if drafter == "lookup" else q - p
    favoured = favoured + 1e-5 * torch.arange(4)  # no ties
    below = (p * (favoured > favoured.gather(1, tokens))).sum(1)
    places = (below + torch.rand(500) * p.gather(1, tokens)[:, 0]).sort().values
    assert (places - torch.linspace(0, 1, 500)).abs().max() < 1.95 / 500**0.5  # Kolmogorov-Smirnov, at 0.1%
    assert p.gather(1, tokens).min() > 0 and 150 < len(steps) < 420


def spy_on_guesses(guesses, accept=SpeculativeLoop._accept):
    def spy(loop, *pick):
        guesses.append((loop._drafter.draft(1, 2) or [0])[0] if isinstance(loop._drafter, Lookup) else 0)
        return accept(loop, *pick)

    return spy


def test_the_rejection_rule_gives_the_models_chances():
    q, p, draws = {0: 0.6, 1: 0.3, 2: 0.1}, {1: 0.2, 2: 0.3, 3: 0.5}, 3000
    counts = torch.tensor([keep_or_replace(draw(q), q, p) for _ in range(draws)]).bincount()
    assert counts[0] == 0 and (counts[1:] / draws - torch.tensor([*p.values()])).abs().max() < 0.03


def test_an_assistant_that_equals_the_model_is_always_right_when_sampling(llama):
    (_, model, _), options = llama, {"input_ids": prompt(1, 6), "max_new_tokens": 33, **SAMPLING}
    with trusting():
        found, steps = run(model, assistant_model=model, eos_token_id=5, min_new_tokens=33, **options)
    assert steps == [1, 8, 8, 8, 8] and 5 not in found.sequences[0, 6:]


def test_a_poor_assistant_is_soon_left_alone(llama, monkeypatch):
    (_, model, _), poor, drafts, make = llama, fuse(tiny("gpt2")), [], Assistant._make_guesses
    monkeypatch.setattr(Assistant, "_make_guesses", lambda *args: drafts.append(args) or make(*args))
    found, _ = run(model, input_ids=(ids := prompt(1, 6)), max_new_tokens=100, assistant_model=poor)
    assert torch.equal(found.sequences, model.generate(ids, max_new_tokens=100))
    assert 3 < len(drafts) < 15
    assert_fused(poor)


def test_an_assistants_own_settings_bound_its_drafts(llama):
    (plain, model, _), options = llama, {"input_ids": prompt(1, 6), "max_new_tokens": 40}
    helper = fuse(plain)
    assert max(run(model, assistant_model=helper, **options)[1]) > 3
    for count in (0, 2):
        helper.generation_config.num_assistant_tokens = count
        assert max(run(model, assistant_model=helper, **options)[1]) == count + 1
    helper.generation_config.assistant_confidence_threshold = 1.0
    assert max(run(model, assistant_model=helper, **options)[1]) == 2


def lookup_steps(model, text, answer, most=10):
    """The size of each step that it would take to give `answer`."""
    lookup = Lookup(list(text), 2, Prices(injection_of(model.model).binding.stack, most))
    lookup.add(answer[0])
    sizes, done = [], 1
    while done < len(answer):
        draft = lookup.draft(len(answer) - done - 1, 99)
        assert len(draft) <= most and set(draft) <= {*text, *answer[:done]}
        sizes.append(len(draft) + 1)
        for guess in [*draft, None][: len(answer) - done]:
            lookup.add(token := answer[done])
            done += 1
            if token != guess:
                break
    return sizes


def test_lookup_follows_a_copy_backs_off_and_comes_back(llama):
    text, noise = prompt(200).tolist(), torch.randint(20, (400,)).add(200).tolist()
    assert len(lookup_steps(llama[1], text, text[50:])) < 24
    assert len(lookup_steps(llama[1], [], [1, 2, 3] * 50)) < 27
    sizes = lookup_steps(llama[1], text, noise)
    assert sum(sizes) < 1.4 * len(sizes)  # though nearly each token has a match
    assert len(lookup_steps(llama[1], text, noise + text)) < len(sizes) + 30


@given(st.lists(st.integers(0, 2), max_size=9), st.lists(st.integers(0, 2), min_size=1), st.integers(1, 20))
def test_lookup_on_any_text(llama, text, answer, most):
    assert len(lookup_steps(llama[1], text, answer, most)) < len(answer)


def test_what_stays_with_transformers_loop(llama):
    (plain, model, _), ids, helper = llama, prompt(1, 4).repeat(1, 2), near_copy(llama[0])
    before = type(helper), copy.deepcopy(helper.state_dict())
    for drafting, options in [
        ({"assistant_model": helper}, {}),
        (LOOKUP, {"logits_processor": [FavourSuccessor()]}),
        (LOOKUP, {"output_hidden_states": True, "return_dict_in_generate": True}),
    ]:
        options["max_new_tokens"] = 10
        assert torch.equal(*(m.generate(ids, **options, **more)[0] for m, more in [(model, drafting), (plain, {})]))
        with pytest.raises(AssertionError, match="transformers' loop"), own_loop_only():
            model.generate(ids, **options, **drafting)
    assert type(helper) is before[0] and all(map(torch.equal, helper.state_dict().values(), before[1].values()))
    assert_fused(model)


def test_bad_options(llama):
    model, ids = llama[1], prompt(1, 4)
    for options in ({"prompt_lookup_num_tokens": n} for n in (0, -1, 2.5, "3", float("nan"))):
        with pytest.raises(InputError, match="prompt_lookup_num_tokens is"):
            model.generate(ids, max_new_tokens=4, **options)
    with pytest.raises(InputError, match="max_matching_ngram_size is -1"):
        model.generate(ids, max_new_tokens=4, max_matching_ngram_size=-1, **LOOKUP)
    with pytest.raises(ValueError, match="batch_size = 1"):
        model.generate(prompt(2, 4), max_new_tokens=4, **LOOKUP)
    huge = {"prompt_lookup_num_tokens": 10**9, "max_matching_ngram_size": 10**9}
    assert torch.equal(model.generate(ids, max_new_tokens=30, **huge), llama[0].generate(ids, max_new_tokens=30))


def check_ranks():
    plain, ids = tiny().requires_grad_(False), prompt(1, 6)
    model, helper = (fuse(each, tp_size=2) for each in (plain, near_copy(plain)))
    assert_same_tokens(plain, model, ids, max_new_tokens=30)
    check_drafts(model, model, assistant=helper, input_ids=ids)
    own = fuse(near_copy(plain, seed=dist.get_rank()))
    check_drafts(model, model, assistant=own, input_ids=ids)
    assert_fused(model)
    assert zoo.report(model).tp_size == 2
    torch.manual_seed(dist.get_rank())
    options = {"input_ids": ids, "max_new_tokens": 30, **SAMPLING}
    return [run(model, assistant_model=each, **options)[0].sequences.tolist() for each in (helper, own)]


def test_ranks_take_the_same_decisions_even_if_their_assistants_differ(ranks):
    first, second = ranks(2).run(check_ranks)
    assert first == second

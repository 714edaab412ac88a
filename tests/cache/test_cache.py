"""The KV cache, as its caller sees it through a DynamicCache."""

import copy

import pytest
import torch
import transformers as hf

from tests.models import FAMILIES, assert_close, assert_fell_back, assert_fused, assert_same_tokens, pair, prompt
from zoo import compat
from zoo.cache.storage import MIN_HEADROOM


def feed(model, ids, cache):
    return model(ids, past_key_values=cache).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_passes_between_fused_and_plain_models(family):
    (plain, model), ids = pair(family), prompt(2, 17)
    cache = model(ids[:, :8])[compat.CACHE]
    assert type(cache) is hf.DynamicCache
    turns = [(model, 8, 12), (plain, 12, 14), (model, 14, 15), (model, 15, 17)]
    found = torch.cat([feed(m, ids[:, start:end], cache) for m, start, end in turns], 1)
    expected = plain(ids)
    assert_close(found, expected.logits[:, 8:])
    assert_close(cache.layers[1].keys, expected[compat.CACHE].layers[1].keys)
    assert_fused(model)


def test_appending_copies_nothing_until_the_cache_is_full():
    (plain, model), ids, cache = pair(), prompt(1, MIN_HEADROOM + 10), hf.DynamicCache()
    addresses = []
    for token in ids.split(1, 1):
        logits = feed(model, token, cache)
        addresses.append(cache.layers[0].keys.data_ptr())
    assert len(set(addresses[: MIN_HEADROOM + 1])) == 1
    assert len(set(addresses)) == 2
    assert_close(logits, plain(ids).logits[:, -1:])


def test_the_spare_room_holds_no_old_data():
    _, model = pair()
    leftovers = [torch.full((2 * 2 * 2 * 133 * 8,), torch.nan) for _ in range(8)]
    del leftovers
    keys = model(prompt(1, 5))[compat.CACHE].layers[0].keys
    assert torch.empty(0).set_(keys.untyped_storage()).count_nonzero() == 2 * 2 * keys.numel()


def test_cropping_leaves_tensors_that_were_handed_out_alone():
    (plain, model), ids, cache = pair(), prompt(1, 8), hf.DynamicCache()
    feed(model, torch.cat([ids[:, :5], prompt(1, 3)], 1), cache)
    keys = cache.layers[0].keys
    kept = keys.clone()
    cache.crop(-3)
    assert_close(feed(model, ids[:, 5:], cache), plain(ids).logits[:, 5:])
    assert torch.equal(keys, kept)


def test_copies_of_a_cache_go_their_own_ways():
    (plain, model), prefix, cache = pair(), prompt(1, 6), hf.DynamicCache()
    feed(model, prefix, cache)
    shallow = copy.copy(cache)
    shallow.layers = list(map(copy.copy, cache.layers))
    branches = [(one, prompt(1, 4)) for one in (cache, copy.deepcopy(cache), shallow)]
    for one, ids in branches:
        feed(model, ids[:, :2], one)
    for one, ids in branches:
        assert_close(feed(model, ids[:, 2:], one), plain(torch.cat([prefix, ids], 1)).logits[:, 8:])


def test_edits_of_a_cache_take_effect():
    (plain, model), ids = pair(), prompt(2, 7)
    results = []
    for m in (model, plain):
        cache = m(ids[:, :5])[compat.CACHE]
        cache.layers[0].values.mul_(2)
        feed(m, ids[:, 5:6], cache)
        cache.batch_select_indices(torch.tensor([1, 1, 0]))
        results.append(feed(m, ids[[0, 1, 1], 6:], cache))
    assert_close(*results)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_continues_from_generates_cache(family):
    (plain, model), cache = pair(family), hf.DynamicCache()
    first = model.generate(prompt(1, 5), past_key_values=cache, max_new_tokens=6)
    assert cache.get_seq_length() == 10
    ids = torch.cat([first, prompt(1, 3)], 1)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6}
    assert torch.equal(model.generate(ids, past_key_values=cache, **options), plain.generate(ids, **options))
    assert_fused(model)


def test_a_static_cache_takes_the_slow_path():
    plain, model = pair()
    assert_same_tokens(plain, model, prompt(1, 5), cache_implementation="static")
    assert_fell_back(model, "StaticCache")

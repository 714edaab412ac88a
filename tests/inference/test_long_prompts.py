"""Prompts in chunks, against transformers on the whole."""

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from tests import seq2seq
from tests.inference.test_tensor_parallel import check_fused
from tests.models import assert_close, assert_fused, assert_same_tokens, fuse, left_padded, pair, prompt
from tests.policies.test_experts import BALANCED, MIXED, assert_same_routing, build
from zoo import compat, ops
from zoo.cache import KVCache
from zoo.compat import dynamic_cache
from zoo.inference import prompt as chunking
from zoo.inject.injection import injection_of
from zoo.ops.reference import attention


def use_small_chunks(monkeypatch):
    """Of up to 6 tokens. Returns the tokens of each call of attention."""
    for name in ("CPU_CHUNK_ROWS", "GPU_CHUNK_ROWS", "MIN_CHUNK_TOKENS"):
        monkeypatch.setattr(chunking, name, 6)
    sizes, original = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *args: (sizes.append(args[2].tokens), original(*args))[1])
    return sizes


def check_chunks(plain, model, sizes, inputs, are_chunked=True, **options):
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    sizes.clear()
    found, expected = (each(**inputs, output_hidden_states=True, **options) for each in (model, plain))
    seq2seq.assert_same(found, expected)
    assert (max(sizes) <= 6) == are_chunked
    if compat.CACHE in found:
        for ours, theirs in zip(
            *(dynamic_cache.cached_tensors(x[compat.CACHE]) for x in (found, expected)), strict=True
        ):
            assert_close(ours, theirs)
    assert_fused(model)


def right_padded():
    return {name: value.flip(1) for name, value in left_padded(4, 23).items()}


@pytest.mark.parametrize("variant", ["opt", "bloom", "llama-dynamic"])
def test_chunks_equal_the_whole(variant, monkeypatch):
    (plain, model), sizes = pair(variant), use_small_chunks(monkeypatch)
    check_chunks(plain, model, sizes, right_padded())
    check_chunks(plain, model, sizes, {"inputs_embeds": torch.randn(2, 23, 48)}, use_cache=False)
    # BLOOM's attention is eager: padding on the left gets the mean of all values.
    check_chunks(plain, model, sizes, left_padded(4, 23), are_chunked=variant != "bloom")


@pytest.mark.parametrize("variant", ["llama", "bloom", "opt-350m"])
def test_generate_runs_the_last_block_for_the_last_token_alone(variant, monkeypatch):
    (plain, model), sizes, inputs = pair(variant), use_small_chunks(monkeypatch), right_padded()
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    found, expected = (each.generate(**inputs, **options) for each in (model, plain))
    assert sizes[-(4 * len(found[compat.CACHE]) - 3) :] == [5, 6, 6, 6] * (len(found[compat.CACHE]) - 1) + [1]
    assert_close(found.logits[0], expected.logits[0])
    for ours, theirs in zip(*(dynamic_cache.cached_tensors(x[compat.CACHE]) for x in (found, expected)), strict=True):
        assert_close(ours, theirs)
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert_fused(model)


def test_on_each_back_end_and_after_a_past(target, monkeypatch):
    (plain, model), sizes, ids = pair(), use_small_chunks(monkeypatch), prompt(2, 40)
    monkeypatch.setattr(attention, "QUERY_CHUNK", 4)
    check_chunks(plain, model, sizes, left_padded(4, 23))
    cache = hf.DynamicCache()
    found = [model(part, past_key_values=cache).logits for part in ids.split(20, 1)]
    assert_close(torch.cat(found, 1), plain(ids).logits)


@torch.no_grad()
def test_windows_and_router_logits(monkeypatch):
    plain = build("qwen3_moe", **MIXED | BALANCED, num_hidden_layers=3, use_sliding_window=True, sliding_window=8)
    model, sizes, inputs = fuse(plain), use_small_chunks(monkeypatch), left_padded(9, 23)
    batch = inputs | {"labels": inputs["input_ids"]}
    assert_same_routing(model(**batch), plain(**batch), batch)
    assert max(sizes) == 6
    assert_same_tokens(plain, model, **inputs, output_router_logits=False)


def test_a_long_target_of_an_encoder_decoder(monkeypatch):
    (plain, model), sizes, batch = seq2seq.pair(), use_small_chunks(monkeypatch), seq2seq.labelled()
    seq2seq.assert_same(*(each(**batch, output_hidden_states=True) for each in (model, plain)))
    assert set(sizes) == {5, 6}


def test_a_split_model(ranks):
    def run():
        with pytest.MonkeyPatch.context() as monkeypatch:
            sizes = use_small_chunks(monkeypatch)
            check_fused("llama")
        assert 5 in sizes and 20 not in sizes

    ranks(2).run(run)


def test_an_interrupted_prompt_leaves_the_cache_as_it_was(monkeypatch):
    (plain, model), ids, cache = pair(), prompt(1, 30), hf.DynamicCache()
    model(ids[:, :5], past_key_values=cache)
    sizes, counted = use_small_chunks(monkeypatch), ops.attention

    def interrupt(*args):
        if len(sizes) == 7:
            raise KeyboardInterrupt
        return counted(*args)

    with monkeypatch.context() as inner, pytest.raises(KeyboardInterrupt):
        inner.setattr(ops, "attention", interrupt)
        model(prompt(1, 25), past_key_values=cache)
    assert cache.get_seq_length() == 5
    assert_close(model(ids[:, 5:], past_key_values=cache).logits, plain(ids).logits[:, 5:])


class Sizes(TorchDispatchMode):
    """The shapes of all tensors that torch makes."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.shapes |= {tensor.shape for tensor in compat.tensors_in(result)}
        return result


def test_memory_is_linear_and_the_mlps_stays_the_same(target, monkeypatch):
    monkeypatch.setattr(chunking, "CPU_CHUNK_ROWS", 128)
    binding = injection_of(pair()[1].base_model).binding

    def largest(tokens):
        ids, mask = prompt(tokens), (torch.arange(tokens) > 2)[None]
        request = chunking.Request(
            ids[None].shape, 1, tokens, ids, torch.arange(tokens), tokens, mask, None, *[False] * 3
        )
        with Sizes() as seen:
            chunking.run_prompt(binding, request, KVCache(binding.stack.layout, 1, tokens, kept=False), None)
        return max(x.numel() for x in seen.shapes), max(x.numel() for x in seen.shapes if x[-1:] == (70,))

    (short, short_mlp), (long, long_mlp) = largest(256), largest(1024)
    assert long <= 4 * short and long_mlp == short_mlp == 128 * 70


def test_attention_after_a_past_needs_no_mask():
    queries, (keys, values) = torch.randn(2, 3, 9, 8), torch.randn(2, 2, 3, 9, 8)
    whole = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=0.3)
    assert_close(attention.attend_after_past(queries[:, :, 5:], keys, values, 0.3), whole[:, :, 5:])

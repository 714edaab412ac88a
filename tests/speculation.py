"""Checks of speculative decoding that run on each back end."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import transformers as hf

from tests.models import assert_close, fuse
from zoo import compat
from zoo.compat import dynamic_cache
from zoo.inference.speculation import drafts

LOOKUP = {"prompt_lookup_num_tokens": 7}


class StepSizes(list):
    def put(self, tokens):
        self.append(tokens.shape[1])

    def end(self):
        del self[0]  # the prompt


def own_loop_only():
    def refuse(*args, **kwargs):
        raise AssertionError("transformers' loop ran")

    # zoo leaves a patched loop alone, so this patches a method that only transformers' loop calls.
    return mock.patch.object(hf.GenerationMixin, "_has_unfinished_sequences", refuse)


@contextmanager
def trusting():
    """A random model repeats itself too seldom for long drafts, whose rejection is what needs testing."""

    def start(self, priors):
        self.rates = [0.99] * len(priors)

    is_cheap = mock.patch.object(drafts, "token_price", lambda stack: 0.01)
    with is_cheap, mock.patch.multiple(drafts.Odds, __init__=start, note=lambda *args: None):
        yield


def near_copy(model, seed=0):
    """An assistant that is mostly right."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in other.parameters():
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return other


def run(model, **options):
    """The output, and how many tokens each step gave."""
    with own_loop_only():
        return model.generate(**options, streamer=(sizes := StepSizes()), return_dict_in_generate=True), sizes


def check_drafts(plain, model, assistant=None, new_tokens=30, **inputs):
    """Tokens and cache equal those of plain decoding, with drafts as zoo sizes them and with the longest."""
    options = {name: x.to(model.device) for name, x in inputs.items()} | {"max_new_tokens": new_tokens}
    expected = plain.generate(**options, return_dict_in_generate=True)

    def check(**drafting):
        found, sizes = run(model, **options, **drafting)
        assert found.sequences.tolist() == expected.sequences.tolist()
        caches = (getattr(out[compat.CACHE], "self_attention_cache", out[compat.CACHE]) for out in (found, expected))
        for ours, theirs in zip(*map(dynamic_cache.cached_tensors, caches), strict=True):
            assert_close(ours, theirs)
        return sizes

    assistant = assistant or fuse(near_copy(plain), device=model.device)
    check(assistant_model=assistant)
    with trusting():
        assert max(check(assistant_model=assistant)) > 2
        check(**LOOKUP)

"""The reference sampler against transformers' processors. The other ops meet transformers in the model tests."""

import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.kernel_cases import sample_once
from zoo import ops
from zoo.ops.backends import REFERENCE


@given(
    temperature=st.sampled_from([1.0, 0.5, 2.0]),
    top_k=st.sampled_from([1, 5, 40]),
    top_p=st.sampled_from([0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.2]),
    penalty=st.sampled_from([1.0, 1.5]),
)
def test_evenly_spaced_draws_give_transformers_distribution(temperature, top_k, top_p, min_p, penalty):
    logits, history, draws = 2 * torch.randn(1, 30), torch.tensor([[1, 4, 4, 9, 20, 21, 22]]), 2000
    processors = hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(penalty),
            hf.TemperatureLogitsWarper(temperature),
            hf.TopKLogitsWarper(top_k),
            hf.TopPLogitsWarper(top_p),
            hf.MinPLogitsWarper(min_p),
        ]
    )
    expected = processors(history, logits).softmax(-1)[0]

    settings = ops.SampleSettings(False, temperature, top_k, top_p, min_p, penalty)
    seen, uniform = torch.isin(torch.arange(30), history), (torch.arange(draws) + 0.5) / draws
    state = sample_once(REFERENCE, "cpu", logits.repeat(draws, 1), settings, uniform, seen)
    found = state.tokens.bincount(minlength=30) / draws
    assert (found - expected).abs().max() <= 1.01 / draws
    assert not found[expected == 0].any()

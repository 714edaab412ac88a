"""Steps of several tokens through the CUDA kernels and graphs."""

import pytest
import torch

import zoo
from tests import conformance, seq2seq
from tests.inference.test_generate import SAMPLING, seeded
from tests.models import fuse, prompt, tiny
from tests.speculation import check_drafts, run, trusting
from zoo.inject.injection import injection_of
from zoo.inject.install import backbone_of

slow = pytest.mark.slow


def assert_replayed(model):
    report, steps = zoo.report(model), injection_of(backbone_of(model)).binding.steps._idle
    assert (report.backend, report.graph, report.fallbacks) == ("cuda", True, {})
    assert max(step.buffers.cache.tokens for _, step in steps) > 4  # where a prompt takes a library's attention


@pytest.mark.parametrize(
    "case", ["llama", *(pytest.param(c, marks=slow) for c in ("opt", "bloom", "gemma2", "mixtral"))]
)
def test_greedy_tokens_and_cache(cuda, case):
    plain, mask = conformance.build(case).requires_grad_(False).to(cuda.gpu.device), (torch.arange(4) > 0).long()[None]
    model = fuse(plain, device=plain.device)
    check_drafts(plain, model, new_tokens=14, input_ids=prompt(1, 4) * mask, attention_mask=mask)
    with trusting():  # drawn guesses, which the rejection rule must keep
        _, steps = run(
            model, input_ids=prompt(1, 4).to(model.device), max_new_tokens=5, assistant_model=model, **SAMPLING
        )
    assert steps == [1, 4]
    assert_replayed(model)


@slow
@pytest.mark.usefixtures("tells_of_captures")
def test_t5(cuda):
    plain, model = seq2seq.pair(device=cuda.gpu.device)
    check_drafts(plain, model, new_tokens=14, **{name: rows[1:] for name, rows in seq2seq.source(7, 4).items()})
    assert_replayed(model)


@slow
@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"quantize": "int8"}], ids=["bfloat16", "int8"])
def test_sampling_gives_the_plain_loops_tokens_for_a_seed(cuda, options):
    model = fuse(tiny(), device=cuda.gpu.device, **options)
    call = {
        "input_ids": prompt(1, 4).to(model.device),
        "max_new_tokens": 14,
        **SAMPLING,
        "temperature": 0.2,
        "top_k": 0,
    }
    torch.manual_seed(7)
    with trusting():
        found, steps = run(model, assistant_model=model, **call)
    assert found.sequences.tolist() == seeded(model, **call).tolist() and max(steps) > 2
    assert_replayed(model)

"""Whole models through the CUDA kernels and graph replay."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import zoo
from tests.models import (
    FAMILIES,
    HALVES,
    VARIANTS,
    assert_close,
    assert_fused,
    check_half_precision,
    fuse,
    left_padded,
    load_real,
    prompt,
    tiny,
)
from zoo import compat
from zoo.errors import KernelError, ZooWarning
from zoo.graph.pool import MAX_IDLE
from zoo.inject.injection import injection_of

families = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def pair(cuda):
    """A plain model and a fused one, both on the back end's device."""

    def make(variant="llama", graph=True, **overrides):
        plain = tiny(variant, **overrides).requires_grad_(False).to(cuda.gpu.device)
        return plain, fuse(plain, graph=graph, device=cuda.gpu.device)

    return make


def generate(model, ids=None, **options):
    options = {"input_ids": ids, "max_new_tokens": 6, "do_sample": False, **options}
    return model.generate(**{k: v.to(model.device) if torch.is_tensor(v) else v for k, v in options.items()})


def same_tokens(plain, model, ids=None, **options):
    expected = generate(plain, ids, **options)
    assert generate(model, ids, **options).tolist() == expected.tolist()
    return expected


def assert_on_cuda(model, graph=True):
    assert_fused(model)
    assert (zoo.report(model).backend, zoo.report(model).graph) == ("cuda", graph)


def steps_of(model):
    return injection_of(model.base_model).binding.steps


def check_variant(pair, variant):
    plain, model = pair(variant)
    same_tokens(plain, model, **left_padded(3, 14, 9))
    inputs = {name: value.to(model.device) for name, value in left_padded(5, 30).items()}
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert_on_cuda(model)


@families
def test_padding_beams_and_changing_batches(pair, family):
    plain, model = pair(family)
    same_tokens(plain, model, prompt(1, 5))
    same_tokens(plain, model, **left_padded(3, 8, 5, 8))
    same_tokens(plain, model, **left_padded(2, 6, 4))  # in the graph for four
    same_tokens(plain, model, prompt(1, 4), num_beams=3)
    same_tokens(plain, model, prompt(1, 2))
    assert_on_cuda(model)


@pytest.mark.parametrize("variant", ["opt-350m", "bloom-post-norm-residual", "bloom-odd-untied", "llama-dynamic"])
def test_unusual_blocks(pair, variant):
    check_variant(pair, variant)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_config_space(pair, variant):
    check_variant(pair, variant)


@pytest.mark.parametrize("dtype", HALVES)
@families
def test_half_precision(cuda, family, dtype):
    device = cuda.gpu.device
    model = check_half_precision(tiny(family).to(device), dtype, prompt(3, 14).to(device), prefix=8)
    assert_on_cuda(model)


@pytest.mark.slow
def test_real_gpt2(cuda, executor):
    plain, ids = load_real("openai-community/gpt2")
    executor.card = type(executor.card)(90, 4)  # fewer, fuller blocks: a third of the time
    model = fuse(plain, verify=False)
    same_tokens(plain, model, ids[:, :20], max_new_tokens=4, pad_token_id=0)
    assert_on_cuda(model)
    assert executor.replays == 1 + 3


def test_a_large_batch_is_captured_with_its_library_products(pair):
    plain, model = pair()
    same_tokens(plain, model, **left_padded(*range(1, 19)), max_new_tokens=3)
    assert_on_cuda(model)


def test_stop_tokens_and_steps_that_ran_ahead(pair):
    (plain, model), ids = pair(), prompt(2, 5)
    free = generate(plain, ids, max_new_tokens=9)
    options = {"eos_token_id": [int(free[0, 6]), int(free[1, 8])], "max_new_tokens": 30}
    same_tokens(plain, model, ids, min_new_tokens=3, **options | {"max_new_tokens": 8})
    found, expected = (generate(m, ids, return_dict_in_generate=True, **options) for m in (model, plain))
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_close(found[compat.CACHE].layers[1].keys, expected[compat.CACHE].layers[1].keys)
    assert_on_cuda(model)


def test_the_next_step_is_queued_before_the_last_ones_tokens_are_read(pair, executor, monkeypatch):
    (_, model), events, download = pair(), [], executor.download
    generate(model, prompt(1, 3))

    def logged(tensors):
        wait, queued = download(tensors), executor.replays
        return lambda: (events.append(executor.replays - queued), wait())[1]

    monkeypatch.setattr(executor, "download", logged)
    generate(model, prompt(1, 3), eos_token_id=0, min_new_tokens=6)
    assert events == [1, 1, 1, 1, 1, 0]


def test_up_to_the_last_position_and_then_with_fewer_rows(pair):
    plain, model = pair("gpt2", n_positions=12)
    same_tokens(plain, model, prompt(4, 9), max_new_tokens=4)
    same_tokens(plain, model, prompt(3, 2), max_new_tokens=3)
    with pytest.raises(IndexError, match="Position 12"):
        generate(model, prompt(1, 10), eos_token_id=0, min_new_tokens=1, max_new_tokens=9)


def test_the_cache_grows_under_one_graph(pair, monkeypatch):
    monkeypatch.setattr("zoo.cache.storage.MIN_HEADROOM", 2)
    plain, model = pair("bloom")
    same_tokens(plain, model, **left_padded(1, 3), max_new_tokens=14)
    assert len(steps_of(model)) == 1
    assert_on_cuda(model)


def test_sampling(pair):
    (_, model), ids = pair(), prompt(3, 4)
    options = {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "temperature": 1.5}
    results = []
    for seed, extra in ((1, {}), (1, {}), (2, {}), (1, {"output_scores": True})):
        torch.manual_seed(seed)
        results.append(generate(model, ids, return_dict_in_generate=True, **options, **extra).sequences.tolist())
    assert results[0] == results[1] == results[3] != results[2]
    assert_on_cuda(model)


def test_results_survive_later_replays(pair):
    (plain, model), ids = pair(), prompt(1, 4)
    options = {"output_logits": True, "return_dict_in_generate": True}
    hidden = model.model(ids[:, :1].to(model.device)).last_hidden_state
    found = generate(model, ids, **options)
    generate(model, prompt(1, 4), **options)
    model.model(ids[:, 1:2].to(model.device))
    assert_close(hidden, plain.model(ids[:, :1].to(model.device)).last_hidden_state)
    assert_close(torch.stack(found.logits), torch.stack(generate(plain, ids, **options).logits))


def test_one_graph_a_bucket_and_a_bounded_number(pair, executor):
    _, model = pair(num_hidden_layers=1)
    for batch in range(1, 9):
        generate(model, prompt(batch, 1), max_new_tokens=2, use_cache=True)
    assert len(executor.graphs) == 2 * len([1, 2, 4, 8])  # a one-token prompt is a step of its own kind
    generate(model, prompt(9, 1), max_new_tokens=2)
    assert len(steps_of(model)) == MAX_IDLE


@pytest.mark.parametrize("variant", [*FAMILIES, "opt-350m", "bloom-post-norm-residual"])
@pytest.mark.parametrize("batch", [1, 16])
def test_a_layer_takes_at_most_six_launches(executor, variant, batch):
    executor.last_blocks = 1  # only the launches matter here
    for layers in (1, 3):
        model = fuse(tiny(variant, num_hidden_layers=layers), dtype=torch.bfloat16, verify=False)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("zoo.graph.cuda.CudaReplay._check", lambda *args: None)
            model(prompt(batch, 1))
    shallow, deep = map(len, executor.graphs)
    assert 5 <= (deep - shallow) / 2 <= 6


def test_without_graphs(pair):
    plain, model = pair(graph=False)
    same_tokens(plain, model, **left_padded(2, 5, 3))
    assert_on_cuda(model, graph=False)


def test_threads_share_a_model(pair):
    (plain, model), prompts = pair(), [prompt(1, 3), prompt(2, 6), prompt(1, 5)]
    with ThreadPoolExecutor(3) as pool:
        found = [tokens.tolist() for tokens in pool.map(functools.partial(generate, model), prompts)]
    assert found == [generate(plain, ids).tolist() for ids in prompts]
    assert_on_cuda(model)


def test_other_streams(pair, on_gpu):
    if not on_gpu:
        pytest.skip("needs a GPU")
    plain, model = pair()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            same_tokens(plain, model, prompt(2, 5))
    assert_on_cuda(model)


def test_edits_and_copies(pair):
    (plain, model), ids = pair("gpt2"), prompt(1, 4)
    generate(model, ids)
    for m in (plain, model):
        m.transformer.h[0].mlp.c_fc.weight.neg_()
        m.transformer.h[1].ln_1.weight.data = m.transformer.h[1].ln_1.weight * 2
    same_tokens(plain, model, ids)
    same_tokens(plain, copy.deepcopy(model), ids)
    assert_on_cuda(model)


def warnings_of(caught):
    return [str(warning.message) for warning in caught if warning.category is ZooWarning]


def break_launches(cuda, monkeypatch, name, fault):
    launch = cuda.gpu.launch
    monkeypatch.setattr(cuda.gpu, "launch", lambda one, args: (fault if one.kernel.name == name else launch)(one, args))
    return launch


def refuse(*args):
    raise KernelError("no such luck")


@pytest.mark.parametrize("kernel", ["gemv", "advance", "sample", "epilogue"])
@pytest.mark.parametrize("verify", [True, False])
def test_a_kernel_that_fails_leads_to_the_reference(cuda, monkeypatch, kernel, verify):
    break_launches(cuda, monkeypatch, kernel, refuse)
    plain = tiny().to(cuda.gpu.device)
    with pytest.warns(ZooWarning) as caught:
        model = fuse(plain, verify=verify, device=cuda.gpu.device)
        for _ in range(2):
            same_tokens(plain, model, **left_padded(3, 8, 5))
    assert len(warnings_of(caught)) == 1
    assert "reference back end" in warnings_of(caught)[0] and "no such luck" in warnings_of(caught)[0]
    assert (zoo.report(model).backend, zoo.report(model).graph) == ("reference", False)
    assert_fused(model)


@pytest.mark.parametrize(
    ("kernel", "field", "value"),
    [("attention", "scale", 0.0), ("gemv", "activation", 0), ("mma", "activation", 0), ("sample", "vocab", 7)],
)
def test_a_kernel_that_is_wrong_leads_to_the_reference(cuda, monkeypatch, kernel, field, value):
    def spoil(one, args):
        if hasattr(args, field):
            setattr(args, field, value)
        launch(one, args)

    launch = break_launches(cuda, monkeypatch, kernel, spoil)
    with pytest.warns(ZooWarning, match="reference back end: the probe found"):
        model = fuse(tiny(intermediate_size=64), dtype=torch.bfloat16, device=cuda.gpu.device)
    assert zoo.report(model).backend == "reference"
    assert generate(model, prompt(1, 4)).shape == (1, 10)
    assert_fused(model)


def check_without_graphs(pair, reason):
    plain, model = pair()
    with pytest.warns(ZooWarning, match=f"without CUDA graphs.*{reason}") as caught:
        same_tokens(plain, model, prompt(1, 4))
        same_tokens(plain, model, prompt(2, 4))
    assert len(warnings_of(caught)) == 1
    assert_on_cuda(model, graph=False)


def test_a_graph_with_a_frozen_input_is_found_out(cuda, pair, monkeypatch):
    embed, capture, frozen = type(cuda).embed, cuda.gpu.capture, []

    def capture_with_frozen_ids(function):
        frozen.append(torch.zeros(1, dtype=torch.int64, device=cuda.gpu.device))
        with monkeypatch.context() as patch:
            patch.setattr(type(cuda), "embed", lambda self, ids, *rest: embed(self, frozen[0], *rest))
            return capture(function)

    monkeypatch.setattr(cuda.gpu, "capture", capture_with_frozen_ids)
    check_without_graphs(pair, "the first replay differs")


SYNCS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "bool": lambda x: bool(x[0] > 0),
    "mask": lambda x: x[x > 0],
    "constant": lambda x: torch.tensor([1]),
}


@pytest.mark.parametrize("sync", SYNCS)
def test_the_guard_finds_a_host_synchronization(cuda, executor, pair, monkeypatch, sync):
    """Every other test here captures under this guard, and asserts that the graph was kept."""
    embed = type(cuda).embed
    monkeypatch.setattr(type(cuda), "embed", lambda self, ids, *rest: (SYNCS[sync](ids), embed(self, ids, *rest))[1])
    check_without_graphs(pair, "waits for the host")


def test_a_broken_capture_leaves_torch_usable(cuda, pair, on_gpu, monkeypatch):
    if not on_gpu:
        pytest.skip("needs a GPU")
    embed = type(cuda).embed
    with monkeypatch.context() as patch:
        patch.setattr(type(cuda), "embed", lambda self, ids, *rest: (ids[0].item(), embed(self, ids, *rest))[1])
        check_without_graphs(pair, "")
    assert torch.randn(4, device=cuda.gpu.device).isfinite().all()
    plain, model = pair()
    same_tokens(plain, model, prompt(1, 4))
    assert_on_cuda(model)


def test_a_base_model(cuda):
    plain, ids = tiny("opt", hf.AutoModel).to(cuda.gpu.device), prompt(2, 5).to(cuda.gpu.device)
    model = fuse(plain, device=cuda.gpu.device)
    assert_close(model(ids)[0], plain(ids)[0])
    assert_on_cuda(model)

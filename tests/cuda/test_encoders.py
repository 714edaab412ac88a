"""Encoders through the CUDA kernels and graph replay."""

import copy

import pytest
import torch

import zoo
from tests.cuda.test_diffusion import graphs, light  # noqa: F401
from tests.encoders import ENCODERS, TOKENS, assert_fused, assert_same, inputs_for, tiny
from tests.models import assert_close
from tests.policies.test_encoders import gradients

pytestmark = pytest.mark.usefixtures("tells_of_captures")


def on(device, inputs):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


def check_replay(counter, model_type, name=None, **options):
    plain = tiny(model_type, name).requires_grad_(False).to(counter.device)
    model = zoo.init_inference(copy.deepcopy(plain), device=counter.device, verify=False, strict=True, **options)
    plain.load_state_dict(model.state_dict())  # quantized weights, if any
    for seed, lengths in enumerate([(TOKENS, 4, 7), (9, 3, 9), (2, TOKENS, 10)]):  # all round up to 25 rows
        inputs, replays = on(counter.device, inputs_for(plain, lengths, labels=True, seed=seed)), counter.replays
        found = model.to(counter.device)(**inputs)  # as sentence-transformers does
        assert_same(found, plain(**inputs), inputs.get("attention_mask"))
    assert counter.replays - replays == counter.captures == (2 if model_type == "clip" else 1)
    assert_fused(model)
    return found, inputs


def test_one_graph_serves_batches_with_about_as_much_padding(graphs):  # noqa: F811
    found, inputs = check_replay(graphs, "bert")
    assert not found.last_hidden_state[inputs["attention_mask"] == 0].any()


@pytest.mark.parametrize(
    ("model_type", "name"), [("roberta", "RobertaForMaskedLM"), ("vit", "ViTForImageClassification"), ("clip", None)]
)
def test_heads_are_replayed(light, model_type, name):  # noqa: F811
    check_replay(light, model_type, name)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ENCODERS)
def test_each_encoder_is_replayed_on_the_kernels(graphs, model_type):  # noqa: F811
    check_replay(graphs, model_type)


@pytest.mark.slow
def test_a_quantized_encoder_is_replayed(graphs):  # noqa: F811
    check_replay(graphs, "bert", "BertForMaskedLM", quantize="int4")


def test_a_mask_of_ones_shares_the_graph_of_no_mask(light):  # noqa: F811
    plain = tiny("bert").requires_grad_(False).to(light.device)
    model = zoo.init_inference(copy.deepcopy(plain), device=light.device, verify=False)
    ids, mask = on(light.device, inputs_for(plain, (TOKENS, TOKENS))).values()
    for found in (model(ids), model(ids, mask), model(ids, None), model(ids, mask), model(ids, mask)):
        assert_same(found, plain(ids, mask))
    assert (light.captures, light.replays) == (1, 3)


def test_gradients(cuda):
    plain = tiny("bert", "BertForMaskedLM", num_hidden_layers=1).train().to(cuda.gpu.device)
    engine = zoo.init_training(copy.deepcopy(plain), strict=True, verify=False)
    inputs = on(cuda.gpu.device, inputs_for(plain, labels=True))
    engine.backward(engine(**inputs).loss), plain(**inputs).loss.backward()
    assert_close(gradients(engine.module), gradients(plain))
    assert (zoo.report(engine).backend, zoo.report(engine).fallbacks) == ("cuda", {})


@pytest.mark.parametrize("graph", [False, True])  # a graph has spare rows, from its first, eager call on
def test_flash_attention_takes_the_packed_tokens(cuda, install, graph):
    calls, device = install(), cuda.gpu.device
    exact = tiny("bert", num_hidden_layers=1).half().float().requires_grad_(False).to(device)
    model = zoo.init_inference(copy.deepcopy(exact), dtype="fp16", device=device, graph=graph, verify=False)
    inputs = on(device, inputs_for(exact))
    real, expected = inputs["attention_mask"].bool(), exact(**inputs)[0]
    ours, theirs = ((each(**inputs)[0] - expected)[real].abs().mean() for each in (model, exact.half()))
    assert ours <= 1.5 * theirs and len(calls) == 2  # its probe, and the layer

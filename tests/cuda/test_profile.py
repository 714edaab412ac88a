import pytest
import torch

import zoo
from tests import encoders
from tests.cuda.test_diffusion import graphs, light  # noqa: F401
from tests.models import assert_fused, fuse, prompt, tiny
from tests.profiling.closed_form import block_flops, forward_flops, head_flops


def test_kernels_libraries_and_graphs_are_each_counted_once(cuda):
    model, ids = fuse(tiny(), device=cuda.gpu.device), prompt(2, 7).to(cuda.gpu.device)
    config, options = model.config, {"max_new_tokens": 3, "do_sample": False}
    model.generate(ids[:1], **options)  # the first call also probes the head
    with zoo.profile(model, trace=False) as found:  # the capture and its rehearsals fall inside
        tokens = model.generate(ids, **options)
    steps = sum(forward_flops(config, 2, 1, past) for past in (7, 8))
    expected = 2 * block_flops(config, 2, 7) + head_flops(config, 2) + steps
    assert found.flops == pytest.approx(expected, rel=0.002)
    assert found.modules["model.layers.1.mlp.up_proj"].flops == 2 * 2 * 9 * 48 * 70
    assert torch.equal(tokens, model.generate(ids, **options)) and zoo.report(model).graph
    assert_fused(model)


def test_a_whole_calls_graph_is_neither_captured_nor_replayed(light):  # noqa: F811
    model = zoo.init_inference(encoders.tiny("bert"), device=light.device, verify=False, strict=True)
    ids = prompt(2, 7).to(light.device)

    def flops():
        with zoo.profile(model, trace=False) as found:
            model(ids)
        return found.flops

    first = flops()
    assert first and flops() == first and not light.captures  # the second call would be due for one
    model(ids), model(ids)
    replays = light.replays
    assert light.captures == 1 and flops() == first and light.replays == replays
    encoders.assert_fused(model)

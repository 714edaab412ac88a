"""Cross-attention's keys and values are computed once for each prompt."""

import pytest
import torch

from tests.diffusion import PROMPT_WIDTH, assert_same, inputs_for, pair
from zoo.containers.blocks import attention

CROSS_ATTENTIONS = 2


@pytest.fixture
def step(monkeypatch):
    """Compares a call with the plain model's, and returns how often it projected a prompt."""
    plain, model = pair(
        "unet", block_out_channels=(16,), down_block_types=("CrossAttnDownBlock2D",), up_block_types=("UpBlock2D",)
    )
    project, widths = attention.project, []
    monkeypatch.setattr(
        attention, "project", lambda ops, x, layers: (widths.append(x.shape[-1]), project(ops, x, layers))[1]
    )

    def call(prompt, seed=1):
        inputs = inputs_for("unet", batch=len(prompt), size=(4, 4), seed=seed) | {"encoder_hidden_states": prompt}
        widths.clear()
        assert_same(model(*inputs.values()), plain(**inputs))
        return widths.count(PROMPT_WIDTH)

    call.models = plain, model
    return call


def prompt_for(seed, batch=2):
    return inputs_for("unet", batch, seed=seed)["encoder_hidden_states"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_once_for_each_prompt(step, mode):
    with mode():
        for prompt in (prompt_for(1), prompt_for(2), prompt_for(2, batch=1)):
            assert [step(prompt.clone(), seed) for seed in range(3)] == [CROSS_ATTENTIONS, 0, 0]
        prompt[0, 3] += 1
        assert [step(prompt), step(prompt)] == [CROSS_ATTENTIONS, 0]


def test_weights_that_change(step):
    prompt = prompt_for(1)
    step(prompt)
    layers = [model.mid_block.attentions[0].transformer_blocks[0].attn2.to_v for model in step.models]
    for change in (lambda weight: weight.data.neg_(), lambda weight: setattr(weight, "data", weight * 2)):
        for layer in layers:
            change(layer.weight)
        assert [step(prompt), step(prompt)] == [CROSS_ATTENTIONS, 0]


def test_nothing_is_kept_where_a_hook_could_change_the_prompt(step):
    def negate(*args):
        prompt.neg_()

    prompt = prompt_for(1)
    for model in step.models:
        model.mid_block.register_forward_pre_hook(negate)
        model.mid_block.register_forward_hook(negate)
    assert [step(prompt), step(prompt)] == [CROSS_ATTENTIONS] * 2


def test_a_prompt_gets_its_gradient(step):
    step(prompt_for(1))
    inputs, grads = inputs_for("unet"), []
    for model in step.models:
        prompt = prompt_for(1).requires_grad_()
        grads += torch.autograd.grad(model(**inputs | {"encoder_hidden_states": prompt}).sample.sum(), prompt)
    assert_same(*grads)

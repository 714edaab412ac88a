"""Diffusion models on an engine, against one plain process."""

import copy
import warnings
from unittest import mock

import diffusers
import peft
import pytest
import torch
from torch import nn

import zoo
from tests import diffusion
from tests.diffusion import MODELS, assert_fused, assert_same, draw, inputs_for, pipeline
from tests.marks import slow, some_slow
from tests.training.runs import assert_same_run, engine_run, gradients, plain_run, sgd
from zoo.compat import tensors_in
from zoo.errors import ArgumentError, UnsupportedError, ZooWarning
from zoo.inject.blocks import state
from zoo.training.fusion.blocks import UNPROBED

STAGES = [0, 1, 2, 3]


def tiny(name, **changes):
    model = diffusion.tiny(name, **changes)
    for module in model.modules():
        if hasattr(module, "dropout_prob"):  # DiT drops labels at random
            module.dropout_prob = 0
    return model


def rows_of(name, batch):
    """Each row follows from its seed, so that ranks and micro-batches can split a batch of any model."""
    inputs = inputs_for(name, batch=16)

    def pick(key, value):
        if isinstance(value, dict):
            return {inner: pick(inner, x) for inner, x in value.items()}
        return value if key in ("img_ids", "txt_ids") else value[batch["seeds"].cpu()].to(batch["seeds"].device)

    return {key: pick(key, value) for key, value in inputs.items()}


def seeds(count=2):
    return [{"seeds": torch.arange(4) + 4 * step} for step in range(count)]


def distance(output):
    return sum((x.float() - 0.5).square().mean() for x in tensors_in(output))


def loss_of(name):
    return lambda model, batch: distance(model(**rows_of(name, batch)))


def with_lora(model, wraps=False):
    torch.manual_seed(3)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "conv1"]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    if wraps:
        return peft.get_peft_model(model, config)
    model.add_adapter(config)
    return model


def start(model, **options):
    return zoo.init_training(model, optimizer=sgd, strict=True, **options)


def check(build, loss_fn, ranks=None, **options):
    def train():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*returned a view tensor")
            engine = start(build(), **options)
            found = engine_run(engine, seeds(), loss_fn, fused=False)
        assert_fused(engine)
        return found

    expected = plain_run(build().train(), seeds(), sgd, loss_fn=loss_fn)
    for found in ranks(2).run(train) if ranks else [train()]:
        assert_same_run(found, expected)


@pytest.mark.parametrize("name", some_slow(MODELS, quick=["unet_xl", "clip"]))
def test_steps_match_plain_pytorch(name):
    check(lambda: tiny(name), loss_of(name), gradient_accumulation_steps=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("unet_2d", {"zero_stage": 0, "verify": False}),
        ("controlnet", {"zero_stage": 1, "activation_checkpointing": "selective", "verify": False}),
        ("vae", {"zero_stage": 2, "offload_optimizer": "cpu", "verify": False}),
        ("dit", {"zero_stage": 3}),
        slow("unet", {"zero_stage": 3, "activation_checkpointing": "full", "micro_batch_size": 1}),
        slow("unet", {"zero_stage": 3, "offload_params": "cpu", "offload_optimizer": "cpu"}),
        slow("unet_xl", {"zero_stage": 2, "activation_checkpointing": "selective"}),
        *(slow(name, {"zero_stage": 3}) for name in ("clip_projection", "pixart", "flux")),
    ],
    ids=str,
)
def test_two_ranks_match_one_process(ranks, name, options):
    check(lambda: tiny(name), loss_of(name), ranks, **options)


@pytest.mark.parametrize(("stage", "wraps"), [(3, False), *some_slow([(0, False), (1, True), (2, False), (3, True)])])
def test_lora_under_the_checkpointing_of_diffusers(ranks, stage, wraps):
    def build():
        model = tiny("unet")
        model.enable_gradient_checkpointing()
        return with_lora(model, wraps)

    check(build, loss_of("unet"), ranks, zero_stage=stage)


@pytest.mark.parametrize("stage", some_slow(STAGES, quick=[3]))
def test_a_vae_trains_through_its_halves(ranks, stage):
    def loss_fn(vae, batch):
        images = rows_of("vae", batch)["sample"]
        latents = vae.encode(images).latent_dist
        with torch.no_grad():
            target = vae.decode(latents.mean * 2).sample
        again = vae(vae.decode(latents.mode()).sample).sample
        return (again - target).square().mean() + latents.kl().mean() / 100

    check(lambda: tiny("vae"), loss_fn, ranks, zero_stage=stage, verify=False)


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.control = tiny("controlnet")
        self.unet, self.text = tiny("unet").requires_grad_(False), tiny("clip").requires_grad_(False)

    def forward(self, batch):
        return controlled_loss(self, batch)


def controlled_loss(model, batch):
    inputs = rows_of("controlnet", batch)
    with torch.no_grad():
        inputs["encoder_hidden_states"] = model.text(**rows_of("clip", batch))[0]
    down, middle = model.control(**inputs, return_dict=False)
    del inputs["controlnet_cond"]
    return distance(model.unet(**inputs, down_block_additional_residuals=down, mid_block_additional_residual=middle))


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "by_forward"), [(0, True), (2, False), (3, False), (3, True)])
def test_a_wrapper_with_frozen_parts(ranks, stage, by_forward):
    check(Controlled, (lambda model, batch: model(batch)) if by_forward else controlled_loss, ranks, zero_stage=stage)


@pytest.mark.parametrize("dtype", some_slow([torch.bfloat16, torch.float16], quick=[torch.bfloat16]))
@pytest.mark.parametrize("name", some_slow(["unet_2d", "unet", "vae", "clip", "flux"], quick=["unet_2d"]))
def test_half_types_err_no_more_than_autocast(name, dtype):
    exact, cast, (batch,), loss_fn = tiny(name).train(), tiny(name).train(), seeds(1), loss_of(name)
    config = {"fp16": {"enabled": True, "loss_scale": 1}} if dtype == torch.float16 else None
    engine = start(tiny(name), config=config, dtype=dtype, device="cpu")
    loss_fn(exact, batch).backward()
    with torch.autocast("cpu", dtype):
        loss = loss_fn(cast, batch)
    loss.backward()
    engine.backward(loss_fn(engine, batch))
    ours, theirs = (torch.dist(gradients(model), gradients(exact)) for model in (engine.module, cast))
    assert 0 < ours < 2 * theirs
    assert not engine.step().skipped
    assert_fused(engine)


@pytest.mark.parametrize("checkpointing", some_slow(["full", "selective"], quick=["full"]))
def test_dropout_draws_and_repeats_when_recomputed(checkpointing):
    def run(seed, **options):
        engine = start(tiny("unet_2d", dropout=0.3), verify=False, **options)
        torch.manual_seed(seed)
        found = engine_run(engine, seeds(1), loss_of("unet_2d"), fused=False)
        assert_fused(engine)
        return found

    expected = run(0)
    assert_same_run(run(0, activation_checkpointing=checkpointing), expected)
    assert run(1)[0] != expected[0]


@pytest.mark.parametrize("name", some_slow(["vae", "unet", "controlnet", "dit", "flux"], quick=["vae"]))
def test_untrained_weights_pass_the_probe(name):
    cls, options = MODELS[name]
    assert_fused(start(cls(**options)))


def test_units_are_single_blocks():
    engine = start(tiny("unet"), zero_stage=3, offload_params="cpu", offload_optimizer="cpu", verify=False)
    units = {type(module).__bases__[-1].__name__ for module in engine.modules() if zoo.compat.is_sharded(module)}
    assert units == {"UNet2DConditionModel", "ResnetBlock2D", "BasicTransformerBlock", "Downsample2D", "Upsample2D"}


def test_a_block_that_one_rank_refuses_is_unfused_on_all(ranks):
    def train():
        def probe(form, *args, **kwargs):
            return "it is wrong" if form.block == "Attention" and torch.distributed.get_rank() else None

        with mock.patch.object(state, "probe", probe), warnings.catch_warnings():
            warnings.simplefilter("ignore", ZooWarning)
            with pytest.raises(UnsupportedError, match="and 3 more unfused: it is wrong"):
                start(tiny("unet_2d"), zero_stage=3)
            engine = zoo.init_training(tiny("unet_2d"), optimizer=sgd, zero_stage=3)
        with mock.patch.object(state, "probe", side_effect=AssertionError):
            return engine_run(engine, seeds(1), loss_of("unet_2d"), fused=False), zoo.report(engine)

    for found, report in ranks(2).run(train):
        assert_same_run(found, plain_run(tiny("unet_2d"), seeds(1), sgd, loss_fn=loss_of("unet_2d")))
        assert set(report.skipped.values()) == {"it is wrong"}
        assert report.fallbacks == {"it is wrong": 4}


def test_a_hook_that_comes_later_is_called_and_counted():
    engine, seen = start(tiny("vae")), []
    engine.module.decoder.mid_block.resnets[0].norm1.register_forward_hook(lambda *_: seen.append(1))
    found = engine_run(engine, seeds(1), loss_of("vae"), fused=False)
    assert_same_run(found, plain_run(tiny("vae"), seeds(1), sgd, loss_fn=loss_of("vae")))
    assert seen == [1]
    assert UNPROBED in zoo.report(engine).fallbacks


def test_an_injected_model_is_released_and_its_copy_stands_alone():
    engine = start(zoo.init_inference(tiny("unet_2d"), verify=False), device="cpu")
    assert all(parameter.is_contiguous() for parameter in engine.module.parameters())
    average, plain = copy.deepcopy(engine.module), tiny("unet_2d")
    found = engine_run(engine, seeds(), loss_of("unet_2d"), fused=False)
    with torch.no_grad():
        assert_same(average(**inputs_for("unet_2d")), plain(**inputs_for("unet_2d")))
    assert_same_run(found, plain_run(plain, seeds(), sgd, loss_fn=loss_of("unet_2d")))
    assert_fused(engine)


def test_a_sharded_run_resumes_alone_and_exports(ranks, tmp_path):
    tiny("unet_2d").to(torch.bfloat16).save_pretrained(tmp_path / "base")
    options = {"dtype": "float32", "verify": False}

    def train():
        engine = start(tmp_path / "base", zero_stage=3, **options)
        engine_run(engine, seeds()[:1], loss_of("unet_2d"), fused=False)
        engine.save_checkpoint(tmp_path / "run")
        found = engine_run(engine, seeds()[1:], loss_of("unet_2d"), fused=False)
        engine.save_pretrained(tmp_path / "out", max_shard_size="100KB")
        return found

    expected, engine = ranks(2).run(train)[0], start(tiny("unet_2d", seed=1), **options)
    engine.load_checkpoint(tmp_path / "run")
    assert_same_run(engine_run(engine, seeds()[1:], loss_of("unet_2d"), fused=False), expected)
    loaded = zoo.checkpoint.load_model(tmp_path / "out", None, None, False)
    assert type(loaded) is diffusers.UNet2DModel
    rounded = {name: weight.bfloat16() for name, weight in expected[1].items()}
    torch.testing.assert_close(dict(loaded.state_dict()), rounded, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_half_pipeline_samples_between_steps_and_loads_the_lora(ranks, stage, tmp_path):
    def train():
        pipe = pipeline().to(torch.bfloat16)
        engine = start(with_lora(pipe.unet), zero_stage=stage, gradient_clipping=0, device="cpu")
        assert {p.dtype for p in pipe.unet.parameters() if not p.requires_grad} == {torch.bfloat16}
        engine_run(engine, seeds(1), loss_of("unet"), fused=False)
        images = draw(pipe, num_inference_steps=1) if engine.dp_rank == 0 else None
        engine.save_pretrained(tmp_path)
        assert "unet.conv_in" in zoo.report(pipe).fused
        return images, engine.full_state_dict(), zoo.report(engine).fallbacks

    (images, weights, fallbacks), _ = ranks(2).run(train)
    assert all("ranks ran different code" in reason for reason in fallbacks)
    exact, rounded = pipeline().to(torch.bfloat16).to(torch.float32), pipeline().to(torch.bfloat16)
    for pipe in (exact, rounded):
        pipe.load_lora_weights(tmp_path, adapter_name="default")
    expected = {name: weight.bfloat16() for name, weight in weights.items()}
    torch.testing.assert_close(dict(rounded.unet.state_dict()), expected, rtol=0, atol=0)
    noise = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    truth = draw(exact, num_inference_steps=1, latents=noise.float())
    assert torch.dist(images, truth) < 2 * torch.dist(draw(rounded, num_inference_steps=1), truth)


def test_a_pipeline_is_refused():
    with pytest.raises(ArgumentError, match=r"pipe\.unet"):
        zoo.init_training(diffusers.DDPMPipeline(tiny("unet_2d"), diffusers.DDPMScheduler()))

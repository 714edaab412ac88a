"""Diffusion models and pipelines that are split over ranks, against one plain process."""

import copy
import dataclasses
from unittest import mock

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor2_0, IPAdapterAttnProcessor2_0
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.cuda.test_tensor_parallel import on_cuda
from tests.diffusion import PROMPT_WIDTH, assert_fused, assert_same, draw, inputs_for, pipeline, tiny
from zoo.containers.blocks import FeedForward, LinearContainer
from zoo.errors import DistributedError, InputError, UnsupportedError, ZooWarning
from zoo.inject.blocks.kinds import kind_of
from zoo.inject.blocks.state import block_of, fusion_of
from zoo.ops.diffusion.stacking import stacked
from zoo.parallel.layers import part_of, splits_of
from zoo.policies.blocks.attention import AttentionForm
from zoo.policies.blocks.reader import BlockReader
from zoo.policies.blocks.sharding import Chain
from zoo.policies.blocks.transformer import TransformerForm
from zoo.policies.sharding import ShardPlan

BLOCK = "down_blocks.0.attentions.0.transformer_blocks.0"
FIVE_HEADS_AND_ONE = {"block_out_channels": (20, 32), "attention_head_dim": (5, 1)}
LORA = {"r": 2, "target_modules": ["to_q", "to_out.0"], "init_lora_weights": False}
FIX = r"fuse_lora\(\) and unload_lora_weights\(\)"


def split(model, **options):
    return zoo.init_inference(model, **{"tp_size": dist.get_world_size(), **options})


def split_pair(name="unet", **changes):
    return tiny(name, **changes).requires_grad_(False), split(tiny(name, **changes))


def assert_alike(model, plain, name="unet"):
    assert_same(model(**inputs_for(name)), plain(**inputs_for(name)))


def assert_refused(model, message, **options):
    before, classes = copy.deepcopy(model), list(map(type, model.modules()))
    with pytest.raises(zoo.ZooError, match=message):
        split(model, **options)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert list(map(type, model.modules())) == classes
    assert not any(module._forward_hooks or part_of(module) for module in model.modules())
    return before


@pytest.mark.parametrize(
    ("size", "heads", "features"),
    [(2, [3, 2], [40, 40]), pytest.param(3, [2, 2, 1], [27, 27, 26], marks=pytest.mark.slow)],
)
def test_a_unet_with_uneven_heads(ranks, size, heads, features):
    def run():
        plain, model = split_pair(**FIVE_HEADS_AND_ONE)
        inputs = inputs_for("unet", size=(7, 9)) | {"encoder_attention_mask": torch.arange(18).view(2, 9) % 4 > 0}
        assert_same(output := model(**inputs), plain(**inputs))
        assert_fused(model)
        assert zoo.report(model).tp_size == fusion_of(model).team.size == size
        assert model.state_dict().keys() == plain.state_dict().keys()

        block = model.get_submodule(BLOCK)
        container = block_of(block).read(block)[0].container
        (_, own), (_, cross) = container.attentions
        assert stacked([own.query.linear, own.key.linear, own.value.linear])
        assert stacked([cross.key.linear, cross.value.linear])
        assert isinstance(container.feed_forward.up, LinearContainer)

        model.set_attention_slice("max")  # the original code, on the parts
        assert_same(model(**inputs), output)
        layers = block.attn2.to_k, block.attn1.to_out[0], block.ff.net[0].proj, block.ff.net[2]
        attention = model.mid_block.attentions[0].transformer_blocks[0].attn1
        return [tuple(layer.weight.shape) for layer in (*layers, attention.to_v)], output.sample.tolist()

    shapes, outputs = zip(*ranks(size).run(run), strict=True)
    assert outputs == outputs[:1] * size
    assert list(shapes) == [
        [(4 * h, PROMPT_WIDTH), (20, 4 * h), (2 * f, 20), (20, f), (32, 32)]
        for h, f in zip(heads, features, strict=True)
    ]


@pytest.mark.parametrize(
    "name", ["unet_2d", *(pytest.param(name, marks=pytest.mark.slow) for name in ("unet_xl", "controlnet"))]
)
def test_other_models(ranks, name):
    def run():
        plain, model = split_pair(name)
        assert_alike(model, plain, name)
        assert_fused(model)
        assert {module.heads for module in model.modules() if isinstance(module, Attention)} == {2}

    ranks(2).run(run)


def test_a_pipeline_draws_fails_and_saves_as_one(ranks, tmp_path):
    def run():
        rank, pipe, steps = dist.get_rank(), split(pipeline()), {"num_inference_steps": 2}
        assert zoo.report(pipe).tp_size == 2
        assert not any(map(part_of, (*pipe.vae.modules(), *pipe.text_encoder.modules())))
        with pytest.raises(InputError, match="same seed"):
            pipe("a cat", generator=torch.Generator().manual_seed(rank), **steps)
        with pytest.raises(InputError, match="different arguments"):
            draw(pipe, "ab"[rank])

        def between_steps(pipe, step, timestep, tensors):
            return {"latents": tensors["absent" if rank else "latents"]}

        with pytest.raises(KeyError if rank else InputError):
            draw(pipe, callback_on_step_end=between_steps)
        torch.manual_seed(rank)
        images = pipe("a cat", output_type="pt", **steps).images
        assert not rank or torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))
        assert_fused(pipe)
        with pytest.raises(InputError, match="sharded over ranks"):
            zoo.revert(pipe)
        pipe.save_pretrained(tmp_path)
        return images

    plain = pipeline()
    for images in ranks(2).run(run):
        assert_same(images, draw(plain, num_inference_steps=2))
    saved = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    for name in ("unet", "vae", "text_encoder"):
        torch.testing.assert_close(*(getattr(x, name).state_dict() for x in (saved, plain)), rtol=0, atol=0)


def test_a_split_model_refuses_what_it_would_get_wrong(ranks):
    def run():
        rank, inputs, (plain, model) = dist.get_rank(), inputs_for("unet"), split_pair()
        for name, message in {"sample": "different tensors", "timestep": "different arguments"}.items():
            with pytest.raises(InputError, match=message):
                model(**inputs | {name: inputs_for("unet", seed=rank)[name]})
        failure = mock.Mock(side_effect=ZeroDivisionError) if rank else lambda *_: None
        with (
            model.conv_out.register_forward_hook(failure),
            pytest.raises(ZeroDivisionError if rank else DistributedError),
        ):
            model(**inputs)
        with pytest.raises(UnsupportedError, match=FIX):
            model.add_adapter(peft.LoraConfig(**LORA))
        with pytest.raises(UnsupportedError, match=r"IP-Adapter.* before init_inference"):
            model._load_ip_adapter_weights([])
        peft.inject_adapter_in_model(peft.LoraConfig(**LORA), model)
        with pytest.raises(UnsupportedError, match=FIX):
            model(**inputs)
        model.unload_lora()
        output = model(**inputs | {"sample": inputs["sample"] * (1 + 1e-6 * rank)})  # as another thread count rounds
        assert_same(output, plain(**inputs))
        return output.sample.tolist()

    first, second = ranks(2).run(run)
    assert first == second


def test_what_cannot_be_split_stays_as_it_was(ranks):
    def run():
        adapted = tiny("unet")
        adapted.add_adapter(peft.LoraConfig(**LORA))
        assert_refused(adapted, FIX)
        assert_refused(tiny("vae"), "nothing to split")
        assert_refused(tiny("unet"), "Leave tp_plan out", tp_plan={"to_q": "colwise"})
        model, add_to = tiny("unet"), Chain.add_to

        def with_one_run_for_both_halves(chain, plan):
            is_added = add_to(chain, plan)
            if chain.sections == 2:
                plan.add_evenly(chain.first[0], "outputs")
            return is_added

        with mock.patch.object(Chain, "add_to", with_one_run_for_both_halves):
            before = assert_refused(model, "split BasicTransformerBlock differs from the whole")
        assert_alike(model, before)

    ranks(2).run(run)


@pytest.mark.slow
def test_a_fault_on_one_rank_is_raised_on_all(ranks):
    def run():
        rank, model, call = dist.get_rank(), tiny("unet"), FeedForward.__call__

        def wrong(self, *args):
            return call(dataclasses.replace(self, activation="relu") if rank else self, *args)

        with mock.patch.object(FeedForward, "__call__", wrong):
            before = assert_refused(model, "probe found.*use tp_size=1", dtype="bf16")
        assert_alike(model, before)
        assert_refused(tiny("unet", seed=rank), "differ in the weight")
        assert_refused(tiny("unet", attention_head_dim=2 + 2 * rank), "differ in config.attention_head_dim")
        if rank:
            model.get_submodule(BLOCK).attn1.to_q.register_forward_hook(lambda *_: None)
        with pytest.raises(InputError, match="differ in the split layers"):
            split(model)
        with pytest.raises(UnsupportedError, match="nothing to split"):
            split(diffusers.DiTPipeline(tiny("dit"), tiny("vae"), diffusers.DDIMScheduler()))

    ranks(2).run(run)


@pytest.mark.slow
def test_adapters_that_came_first(ranks):
    def adapted():
        torch.manual_seed(0)
        model = tiny("unet")
        model.add_adapter(peft.LoraConfig(**LORA))
        model.fuse_lora()
        model.unload_lora()
        processors = {
            name: IPAdapterAttnProcessor2_0(
                model.get_submodule(name.removesuffix(".processor")).inner_dim, PROMPT_WIDTH
            )
            if "attn2" in name
            else AttnProcessor2_0()
            for name in model.attn_processors
        }
        model.set_attn_processor(processors)
        return model.eval().requires_grad_(False)

    def run():
        with pytest.warns(ZooWarning, match="IPAdapterAttnProcessor2_0 is kept"):
            model = split(adapted())
        inputs = inputs_for("unet")
        inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"], [torch.randn(2, 1, 4, PROMPT_WIDTH)]
        assert_same(model(**inputs), adapted()(**inputs))
        assert (model.get_submodule(BLOCK).attn1.heads, model.get_submodule(BLOCK).attn2.heads) == (2, 4)

    ranks(2).run(run)


@pytest.mark.slow
def test_folders(ranks, tmp_path):
    tiny("unet", **FIVE_HEADS_AND_ONE).save_pretrained(tmp_path / "unet")
    pipeline().save_pretrained(tmp_path / "pipeline")

    def run():
        model, plain = split(tmp_path / "unet"), tiny("unet", **FIVE_HEADS_AND_ONE)
        assert_alike(model, plain)
        assert_fused(model)
        model.save_pretrained(tmp_path / "saved")
        saved = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "saved")
        torch.testing.assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert {p.dtype for p in split(tmp_path / "unet", dtype="bf16").parameters()} == {torch.bfloat16}

        pipe = split(str(tmp_path / "pipeline"))
        assert zoo.report(pipe).tp_size == 3
        assert_same(draw(pipe), draw(pipeline()))
        with pytest.raises(UnsupportedError, match=FIX):
            pipe.load_lora_weights({f"unet.{BLOCK}.attn1.to_q.lora_{x}.weight": torch.ones(2, 2) for x in "AB"})

    ranks(3).run(run)


@pytest.mark.slow
def test_a_pipeline_with_controlnets(ranks, tmp_path):
    def make():
        controlnets = [tiny("controlnet", seed) for seed in (1, 2)]
        return pipeline(diffusers.StableDiffusionControlNetPipeline, controlnet=controlnets)

    def run():
        pipe, images = split(zoo.init_inference(make())), [torch.rand(1, 3, 16, 16)] * 2
        assert_same(draw(pipe, image=images), draw(make(), image=images))
        assert_fused(pipe)
        assert all(part_of(net.get_submodule(BLOCK).attn1.to_q) for net in pipe.controlnet.nets)
        pipe.save_pretrained(tmp_path)

    ranks(2).run(run)
    saved = diffusers.MultiControlNetModel.from_pretrained(str(tmp_path / "controlnet"))
    torch.testing.assert_close(saved.state_dict(), make().controlnet.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [3, 4])
def test_a_text_encoder_is_split_by_styles(ranks, heads):
    def run():
        styles = dict.fromkeys(["q_proj", "k_proj", "v_proj", "fc1"], "colwise")
        styles |= dict.fromkeys(["out_proj", "fc2"], "rowwise")
        model = split(tiny("clip", num_attention_heads=heads), tp_plan=styles)
        assert_alike(model, tiny("clip", num_attention_heads=heads), "clip")
        assert {len(weight) for name, weight in model.named_parameters() if "fc1" in name} == {20}

    ranks(2).run(run)


@pytest.mark.slow
def test_the_sums_are_captured_with_the_cuda_kernels(ranks):
    def run():
        with on_cuda(on_gpu=False):
            plain, model = split_pair(**FIVE_HEADS_AND_ONE)
            for seed in range(3):  # an eager call, a capture and a replay
                inputs = inputs_for("unet", batch=1, size=(6, 12), seed=seed)
                assert_same(model(**inputs), plain(**inputs))
            assert_fused(model)
            report = zoo.report(model)
        return report.backend, report.graph, report.tp_size

    assert ranks(2).run(run, timeout=600) == [("cuda", True, 2)] * 2


@given(st.integers(1, 20), st.sampled_from([1, 4, 16]), st.integers(2, 8), st.sampled_from(["geglu", "gelu"]))
def test_the_parts_of_a_plan_add_up(heads, head_dim, size, activation):
    block = BasicTransformerBlock(8, heads, head_dim, activation_fn=activation, ff_inner_dim=heads * head_dim + 3)
    block.double().requires_grad_(False)
    x = torch.randn(1, 3, 8, dtype=torch.float64)
    for form, holder, count in ((AttentionForm, block.attn1, heads), (TransformerForm, block, heads * head_dim + 3)):
        (chain,), plan = form.chains(BlockReader(holder, kind_of)), ShardPlan(size)
        assert chain.add_to(plan) == (count >= size) == bool(plan.layers)
        if not plan.layers:
            continue
        parts = [copy.deepcopy(chain) for _ in range(size)]
        for rank, part in enumerate(parts):
            for layer, own in zip((*chain.first, chain.last), (*part.first, part.last), strict=True):
                for name, how in splits_of(layer, *plan.layers[layer]).items():
                    getattr(own, name).data = how.take(getattr(layer, name), rank)
            part.shrink()
        torch.testing.assert_close(sum(part.module(x) for part in parts), chain.module(x))
        widths = [part.last.in_features for part in parts]
        assert max(widths) - min(widths) <= (head_dim if chain.heads else 32)

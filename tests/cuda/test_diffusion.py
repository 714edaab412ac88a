"""Diffusion models through the CUDA kernels and graph replay."""

import copy
import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0, SlicedAttnProcessor
from peft import LoraConfig

import zoo
from tests.cuda.test_tensor_parallel import on_cuda
from tests.diffusion import MODELS, PROMPT_WIDTH, TEXT, assert_fused, assert_same, draw, inputs_for, pipeline, tiny
from zoo.errors import ZooWarning
from zoo.graph import pool
from zoo.inject.blocks.state import Fusion
from zoo.ops import REFERENCE, select_backend
from zoo.ops.diffusion import diffusion_ops
from zoo.ops.training import kernels_for

slow = pytest.mark.slow
ONE_LEVEL = {
    "block_out_channels": (16,),
    "down_block_types": ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",),
}


class Graphs:
    """Counts captures and replays, on a card as on the executor."""

    def __init__(self, gpu):
        self.device, self.captures, self.replays, self._capture = gpu.device, 0, 0, gpu.capture
        gpu.capture = self.capture

    def capture(self, function):
        self.captures += 1
        graph = self._capture(function)

        def replay():
            self.replays += 1
            graph()

        return replay

    def pair(self, name="unet", graph=True, verify=False, dtype=torch.float32, **changes):
        plain = torch.nn.Module.to(tiny(name, **changes).requires_grad_(False), self.device, dtype)
        return plain, zoo.init_inference(copy.deepcopy(plain), device=self.device, graph=graph, verify=verify)

    def inputs(self, name="unet", **options):
        return inputs_for(name, device=self.device, **options)

    def compare(self, plain, model, name="unet", seeds=(1, 2, 3), extra=None, tolerance=1e-4, **options):
        """Returns how many graphs the last call replayed without capturing."""
        for seed in seeds:
            inputs, captures, replays = (
                self.inputs(name, seed=seed, **options) | (extra or {}),
                self.captures,
                self.replays,
            )
            with torch.no_grad():
                assert_same(model(**inputs), plain(**inputs), tolerance)
        return (self.replays - replays) * (self.captures == captures)


@pytest.fixture
def graphs(cuda):
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    yield Graphs(cuda.gpu)
    conv.fp32_precision = before


@pytest.fixture
def light(graphs, monkeypatch):
    """Graphs of torch's ops alone, which the executor runs many times faster."""
    monkeypatch.setattr(Fusion, "ops_on", lambda self, device: diffusion_ops(kernels_for(REFERENCE)))
    return graphs


@pytest.fixture
def small(light):
    return light.pair(**ONE_LEVEL)


def check_model(graphs, name, dtype=torch.float32, verify=False, tolerance=1e-4):
    plain, model = graphs.pair(name, dtype=dtype, verify=verify)
    halves = 2 if name == "vae" else 1
    assert graphs.compare(plain, model, name, dtype=dtype, tolerance=tolerance) == halves == graphs.captures
    assert_fused(model)
    assert (zoo.report(model).backend, zoo.report(model).graph) == ("cuda", True)


def test_a_unet_is_replayed_on_the_kernels(graphs):
    assert graphs.compare(*graphs.pair(**ONE_LEVEL), size=(4, 4)) == 1


@pytest.mark.parametrize("name", ["clip_projection", "pixart", "flux"])
def test_transformers_are_replayed(light, name):
    check_model(light, name)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_each_model_is_replayed_on_the_kernels(graphs, name):
    check_model(graphs, name, verify=True)


@slow
@pytest.mark.parametrize("name", ["unet", "vae", "clip"])
def test_half_precision(graphs, name):
    check_model(graphs, name, torch.float16, verify=True, tolerance=16 * torch.finfo(torch.float16).eps)


@slow
def test_a_pipeline(graphs):
    plain = pipeline().to(graphs.device)
    fused = zoo.init_inference(copy.deepcopy(plain), device=graphs.device)
    for prompt in ("a cat", "a dog", "an owl"):
        replays = graphs.replays
        torch.testing.assert_close(draw(fused, prompt), draw(plain, prompt), rtol=0, atol=1e-3)
    assert (graphs.captures, graphs.replays - replays) == (3, 2 + 3 + 1)  # two prompts, three steps, one image
    assert_fused(fused)


def test_changing_batches_and_resolutions(light, small):
    for batch, size in [(1, (4, 4)), (4, (4, 4)), (1, (6, 4))] * 3:
        replayed = light.compare(*small, seeds=[light.replays], batch=batch, size=size)
    assert (replayed, light.captures) == (1, 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_outputs_are_the_callers_own(light, small, mode):
    plain, model = small
    light.compare(plain, model)
    calls = [light.inputs(seed=seed) for seed in range(4)]
    with mode():
        outputs = [model(**inputs) for inputs in calls]
        for found, inputs in zip(outputs, calls, strict=True):
            expected = plain(**inputs)
            assert_same(found, expected)
            assert (found.sample.stride(), found.sample.is_inference()) == (
                expected.sample.stride(),
                mode is torch.inference_mode,
            )
    assert light.captures == 1 + (mode is torch.inference_mode)


def test_nested_arguments_take_effect(light):
    plain, model = light.pair("unet_xl", transformer_layers_per_block=1, **ONE_LEVEL)
    inputs, other = light.inputs("unet_xl") | {"return_dict": False}, light.inputs("unet_xl", seed=2)
    last = [model(**inputs) for _ in range(2)][-1]
    time_ids = inputs["added_cond_kwargs"] | {"time_ids": other["added_cond_kwargs"]["time_ids"]}
    for change in ({"added_cond_kwargs": time_ids}, {"timestep_cond": other["timestep_cond"]}):
        found = model(**inputs | change)
        assert_same(found, plain(**inputs | change))
        assert (found[0] - last[0]).abs().max() > 1e-3
    assert (light.captures, light.replays) == (1, 3)


def test_a_controlnet_whose_scale_never_repeats(light, small):
    (plain, model), half = small, {name: value for name, value in ONE_LEVEL.items() if name != "up_block_types"}
    plain_net, net = light.pair("controlnet", **half)
    for step in range(3):
        inputs = light.inputs("controlnet", seed=step) | {"conditioning_scale": 1 - step / 7, "return_dict": False}
        down, mid = net(**inputs)
        assert_same((down, mid), plain_net(**inputs))
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
        replayed = light.compare(plain, model, seeds=[step], extra=residuals)
    assert (replayed, light.captures) == (1, 1)


def test_a_list_that_the_model_empties_is_still_emptied(light, small):
    plain, model = small
    for _ in range(3):
        residual = torch.randn(2, 16, 8, 8, device=light.device)
        ours, theirs = ({"down_intrablock_additional_residuals": [residual]} for _ in range(2))
        assert_same(model(**light.inputs() | ours), plain(**light.inputs() | theirs))
        assert ours == theirs


@pytest.mark.parametrize("kind", [int, lambda step: step + 0.5, torch.tensor])
def test_one_graph_serves_all_timesteps(light, small, kind):
    plain, model = small
    sample, _, prompt = light.inputs().values()
    for step in (900, 600, 300, 0):
        assert_same(model(sample, kind(step), prompt), plain(sample, kind(step), prompt))
    assert (light.captures, light.replays) == (1, 3)


def test_a_vae_that_starts_tiling(light):
    plain, model = light.pair("vae")
    light.compare(plain, model, "vae")
    for vae in (plain, model):
        vae.enable_tiling()
    image, replays = light.inputs("vae", size=(14, 8))["sample"], light.replays
    latents = plain.encode(image).latent_dist.mode()
    assert_same(model.encode(image).latent_dist.mode(), latents)
    assert_same(model.decode(latents), plain.decode(latents))
    assert light.replays > replays


def test_clip_with_masks_and_hidden_states(light, tells_of_captures):
    plain, model = light.pair("clip")
    for length in (9, 8, 8, 8, 4):  # a mask of ones is a kind of its own
        mask = (torch.arange(9, device=light.device) < length).long().repeat(2, 1)
        extra = {"attention_mask": mask, "output_hidden_states": True}
        replayed = light.compare(plain, model, "clip", seeds=[length], extra=extra)
    assert replayed == 1


def test_a_bad_token_raises_as_in_the_plain_model(executor, light):
    plain, model = light.pair("clip")
    for _ in range(3):  # eagerly, while recording, and in a replay
        with pytest.raises(IndexError):
            model(torch.full((2, 9), TEXT["vocab_size"]))
        light.compare(plain, model, "clip", seeds=[1, 2])
    assert light.replays
    assert zoo.report(model).graph


def attention_of(model):
    return model.mid_block.attentions[0].transformer_blocks[0].attn2


def add_lora(model, name="a"):
    torch.manual_seed(ord(name))
    targets = ["to_q", "to_k", "conv1"]
    model.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False), name)


def add_ip_adapter(model):
    generator = torch.Generator().manual_seed(0)
    shapes = {"proj.weight": (4 * PROMPT_WIDTH, 10), "proj.bias": (4 * PROMPT_WIDTH,)}
    shapes |= {"norm.weight": (PROMPT_WIDTH,), "norm.bias": (PROMPT_WIDTH,)}
    projection = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights = {f"1.to_{part}_ip.weight": torch.randn(16, PROMPT_WIDTH, generator=generator) / 5 for part in "kv"}
    model._load_ip_adapter_weights({"image_proj": projection, "ip_adapter": weights})


def follow(graphs, pair, *changes, extra=None):
    """Each change shows at once, and a graph serves again soon."""
    plain, model = pair
    for change in changes:
        graphs.compare(plain, model, seeds=[1, 2], extra=extra)
        with torch.no_grad():
            before = plain(**graphs.inputs() | (extra or {})).sample
            change(plain), change(model)
            assert (plain(**graphs.inputs() | (extra or {})).sample - before).abs().max() > 1e-3 * before.abs().max()
        assert graphs.compare(plain, model, extra=extra) == 1
        assert zoo.report(model).graph


CHANGES = {
    "moved memory": lambda model: setattr(model.conv_out.bias, "data", model.conv_out.bias + 1),
    "a new parameter": lambda model: setattr(model.conv_out, "bias", torch.nn.Parameter(model.conv_out.bias + 1)),
    "a replaced child": lambda model: setattr(model, "conv_act", torch.nn.ReLU()),
    "a replaced grandchild": lambda model: setattr(model.time_embedding, "act", torch.nn.Tanh()),
    "a setting": lambda model: setattr(model.conv_norm_out, "eps", 1.0),
    "the config": lambda model: model.register_to_config(center_input_sample=True),
    "the config in place": lambda model: vars(model.config).update(center_input_sample=True),
    "a stock processor": lambda model: (
        model.set_attn_processor(AttnProcessor()),
        vars(attention_of(model)).update(scale=3),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_graph_outlives(light, small, change):
    follow(light, small, CHANGES[change])


@slow
def test_freeu(light):
    changes = [lambda model, b=b: model.enable_freeu(0.9, 0.2, b, 1.4) for b in (1.2, 1.6)]
    follow(light, light.pair(), *changes)


def test_an_attribute_of_a_processor_that_is_no_module(light, small):
    for model in small:
        model.set_attn_processor(SlicedAttnProcessor(4))
    assert light.compare(*small) == 1
    attention_of(small[1]).processor.slice_size = 0
    with pytest.raises(ZeroDivisionError):
        small[1](**light.inputs())


def test_a_replaced_buffer(light):
    plain, model = light.pair("clip")
    light.compare(plain, model, "clip")
    for each in (plain, model):
        each.embeddings.position_ids = each.embeddings.position_ids.flip(1)
    assert light.compare(plain, model, "clip") == 1


def test_loras(light, small):
    follow(
        light,
        small,
        add_lora,
        lambda model: add_lora(model, "b"),
        lambda model: model.set_adapters(["a", "b"], [0.5, 0.25]),
        lambda model: model.set_adapters(["a", "b"], [1.0, 0.25]),
        lambda model: model.disable_lora(),
        lambda model: model.enable_lora(),
        lambda model: model.fuse_lora(lora_scale=2.0, adapter_names=["a"]),
        lambda model: (model.unfuse_lora(), model.unload_lora()),
    )


def test_a_lora_scale_in_the_call(light, small):
    for model in small:
        add_lora(model)
        model.set_adapters("a", 0.9)
    for scale in (0.7, 0.3, 0.7):
        assert light.compare(*small, seeds=range(4), extra={"cross_attention_kwargs": {"scale": scale}}) == 1


def test_an_ip_adapters_scale_in_place(light, small):
    for model in small:
        add_ip_adapter(model)
    extra = {"added_cond_kwargs": {"image_embeds": [torch.randn(2, 1, 10, device=light.device)]}}
    follow(light, small, lambda model: attention_of(model).processor.scale.__setitem__(0, 0.2), extra=extra)


def test_edits_in_place_need_no_capture(light, small):
    follow(
        light,
        small,
        lambda model: model.conv_in.weight.mul_(2),
        lambda model: attention_of(model).to_v.weight.data.neg_(),
    )
    assert light.captures == 1


def hook(model, calls, monkeypatch):
    return model.conv_in.register_forward_hook(lambda *args: calls.append(1)).remove


def processor(model, calls, monkeypatch):
    class Counting(AttnProcessor2_0):
        def __call__(self, *args, **kwargs):
            calls.append(1)
            return super().__call__(*args, **kwargs)

    attention_of(model).set_processor(Counting())
    return lambda: attention_of(model).set_processor(AttnProcessor2_0())


def patch(target, name):
    def apply(model, calls, monkeypatch):
        owner = target(model)
        original = getattr(owner, name)
        with_count = lambda *args, **kwargs: (calls.append(1), original(*args, **kwargs))[1]  # noqa: E731
        monkeypatch.setattr(owner, name, with_count)
        return monkeypatch.undo

    return apply


OBSTACLES = {
    "a hook": hook,
    "a processor": processor,
    "a method of the instance": patch(lambda model: model.time_proj, "forward"),
    "a method of the class": patch(lambda model: type(model).__base__, "get_time_embed"),
    "a function of the file": patch(lambda model: embeddings, "get_timestep_embedding"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_users_code_runs_at_every_call(light, small, obstacle):
    (plain, model), calls = small, []
    light.compare(plain, model)
    with pytest.MonkeyPatch.context() as patches:
        remove = OBSTACLES[obstacle](model, calls, patches)
        for _ in range(3):
            model(**light.inputs())
        assert (len(calls), light.captures, zoo.report(model).graph) == (3, 1, False)
        remove()
    assert light.compare(plain, model) == 1


def test_dropout_in_training_mode(light):
    plain, model = light.pair(dropout=0.5, **ONE_LEVEL)
    light.compare(plain, model)
    model.mid_block.train()
    first, *others = (model(**light.inputs()).sample for _ in range(3))
    assert not any(torch.equal(first, other) for other in others)
    assert (light.captures, zoo.report(model).graph) == (1, False)


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.cpu_offload_with_hook])
def test_offloading_frees_the_graphs(light, small, offload):
    plain, model = small
    light.compare(plain, model)
    graph = weakref.ref(vars(model)["_zoo_recordings"])
    offload(model, light.device)
    assert light.compare(plain, model) == 0
    assert (graph(), light.captures, zoo.report(model).graph) == (None, 1, False)


def test_an_offloaded_vae_gets_no_graphs(light):
    plain, model = light.pair("vae")
    accelerate.cpu_offload_with_hook(model, light.device)
    model.to(light.device)  # the hook's own move, which it skips where that device is the CPU
    light.compare(plain, model, "vae")
    assert (light.captures, zoo.report(model).graph) == (0, False)


def test_a_cast_frees_the_old_weights_and_revert_leaves_nothing(light, small):
    plain, model = small
    light.compare(plain, model)
    memory = weakref.ref(vars(model)["_zoo_recordings"])
    plain.half().float(), model.half().float()
    assert memory() is None
    assert light.compare(plain, model) == 1
    zoo.revert(model)
    assert light.compare(plain, model, seeds=[1]) == 0
    assert vars(model).keys() == vars(plain).keys()


def test_copies_have_graphs_of_their_own(light, small):
    plain, model = small
    light.compare(plain, model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.conv_out.weight.zero_()
    assert [light.compare(plain, each) for each in copies] == [1, 1]


@pytest.mark.parametrize("name", ["unet", pytest.param("vae", marks=slow), "clip"])
def test_a_model_is_freed_at_once(light, name):
    plain, model = light.pair(name, **ONE_LEVEL if name == "unet" else {})
    light.compare(plain, model, name, seeds=[1, 2])
    parts = [*map(weakref.ref, model.modules())]
    gc.disable()
    try:
        del model
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()


def test_two_threads(light, small):
    plain, model = small
    calls = [light.inputs(seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(lambda inputs: model(**inputs), calls))
    for found, inputs in zip(outputs, calls, strict=True):
        assert_same(found, plain(**inputs))
    assert light.replays > light.captures


def test_more_shapes_than_graphs_do_not_thrash(light, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE", 2)
    plain, model = light.pair("clip", num_hidden_layers=1)
    for batch in [1, 2, 3] * 15:
        light.compare(plain, model, "clip", seeds=[batch], batch=batch)
    assert len(vars(model)["_zoo_recordings"].graphs) == 2
    assert 3 < light.captures <= 3 * 3  # at the 2nd, 4th and 8th call at most


def test_fallbacks_are_counted_under_replay(light, small):
    plain, model = small
    for each in small:
        each.set_attention_slice(1)
    counts = []
    for _ in range(4):
        light.compare(plain, model, seeds=[1])
        counts.append(sum(zoo.report(model).fallbacks.values()))
    assert (counts, light.replays) == ([2, 4, 6, 8], 3)


def test_graphs_can_be_switched_off(light):
    plain, model = light.pair(graph=False, **ONE_LEVEL)
    light.compare(plain, model)
    assert (light.captures, zoo.report(model).graph) == (0, False)


def waits(capture, function, device):
    return capture(lambda: (function(), torch.ones(1, device=device).item()))


def runs_once(capture, function, device):
    function()
    return lambda: None


@pytest.mark.parametrize(("fault", "reason"), [(waits, "slower"), (runs_once, "the first replay differs")])
def test_a_failed_graph_warns_once_and_the_calls_go_on(light, small, fault, reason):
    plain, model = small
    capture = light._capture
    light._capture = lambda function: fault(capture, function, light.device)
    with warnings.catch_warnings(record=True, action="always", category=ZooWarning) as caught:
        for _ in range(2):  # it is tried again after a change
            assert light.compare(plain, model, seeds=range(5)) == 0
            assert not zoo.report(model).graph
            model.double().float()
    assert [reason in str(each.message) for each in caught if each.category is ZooWarning] == [True]
    assert light.captures == 2


@slow
def test_ranks_record_together_or_not_at_all(ranks, executor):
    def run():
        with on_cuda(on_gpu=False) as device, torch.no_grad():
            plain = tiny("unet", **ONE_LEVEL)
            model = zoo.init_inference(copy.deepcopy(plain), tp_size=2, verify=False)
            gpu, is_first, seen = select_backend(device).gpu, torch.distributed.get_rank() == 0, []

            def call(times):
                for seed in range(times):
                    inputs = inputs_for("unet", size=(4, 4), seed=seed)
                    assert_same(model(**inputs), plain(**inputs))
                seen.append(len(gpu.graphs))

            handle = model.conv_in.register_forward_hook(lambda *args: None) if is_first else None
            call(2)
            if handle:
                handle.remove()
            call(2)
            if is_first:  # only this rank loses its graph
                model.conv_in.bias.data = model.conv_in.bias.clone()
            call(3)
            return seen, gpu.replays > len(gpu.graphs)

    assert ranks(2).run(run, timeout=400) == [([0, 1, 2], True)] * 2

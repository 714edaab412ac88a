"""Tiny diffusers models and pipelines. Biases and norms are random too, as zeros and ones hide mistakes."""

import copy
import functools
import string

import diffusers
import torch
import transformers

import zoo

diffusers.utils.logging.disable_progress_bar()
PROMPT_WIDTH, PROMPT_TOKENS, POOLED_WIDTH, TIME_IDS = 24, 9, 16, 6

UNET = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": PROMPT_WIDTH,
    "attention_head_dim": 4,
}
XL = {
    "use_linear_projection": True,
    "transformer_layers_per_block": (2, 1),
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": POOLED_WIDTH + 4 * TIME_IDS,
    "time_cond_proj_dim": 6,
}
TEXT = {
    "vocab_size": 64,
    "hidden_size": PROMPT_WIDTH,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": PROMPT_TOKENS,
    "projection_dim": POOLED_WIDTH,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
CONTROLNET = {name: value for name, value in UNET.items() if name not in ("sample_size", "up_block_types")}
DIT = {"sample_size": 8, "num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4}
MODELS = {
    "unet": (diffusers.UNet2DConditionModel, UNET),
    "unet_xl": (diffusers.UNet2DConditionModel, UNET | XL),
    "unet_2d": (
        diffusers.UNet2DModel,
        {
            "sample_size": 8,
            "in_channels": 4,
            "out_channels": 4,
            "block_out_channels": (16, 32),
            "layers_per_block": 1,
            "norm_num_groups": 4,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
    ),
    "controlnet": (diffusers.ControlNetModel, CONTROLNET | {"conditioning_embedding_out_channels": (8, 16)}),
    "vae": (
        diffusers.AutoencoderKL,
        {
            "sample_size": 16,
            "block_out_channels": (8, 16),
            "norm_num_groups": 4,
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
        },
    ),
    "clip": (transformers.CLIPTextModel, TEXT),
    "clip_projection": (transformers.CLIPTextModelWithProjection, TEXT | {"hidden_act": "gelu"}),
    "dit": (diffusers.DiTTransformer2DModel, DIT | {"num_embeds_ada_norm": 10}),
    "pixart": (diffusers.PixArtTransformer2DModel, DIT | {"cross_attention_dim": 16, "caption_channels": PROMPT_WIDTH}),
    "flux": (
        diffusers.FluxTransformer2DModel,
        {
            "in_channels": 4,
            "num_layers": 1,
            "num_single_layers": 1,
            "attention_head_dim": 16,
            "num_attention_heads": 2,
            "joint_attention_dim": PROMPT_WIDTH,
            "pooled_projection_dim": POOLED_WIDTH,
            "axes_dims_rope": (4, 4, 8),
        },
    ),
}


def tiny(name, seed=0, **changes):
    """In float32 and eval mode."""
    cls, options = MODELS[name]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        options = options | changes
        model = cls(transformers.CLIPTextConfig(**options)) if name.startswith("clip") else cls(**options)
        for key, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(float(key.endswith("weight")), 0.2)
    return model.eval()


def inputs_for(name, batch=2, size=(8, 8), seed=1, dtype=torch.float32, device="cpu"):
    """Keywords for the model's forward."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator).to(device)

    if name.startswith("clip"):
        return {"input_ids": integers(1, TEXT["vocab_size"], batch, PROMPT_TOKENS)}
    height, width = size
    if name == "vae":
        return {"sample": noise(batch, 3, 2 * height, 2 * width)}
    sample, timestep = noise(batch, 4, height, width), integers(0, 1000, batch)
    prompt = {"encoder_hidden_states": noise(batch, PROMPT_TOKENS, PROMPT_WIDTH)}
    if name == "flux":
        ids = {
            "img_ids": integers(0, 9, height * width, 3).float(),
            "txt_ids": integers(0, 1, PROMPT_TOKENS, 3).float(),
        }
        tokens = {"hidden_states": sample.flatten(2).mT, "pooled_projections": noise(batch, POOLED_WIDTH)}
        return {**tokens, "timestep": (timestep > 500) / 2, **prompt, **ids}
    if name in ("dit", "pixart"):
        others = {"class_labels": integers(0, 10, batch)} if name == "dit" else prompt
        return {"hidden_states": sample, "timestep": timestep, **others}
    inputs = {"sample": sample, "timestep": timestep, **({} if name == "unet_2d" else prompt)}
    if name == "unet_xl":
        added = {"text_embeds": noise(batch, POOLED_WIDTH), "time_ids": noise(batch, TIME_IDS)}
        inputs |= {"added_cond_kwargs": added, "timestep_cond": noise(batch, 6)}
    if name == "controlnet":
        inputs["controlnet_cond"] = noise(batch, 3, 2 * height, 2 * width)
    return inputs


def pair(name, **changes):
    """A plain model and an injected copy."""
    plain = tiny(name, **changes).requires_grad_(False)
    return plain, zoo.init_inference(copy.deepcopy(plain))


def assert_same(found, expected, tolerance=1e-4):
    """Two outputs have the same structure, and their tensors lie within `tolerance` of the largest value."""
    assert type(found) is type(expected)
    ours, theirs = zoo.compat.tensors_in(found), zoo.compat.tensors_in(expected)
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype
        torch.testing.assert_close(a.cpu(), b.cpu(), rtol=0, atol=tolerance * float(b.abs().max()))


def assert_fused(model):
    report = zoo.report(model)
    assert report.fused
    assert report.skipped == {}
    assert report.fallbacks == {}


@functools.cache
def tokenizer():
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocab = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=PROMPT_TOKENS)


def pipeline(cls=diffusers.StableDiffusionPipeline, **others):
    parts = {"vae": tiny("vae"), "text_encoder": tiny("clip"), "tokenizer": tokenizer()}
    parts["scheduler"] = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    if "XL" in cls.__name__:
        parts |= {"text_encoder_2": tiny("clip_projection"), "tokenizer_2": tokenizer(), "add_watermarker": False}
        parts["unet"] = tiny("unet_xl", cross_attention_dim=2 * PROMPT_WIDTH, time_cond_proj_dim=None)
    else:
        parts |= {"unet": tiny("unet"), "safety_checker": None, "feature_extractor": None}
        parts["requires_safety_checker"] = False
    pipe = cls(**parts | others)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, prompt="a cat", **options):
    """The images as a tensor, from a fixed seed."""
    options = {"num_inference_steps": 3, "output_type": "pt", **options}
    return pipe(prompt, generator=torch.Generator().manual_seed(0), **options).images

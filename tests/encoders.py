"""Tiny random encoders and their inputs, by model type."""

import copy

import torch
import transformers as hf

import zoo
from tests.models import VOCAB, assert_close, widen
from zoo import compat

TOKENS, IMAGE, CHOICES = 11, 12, 2
SIZES = {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 3, "num_hidden_layers": 2}
TEXT = SIZES | {"vocab_size": VOCAB, "max_position_embeddings": 64, "pad_token_id": 1}
VISION = SIZES | {"image_size": IMAGE, "patch_size": 4}
CLIP_TEXT = TEXT | {"bos_token_id": 0, "eos_token_id": VOCAB - 1}
DISTILBERT = {"dim": 48, "hidden_dim": 70, "n_heads": 3, "n_layers": 2, "vocab_size": VOCAB, "pad_token_id": 1}
# The base model's class, and its config.
ENCODERS = {
    "bert": ("BertModel", TEXT),
    "roberta": ("RobertaModel", TEXT),
    "xlm-roberta": ("XLMRobertaModel", TEXT),
    "distilbert": ("DistilBertModel", DISTILBERT),
    "vit": ("ViTModel", VISION | {"encoder_stride": 4}),
    "clip_text_model": ("CLIPTextModel", CLIP_TEXT),
    "clip_vision_model": ("CLIPVisionModel", VISION),
    "clip": ("CLIPModel", {"text_config": CLIP_TEXT, "vision_config": VISION, "projection_dim": 20}),
}


def tiny(model_type, class_name=None, dropout=0.0, **overrides):
    base, options = ENCODERS[model_type]
    cls = getattr(hf, class_name or base)
    if cls.config_class is hf.CLIPConfig:
        options = ENCODERS["clip"][1]
    config = cls.config_class(**copy.deepcopy(options | overrides))
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        for name in [name for name in vars(part) if "dropout" in name]:
            setattr(part, name, dropout)
    return widen(cls(config))


def pair(model_type, class_name=None, **overrides):
    plain = tiny(model_type, class_name, **overrides).requires_grad_(False)
    return plain, zoo.init_inference(copy.deepcopy(plain), strict=True)


def inputs_for(model, lengths=(TOKENS, 4, 7), labels=False, seed=0):
    """Text is padded on the right. With `labels`, a model that has a loss gets what that needs."""
    name, generator, batch = type(model).__name__, torch.Generator().manual_seed(seed), len(lengths)
    inputs, mask = {}, (torch.arange(TOKENS) < torch.tensor(lengths)[:, None]).long()
    if model.main_input_name == "pixel_values" or name == "CLIPModel":
        inputs["pixel_values"] = torch.randn(batch, 3, IMAGE, IMAGE, generator=generator)
    if model.main_input_name == "input_ids":
        ids = torch.randint(2, VOCAB - 1, mask.shape, generator=generator)
        ids[range(batch), mask.sum(1) - 1] = VOCAB - 1
        inputs |= {"input_ids": ids.masked_fill(mask == 0, 1), "attention_mask": mask}
    if name.endswith("MultipleChoice"):
        inputs = {key: torch.stack([x, x.roll(1, 0)], 1) for key, x in inputs.items()}
    if not labels:
        return inputs
    by_row = torch.arange(batch) % CHOICES
    by_token = torch.randint(2, mask.shape, generator=generator).masked_fill(mask == 0, -100)
    targets = {
        ("MaskedLM", "TokenClassification"): {"labels": by_token},
        ("SequenceClassification", "MultipleChoice", "SentencePrediction", "ImageClassification"): {"labels": by_row},
        ("PreTraining",): {"labels": by_token, "next_sentence_label": by_row},
        ("QuestionAnswering",): {"start_positions": by_row, "end_positions": by_row},
        ("MaskedImageModeling",): {"bool_masked_pos": torch.rand(batch, 9, generator=generator) < 0.5},
        ("CLIPModel",): {"return_loss": True},
    }
    return inputs | next((found for endings, found in targets.items() if name.endswith(endings)), {})


def assert_same(found, expected, mask=None):
    """With `mask`, what has a result for each token is compared only at the real ones."""
    for ours, theirs in zip(compat.tensors_in(found), compat.tensors_in(expected), strict=True):
        by_token = mask is not None and ours.shape[:2] == mask.shape
        assert_close(*((ours[mask.bool()], theirs[mask.bool()]) if by_token else (ours, theirs)))


def assert_fused(model):
    report = zoo.report(model)
    assert list(report.fused.values()).count("EncoderContainer") >= 2
    assert (report.skipped, report.fallbacks) == ({}, {})

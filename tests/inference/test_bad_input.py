"""Each mistake gets an error that names it, and the model works afterwards."""

import pytest
import torch
import transformers as hf

import zoo
from tests.models import VOCAB, assert_close, assert_fused, assert_same_tokens, pair, prompt, tiny
from zoo.observe import memory

IDS, EMPTY = torch.tensor([[5, 6, 7]]), torch.zeros(0, 3, dtype=torch.long)
SMALL_TABLE = {"gpt2": {"n_positions": 32}, "opt": {"max_position_embeddings": 32}}

MISTAKES = {
    "id too high": (lambda m: m(IDS + VOCAB - 7), IndexError, f"token id {VOCAB},"),
    "id negative": (lambda m: m(IDS - 6), IndexError, "token id -1"),
    "id in a step": (lambda m: m(torch.tensor([[10**12]])), ValueError, "vocabulary of 101"),
    "id in generate": (lambda m: m.generate(IDS + VOCAB, max_new_tokens=2), IndexError, "vocabulary"),
    "float ids": (lambda m: m(IDS.float()), TypeError, "int64"),
    "list of ids": (lambda m: m([[1, 2]]), TypeError, "must be a tensor"),
    "no batch dimension": (lambda m: m(IDS[0]), ValueError, "batch dimension"),
    "long prompt": (lambda m: m(prompt(1, 33)), IndexError, "Position 32 is outside this model's 32"),
    "position": (lambda m: m(IDS, position_ids=IDS * 9), IndexError, "Position 63"),
    "negative position": (lambda m: m(IDS, position_ids=-IDS), IndexError, "Position -7"),
    "position shape": (lambda m: m(IDS, position_ids=IDS[:, :2]), ValueError, "position_ids has shape"),
    "sure to overrun": (lambda m: m.generate(IDS, max_new_tokens=31), IndexError, "Position 32"),
    "overruns": (lambda m: m.generate(IDS, max_new_tokens=99, eos_token_id=0, suppress_tokens=[0]), IndexError, "32"),
    "empty batch": (lambda m: m(EMPTY), ValueError, "empty"),
    "empty prompt": (lambda m: m.generate(IDS[:, :0], max_new_tokens=2), ValueError, "empty"),
    "empty batch in generate": (lambda m: m.generate(EMPTY, max_new_tokens=2), ValueError, "empty"),
    "no input": (lambda m: m(), ValueError, "exactly one"),
    "embedding width": (lambda m: m(inputs_embeds=torch.ones(1, 3, 47)), ValueError, "width 48"),
    "short mask": (lambda m: m(IDS, attention_mask=torch.ones(1, 2)), ValueError, r"shape \(1, 2\).*\(1, 3\)"),
    "mask batch": (lambda m: m(IDS, attention_mask=torch.ones(2, 3)), ValueError, "attention_mask"),
    "mask in generate": (lambda m: m.generate(IDS, attention_mask=torch.ones(1, 5)), ValueError, "attention_mask"),
    "cache of another batch": (
        lambda m: m(IDS, past_key_values=m(prompt(2, 4)).past_key_values),
        ValueError,
        "The cache holds",
    ),
    "huge batch": (lambda m: m(IDS[:1, :1].expand(10**9, 30)), MemoryError, "KV cache for 1,000,000,000 sequences"),
    "misspelt keyword": (lambda m: m(IDS, attention_masks=IDS), TypeError, "Did you mean 'attention_mask'"),
    "NaN scores": (
        lambda m: m.generate(IDS, max_new_tokens=3, logits_processor=[lambda ids, scores: scores * torch.nan]),
        RuntimeError,
        "NaN",
    ),
}


@pytest.mark.parametrize("family", SMALL_TABLE)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes(mistake, family):
    (plain, model), (call, error, message) = pair(family, **SMALL_TABLE[family]), MISTAKES[mistake]
    with pytest.raises(error, match=message) as caught:
        call(model)
    assert isinstance(caught.value, zoo.ZooError)
    assert_same_tokens(plain, model, IDS, max_new_tokens=30)  # up to the last position
    assert_fused(model)


def test_an_unknown_keyword_of_generate():
    with pytest.raises(ValueError, match="max_tokens"):
        pair()[1].generate(IDS, max_tokens=3)


def test_a_pad_token_outside_the_vocabulary_is_never_embedded():
    (plain, model), ids = pair(), prompt(2, 4)
    options = {"pad_token_id": VOCAB, "eos_token_id": int(plain.generate(ids, max_new_tokens=1)[0, -1])}
    assert_same_tokens(plain, model, ids[:1], **options)
    with pytest.raises(IndexError, match="pad_token_id is 101"):
        model.generate(ids, max_new_tokens=5, **options)


def test_a_generation_that_cannot_fit_fails_at_once():
    plain, model = pair()
    with pytest.raises(MemoryError, match=r"KV cache.*GB"):
        model.generate(IDS, max_new_tokens=10**12)
    assert_same_tokens(plain, model, IDS)


def test_a_cache_that_cannot_grow_keeps_what_it_has(monkeypatch):
    (plain, model), ids, cache = pair(), prompt(1, 400), hf.DynamicCache()
    model(ids[:, :4], past_key_values=cache)
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1000)
    with pytest.raises(MemoryError):
        model(ids[:, 4:], past_key_values=cache)
    assert_close(model(ids[:, 4:6], past_key_values=cache).logits, plain(ids[:, :6]).logits[:, 4:])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtpye": "bf16"}, TypeError, "Did you mean 'dtype'"),
        ({"replace_with_kernel_inject": True}, TypeError, "replace_with_kernel_inject"),
        ({"dtype": torch.int8}, ValueError, "dtype cannot be"),
        ({"device": "gpu"}, ValueError, "device 'gpu'"),
        ({"device": "cuda:99"}, ValueError, "device 'cuda:99'"),
        ({"tp_size": 2}, ValueError, "tp_size"),
        ({"quantize": "int3"}, ValueError, "'int8' or 'int4'"),
        ({"revision": "main"}, ValueError, "loaded already"),
    ],
)
def test_bad_options_leave_the_model_untouched(options, error, message):
    model = tiny().train()
    with pytest.raises(error, match=message) as caught:
        zoo.init_inference(model, **options)
    assert isinstance(caught.value, zoo.ZooError)
    assert type(model) is hf.LlamaForCausalLM
    assert model.training


def test_things_that_are_not_loaded_models():
    with pytest.raises(TypeError, match="not a int"):
        zoo.init_inference(3)
    with pytest.raises(ValueError, match="meta device"):
        zoo.init_inference(tiny().to("meta"))
    with pytest.raises(ValueError, match="not injected"):
        zoo.report(tiny())

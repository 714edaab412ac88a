"""T5 in inference and training, against transformers."""

import copy

import pytest
import torch
import transformers as hf

import zoo
from tests.models import HALVES, TEXT, assert_close, assert_fell_back, assert_same_tokens, prompt
from tests.seq2seq import assert_fused, assert_same, check_gradients, check_inference, labelled, pair, source, tiny
from tests.training.runs import assert_same_run, engine_run, gradients, plain_run, sgd
from zoo import compat
from zoo.containers.parts.attention import CrossAttention
from zoo.convert.conversion import convert
from zoo.errors import InputError, OutOfRangeError, UnsupportedError, ZooWarning
from zoo.inference.decode import ReplayLoop

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def models():
    """For the tests that change nothing, and fall back nowhere."""
    return pair()


def count_calls(monkeypatch, cls, method):
    calls, original = [], getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda *args, **kwargs: (calls.append(1), original(*args, **kwargs))[1])
    return calls


def test_t5_on_each_back_end(target):
    plain, model = pair("t5")
    check_inference(plain, model)
    assert zoo.report(model).backend == target


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_flan_t5(attention):
    check_inference(*pair(attn_implementation=attention), searches=[{}, {"num_beams": 3}])


@pytest.mark.parametrize(
    "name", ["Model", "EncoderModel", "ForQuestionAnswering", "ForSequenceClassification", "ForTokenClassification"]
)
def test_each_class(name):
    plain, model = pair("t5", f"T5{name}")
    inputs = source() | ({"decoder_input_ids": prompt(3, 5)} if name == "Model" else {})
    assert_same(model(**inputs), plain(**inputs))
    assert_fused(model)


def test_steps_are_replayed_and_the_source_is_projected_once(models, monkeypatch):
    plain, model = models
    assert_same_tokens(plain, model, **source())
    steps = count_calls(monkeypatch, ReplayLoop, "_run_step")
    projections, eager = (count_calls(monkeypatch, CrossAttention, name) for name in ("remember", "__call__"))
    assert_same_tokens(plain, model, **source(3, 20, 9), max_new_tokens=135)  # the cache grows
    assert (len(steps), len(projections), len(eager)) == (134, 2, 0)


def test_a_decoder_that_is_deeper_than_its_encoder():
    plain, model = pair("t5", num_layers=1, num_decoder_layers=2)
    inputs = source() | {"max_new_tokens": 5}
    expected = plain.generate(**inputs, use_cache=False)  # transformers' own cache has too few layers
    assert model.generate(**inputs).tolist() == expected.tolist()
    assert_fused(model)


def test_arguments_of_generate(models):
    plain, model = models
    inputs, start = source(), torch.cat([torch.zeros(3, 1).long(), prompt(3, 4)], 1)
    holes = torch.ones_like(start).index_fill(1, torch.tensor([2]), 0)
    encoded = {"encoder_outputs": plain.encoder(**inputs), "attention_mask": inputs["attention_mask"]}
    embedded = {"inputs_embeds": plain.shared(inputs["input_ids"]), "attention_mask": inputs["attention_mask"]}
    stop = int(plain.generate(**inputs, max_new_tokens=4)[1, -1])
    for options in (
        encoded,
        embedded,
        inputs | {"decoder_input_ids": start, "decoder_attention_mask": holes},
        inputs | {"decoder_input_ids": start, "decoder_attention_mask": holes, "no_repeat_ngram_size": 2},
        inputs | {"eos_token_id": stop, "repetition_penalty": 1.3},
        inputs | {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        inputs | {"use_cache": False, "max_new_tokens": 3},
    ):
        assert_same_tokens(plain, model, **options)
    options = inputs | {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
    for more in ({}, {"output_hidden_states": True}):
        assert_same(model.generate(**options | more), plain.generate(**options | more))
    assert_fused(model)


def test_assisted_decoding():
    plain, model = pair("t5")
    assert_same_tokens(plain, model, **source(9), assistant_model=pair("t5", d_ff=20)[1])
    assert_fused(model)


def test_sampling_follows_the_scaled_logits():
    plain, model = pair("t5")
    plain.shared.weight.mul_(5), model.shared.weight.mul_(5)
    ids = source(6)["input_ids"]
    first = plain.generate(ids, max_new_tokens=1)
    expected = plain(ids, decoder_input_ids=first).logits[0, -1].softmax(0)
    drawn = model.generate(ids.repeat(2000, 1), do_sample=True, top_k=0, max_new_tokens=2)
    drawn = drawn[drawn[:, 1] == first[0, 1], 2]
    assert abs(expected[drawn].log().mean() - (expected * expected.log()).sum()) < 4 / len(drawn) ** 0.5 < 0.6
    assert_fused(model)


def test_caches_pass_between_plain_and_fused_code(models):
    plain, model = models
    inputs, ids = source(), prompt(3, 12)
    expected = plain(**inputs, decoder_input_ids=ids).logits
    for first, second in ((plain, model), (model, plain)):
        cache, pieces = None, []
        for each, piece in zip((first, second, second, first, second), ids.split([3, 1, 4, 1, 3], 1), strict=True):
            out = each(**inputs, decoder_input_ids=piece, past_key_values=cache)
            cache, pieces = getattr(out, compat.CACHE), [*pieces, out.logits]
        assert type(cache) is hf.EncoderDecoderCache
        assert_close(torch.cat(pieces, 1), expected)
    out = model.generate(**inputs, max_new_tokens=5, return_dict_in_generate=True)
    last = plain(**inputs, decoder_input_ids=out.sequences[:, -1:], past_key_values=getattr(out, compat.CACHE))
    assert_close(last.logits[:, 0], plain(**inputs, decoder_input_ids=out.sequences).logits[:, -1])
    assert_fused(model)


def test_queries_that_see_no_key(models):
    plain, model = models
    batch = labelled() | {"decoder_attention_mask": (torch.arange(11) >= torch.tensor([[0], [3], [1]])).long()}
    batch["attention_mask"][2] = 0
    assert_same(model(**batch), plain(**batch))
    assert_fused(model)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision(dtype, tmp_path):
    exact = tiny().requires_grad_(False)
    for stack in (exact.encoder, exact.decoder):  # as in the real models, the residual outgrows float16
        stack.block[-2].layer[-1].DenseReluDense.wo.weight.mul_(1e5)
    exact.save_pretrained(tmp_path)
    plain, batch = type(exact).from_pretrained(tmp_path, dtype=dtype), labelled() | {"output_hidden_states": True}
    model = zoo.init_inference(copy.deepcopy(exact), dtype=dtype, strict=True)
    with torch.no_grad():
        ours, theirs, expected = (each(**batch) for each in (model, plain, exact))
    assert [x.dtype for x in compat.tensors_in(ours)] == [x.dtype for x in compat.tensors_in(theirs)]
    for name in ("logits", "encoder_last_hidden_state"):
        assert (ours[name] - expected[name]).abs().mean() <= 1.5 * (theirs[name] - expected[name]).abs().mean()
    assert model.generate(**source(), max_new_tokens=3).shape == (3, 4)
    assert_fused(model)


def test_an_encoder_that_is_all_float16_is_clamped():
    plain = tiny("t5", "T5EncoderModel").half().requires_grad_(False)
    model, inputs = zoo.init_inference(copy.deepcopy(plain), strict=True), source()
    for each in (plain, model):
        each.encoder.block[0].layer[1].DenseReluDense.wo.weight[0] = 6e4
    torch.testing.assert_close(model(**inputs)[0], plain(**inputs)[0], atol=1e-2, rtol=1e-2)
    assert_fused(model)


def test_it_stays_the_users_model(tmp_path):
    plain, model = pair()
    check_inference(plain, model)
    for each in (plain, model):
        for stack in (each.encoder, each.decoder):
            stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight.mul_(-9)
    model.save_pretrained(tmp_path)
    loaded = zoo.init_inference(tmp_path, strict=True)
    for each in (model, copy.deepcopy(model), loaded):
        check_inference(plain, each, searches=[])
    batch = labelled()
    assert torch.equal(zoo.revert(model)(**batch).logits, plain(**batch).logits)


def test_what_is_not_fused_is_counted():
    plain, model = pair(attn_implementation="eager")
    batch = labelled() | {"output_attentions": True}
    assert_same(model(**batch), plain(**batch))
    assert_fell_back(model, "attention weights")
    for each in (plain, model):
        each.config.scale_decoder_outputs = True
    assert_same_tokens(plain, model, **source())
    assert_fell_back(model, "scales the decoder's output")
    for each in (plain, model):
        each.decoder.block[1].layer[1].EncDecAttention.k.register_forward_hook(lambda module, args, out: -out)
    assert_same_tokens(plain, model, **source())
    assert_fell_back(model, "a hook is set")


def test_a_patched_position_bias_takes_effect(monkeypatch):
    plain, model = pair("t5")
    cls, batch = type(plain.encoder.block[0].layer[0].SelfAttention), labelled()
    original = cls.compute_bias
    monkeypatch.setattr(cls, "compute_bias", lambda self, n, *a, **k: original(self, n, *a, **k) * (1 + (n > 10)))
    with pytest.warns(ZooWarning, match="compute_bias"):
        assert_same(model(**batch), plain(**batch))


def test_bad_input(models):
    _, model = models
    states = torch.randn(3, 12, 40)
    with pytest.raises(OutOfRangeError, match="vocabulary"):
        model(**source(), decoder_input_ids=prompt(3, 2) + 200)
    with pytest.raises(InputError, match=r"Pass \[batch, tokens, 40\]"):
        model(encoder_outputs=(states[..., :9],), decoder_input_ids=prompt(3, 2))
    with pytest.raises(InputError, match="attention_mask has shape"):
        model(encoder_outputs=(states,), attention_mask=torch.ones(3, 5), decoder_input_ids=prompt(3, 2))


def test_the_probe_sees_cross_attention(monkeypatch):
    original = CrossAttention.remember
    monkeypatch.setattr(CrossAttention, "remember", lambda self, rows, slot: original(self, rows * 1.01, slot))
    with pytest.raises(UnsupportedError, match="the probe found"):
        pair()


# ---- Training ----


def with_lora(model):
    import peft

    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_gradients():
    check_gradients(tiny("t5", attn_implementation="eager"))
    check_gradients(tiny())
    check_gradients(with_lora(tiny()))


def test_dropout_stays_fused_and_is_recomputed():
    plain, batch, runs = tiny("t5", dropout_rate=0.1), labelled(), []
    for how in ("not", "by zoo", "by transformers"):
        model = copy.deepcopy(plain)
        if how == "by transformers":
            model.gradient_checkpointing_enable()
        engine = zoo.init_training(model, strict=True, activation_checkpointing=how == "by zoo")
        torch.manual_seed(1)
        engine.backward(engine(**batch).loss)
        runs.append(gradients(model))
        assert_fused(engine)
    assert_close(runs[1], runs[0])
    assert_close(runs[2], runs[0])


def test_each_dropout_has_its_rate():
    plain = tiny(num_layers=1, num_decoder_layers=1).train()
    engine = zoo.init_training(copy.deepcopy(plain), strict=True)
    batch = {name: x[1:2, :4].repeat(300, 1) for name, x in labelled().items()}
    holders = ["0", "0.SelfAttention", "1", "1.EncDecAttention", "2", "2.DenseReluDense"]
    for path in holders:
        spreads = []
        for model, call in ((engine.module, engine), (plain, plain)):
            holder = model.decoder.block[0].layer.get_submodule(path)
            owner, name = (holder, "dropout") if "Attention" in path else (holder.dropout, "p")
            setattr(owner, name, 0.3)
            with torch.no_grad():
                spreads.append(call(**batch).logits.std(0).sum())
            setattr(owner, name, 0.0)
        assert 0.85 < spreads[0] / spreads[1] < 1.15, path
    assert_fused(engine)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow)])
def test_half_precision_training(dtype):
    exact, batch = tiny().train(), labelled()
    plain, engine = copy.deepcopy(exact), zoo.init_training(copy.deepcopy(exact), dtype=dtype, strict=True)
    exact(**batch).loss.backward()
    engine(**batch).loss.backward()
    with torch.autocast("cpu", dtype):
        plain(**batch).loss.backward()
    ours, theirs = ((gradients(model) - gradients(exact)).abs().mean() for model in (engine.module, plain))
    assert ours <= 1.5 * theirs
    assert_fused(engine)


@pytest.mark.parametrize(
    ("variant", "stage", "adapt"),
    [
        ("t5", 3, None),
        *(pytest.param("flan", stage, None, marks=slow) for stage in range(4)),
        pytest.param("t5", 3, with_lora, marks=slow),
    ],
)
def test_zero(ranks, variant, stage, adapt):
    data, model = [labelled(12, 4, 7, 9) for _ in range(2)], (adapt or (lambda x: x))(tiny(variant))

    def train():
        engine = zoo.init_training(model, zero_stage=stage, optimizer=sgd, strict=True)
        run = engine_run(engine, data, fused=False)
        assert_fused(engine)
        return run

    for run in ranks(2).run(train):
        assert_same_run(run, plain_run(copy.deepcopy(model).train(), data, sgd))


# ---- Tensor parallelism ----


@slow
def test_rank_shards(ranks, tmp_path):
    plain = tiny().requires_grad_(False)
    plain.save_pretrained(tmp_path / "whole")
    convert(tmp_path / "whole", tmp_path / "shards", tp=2)
    ranks(2).run(lambda: check_inference(plain, zoo.init_inference(tmp_path / "shards", tp_size=2, strict=True)))


@pytest.mark.parametrize(
    ("variant", "name", "by_folder"),
    [
        ("flan", "T5ForConditionalGeneration", True),
        pytest.param("t5", "T5ForConditionalGeneration", True, marks=slow),
        pytest.param("t5", "T5ForSequenceClassification", False, marks=slow),
        ("flan", "T5EncoderModel", False),
    ],
)
def test_split_over_ranks(ranks, tmp_path, variant, name, by_folder):
    plain = tiny(variant, name).requires_grad_(False)
    plain.save_pretrained(tmp_path / "whole")

    def split():
        model = zoo.init_inference(tmp_path / "whole" if by_folder else copy.deepcopy(plain), tp_size=2, strict=True)
        torch.manual_seed(0)
        inputs = source()
        if plain.can_generate():
            check_inference(plain, model, searches=[{}, {"num_beams": 2}])
        else:
            assert_close(model(**inputs)[0], plain(**inputs)[0])
        assert_fused(model)
        if plain.can_generate():
            with model.decoder.block[0].register_forward_hook(lambda *args: None):  # the original code, on the parts
                assert_same_tokens(plain, model, **inputs)
        model.save_pretrained(tmp_path / "again")
        return {x.shape[1] for path, x in model.named_parameters() if "relative_attention_bias" in path}

    assert ranks(2).run(split) == [{2}, {1}]  # three heads
    again = type(plain).from_pretrained(tmp_path / "again")
    torch.testing.assert_close(again.state_dict(), plain.state_dict(), rtol=0, atol=0)


# ---- Real weights ----


@slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@torch.no_grad()
def test_real_weights(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    texts = [f"summarize: {TEXT}", "translate English to German: The house is wonderful."]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    plain = hf.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    model = zoo.init_inference(name, strict=True)
    tokens = assert_same_tokens(plain, model, **inputs)
    assert "Das Haus" in tokenizer.decode(tokens[1])
    assert_same_tokens(plain, model, **inputs, num_beams=2, max_new_tokens=6)
    inputs["decoder_input_ids"] = tokens
    expected = plain(**inputs).logits
    assert_close(model(**inputs).logits, expected)
    assert_fused(model)
    for dtype in HALVES:
        model = zoo.init_inference(name, dtype=dtype, strict=True)
        ours = model(**inputs).logits
        assert_fused(model)
        assert (ours - expected).abs().mean() <= 1.5 * (zoo.revert(model)(**inputs).logits - expected).abs().mean()

"""Fused encoders, against transformers."""

import copy

import pytest
import torch
import transformers as hf

import zoo
from tests.encoders import ENCODERS, TOKENS, assert_fused, assert_same, inputs_for, pair, tiny
from tests.models import HALVES, TEXT, assert_close, assert_fell_back
from tests.test_examples import run_python
from zoo.containers.blocks.encoder import Expansion
from zoo.convert.conversion import convert
from zoo.errors import InputError, UnsupportedError, ZooWarning
from zoo.policies.registry import block_policies

slow = pytest.mark.slow
CLASSES = [
    pytest.param(policy.model_types[0], name, marks=() if "Roberta" not in name or "Model" in name else slow, id=name)
    for name, policy in block_policies().items()
    if set(policy.model_types) & set(ENCODERS)
]
REAL, ALL = TOKENS + 4 + 7, 3 * TOKENS


@pytest.fixture
def rows(monkeypatch):
    """How many tokens each fused MLP has been given."""
    seen, original = [], Expansion.__call__
    monkeypatch.setattr(
        Expansion, "__call__", lambda *args: (seen.append(args[2].shape[:2].numel()), original(*args))[1]
    )
    return seen


@pytest.mark.parametrize(("model_type", "name"), CLASSES)
def test_each_class_matches(model_type, name):
    plain, fused = pair(model_type, name)
    inputs = inputs_for(plain, labels=True)
    assert_same(fused(**inputs), plain(**inputs), inputs.get("attention_mask"))
    assert_fused(fused)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_is_skipped_and_holds_zeros(target, rows, attention):
    plain, fused = pair("bert", attn_implementation=attention)
    inputs = inputs_for(plain)
    mask = inputs["attention_mask"]
    mask[0, 3] = 0
    found = fused(inputs["input_ids"], mask)
    assert rows[-2:] == [REAL - 1] * 2 and not found.last_hidden_state[mask == 0].any()
    assert_same(found, plain(**inputs), mask)
    assert_fused(fused)


def test_clip_skips_padding_only_for_its_features(rows):
    plain, fused = pair("clip")
    inputs = inputs_for(plain)
    del inputs["pixel_values"]
    assert_close(fused.get_text_features(**inputs).pooler_output, plain.get_text_features(**inputs).pooler_output)
    assert rows[-1] == REAL
    assert_same(fused.text_model(**inputs), plain.text_model(**inputs))
    inputs["attention_mask"][1, 3] = 0  # the token that is pooled
    assert_same(fused.get_text_features(**inputs), plain.get_text_features(**inputs))
    assert rows[-1] == ALL


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("BertModel", lambda inputs: {"attention_mask": inputs["attention_mask"].flip(1)}),
        ("BertModel", lambda inputs: {"attention_mask": inputs["attention_mask"] * torch.tensor([[1], [0], [1]])}),
        ("BertModel", lambda inputs: {"attention_mask": torch.rand(3, 1, TOKENS, TOKENS) < 0.7}),
        ("BertModel", lambda inputs: {"attention_mask": None, "is_causal": True}),
        ("BertModel", lambda inputs: {"output_hidden_states": True}),
        ("BertForQuestionAnswering", lambda inputs: {}),
        ("BertForMaskedLM", lambda inputs: {"labels": inputs["input_ids"]}),
    ],
)
def test_padding_that_is_read_is_computed(rows, name, change):
    plain, fused = pair("bert", name)
    inputs = inputs_for(plain)
    inputs |= change(inputs)
    assert_same(fused(**inputs), plain(**inputs))
    assert rows[-1] == ALL
    assert_fused(fused)


def test_an_unknown_holder_or_a_hook_sees_the_padding(rows):
    plain, hooked = pair("bert")
    inputs, shapes = inputs_for(plain), []
    held = zoo.init_inference(torch.nn.ModuleList([copy.deepcopy(plain)]), strict=True)[0]
    hooked.encoder.layer[1].output.dense.register_forward_hook(lambda module, args, out: shapes.append(out.shape))
    for model in (held, hooked):
        assert_same(model(**inputs), plain(**inputs))
        assert_fused(model)
    assert shapes == [(3, TOKENS, 48)]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("model_type", ["bert", "vit"])
def test_half_precision(model_type, dtype):
    exact = tiny(model_type).to(dtype).float().requires_grad_(False)
    inputs = inputs_for(exact)
    real = inputs["attention_mask"].bool() if "attention_mask" in inputs else slice(None)
    fused, plain = zoo.init_inference(copy.deepcopy(exact), dtype=dtype, strict=True), copy.deepcopy(exact).to(dtype)
    ours, theirs = ((model(**inputs)[0] - exact(**inputs)[0])[real].abs().mean() for model in (fused, plain))
    assert ours <= 1.5 * theirs
    assert_fused(fused)


def test_it_stays_the_users_model(tmp_path):
    plain, fused = pair("vit", "ViTForImageClassification")
    inputs = inputs_for(plain)
    for model in (plain, fused):
        model.vit.layers[0].attention.k_proj.weight.mul_(2)
    fused.save_pretrained(tmp_path)
    for model in (fused, copy.deepcopy(fused), zoo.init_inference(tmp_path, strict=True)):
        assert_same(model(**inputs), plain(**inputs))
        assert_fused(model)
    assert torch.equal(zoo.revert(fused)(**inputs).logits, plain(**inputs).logits)


def test_changes_after_a_call_take_effect():
    plain, fused = pair("bert")
    inputs, replacement = inputs_for(plain, [TOKENS]), torch.nn.Linear(48, 70).requires_grad_(False)
    for change in (
        lambda layer: None,
        lambda layer: layer.attention.self.value.bias.add_(1),
        lambda layer: setattr(layer.output.LayerNorm, "eps", 0.5),
        lambda layer: setattr(layer.output.dense.weight, "data", layer.output.dense.weight * 2),
        lambda layer: setattr(layer.intermediate, "dense", replacement),
        lambda layer: layer.attention.self.key.register_forward_hook(lambda module, args, out: -out),
    ):
        change(plain.encoder.layer[1]), change(fused.encoder.layer[1])
        for _ in range(3):  # the last is replayed
            assert_same(fused(**inputs), plain(**inputs))
    assert_fused(fused)
    for model in (plain, fused):
        model.encoder.layer[0].attention.register_forward_hook(lambda module, args, out: (out[0] * 2, None))
    assert_same(fused(**inputs), plain(**inputs))
    assert_fell_back(fused, "BertAttention with a hook")


@pytest.mark.parametrize(
    ("model_type", "lengths"), [("bert", [TOKENS] * 2), ("clip_text_model", [TOKENS]), ("vit", [1])]
)
def test_calls_of_one_shape_are_replayed(rows, model_type, lengths):
    plain, fused = pair(model_type)
    calls = [inputs_for(plain, lengths, seed=seed) for seed in range(4)]
    rows.clear()
    for inputs, found in [(inputs, fused(**inputs)) for inputs in calls]:
        assert_same(found, plain(**inputs))
    assert len(rows) == 2 * 2  # calls that ran Python, times layers
    other = inputs_for(plain, lengths * 2)
    assert_same(fused(**other), plain(**other))


def test_attention_weights_come_from_the_original_code():
    plain, fused = pair("distilbert", attn_implementation="eager")
    inputs = inputs_for(plain) | {"output_attentions": True}
    assert_same(fused(**inputs), plain(**inputs))
    assert_fell_back(fused, "attention weights")


def test_bert_as_a_decoder_is_left_alone():
    plain = tiny("bert", "BertLMHeadModel", is_decoder=True, add_cross_attention=True)
    with pytest.warns(ZooWarning, match="as a decoder"):
        model = zoo.init_inference(copy.deepcopy(plain))
    inputs = inputs_for(plain) | {"encoder_hidden_states": torch.randn(3, 5, 48)}
    assert torch.equal(model(**inputs).logits, plain(**inputs).logits)
    assert not zoo.report(model).fused and not zoo.report(model).graph


# ---- Training ----


def gradients(model):
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["query", "dense"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("model_type", "name", "adapt"),
    [
        ("bert", "BertForMaskedLM", None),
        ("bert", "BertForSequenceClassification", with_lora),
        ("distilbert", "DistilBertForQuestionAnswering", None),
        ("vit", "ViTForImageClassification", None),
        ("clip", "CLIPModel", None),
    ],
)
def test_gradients(rows, model_type, name, adapt):
    plain = tiny(model_type, name)
    inputs, plain = inputs_for(plain, labels=True), (adapt or (lambda model: model))(plain).train()
    engine = zoo.init_training(copy.deepcopy(plain), strict=True)
    found, expected = engine(**inputs).loss, plain(**inputs).loss
    engine.backward(found), expected.backward()
    assert_close(found, expected)
    assert_close(gradients(engine.module), gradients(plain))
    assert (rows[-1] == REAL) == (model_type == "bert")
    assert_fused(engine)


@pytest.mark.parametrize(("model_type", "name"), [("bert", "BertForMaskedLM"), ("vit", "ViTForImageClassification")])
def test_gradients_in_bfloat16(model_type, name):
    exact = tiny(model_type, name).bfloat16().float().train()
    inputs = inputs_for(exact, (TOKENS, 4, 7) * 30, labels=True)  # over a few rows, the ratio is mostly chance
    plain = copy.deepcopy(exact)
    engine = zoo.init_training(copy.deepcopy(exact), dtype="bfloat16", strict=True)
    engine.backward(engine(**inputs).loss), exact(**inputs).loss.backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss = plain(**inputs).loss
    loss.backward()
    ours, theirs = (torch.dist(gradients(model), gradients(exact)) for model in (engine.module, plain))
    assert ours <= 1.5 * theirs
    assert_fused(engine)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForQuestionAnswering"])
def test_dropout_stays_fused_and_is_recomputed(name):
    plain, runs = tiny("bert", name, dropout=0.1), []
    for how in ("not", "by zoo", "by transformers"):
        model = copy.deepcopy(plain)
        if how == "by transformers":
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        engine = zoo.init_training(model, strict=True, activation_checkpointing=how == "by zoo")
        torch.manual_seed(1)
        engine.backward(engine(**inputs_for(plain, labels=True)).loss)
        runs.append(gradients(model))
        assert_fused(engine)
    assert_close(runs[1], runs[0])
    assert_close(runs[2], runs[0])


@pytest.mark.parametrize("site", ["attention.self.dropout", "attention.output.dropout", "output.dropout"])
def test_each_dropout_has_its_rate(site):
    plain = tiny("bert", "BertForSequenceClassification", num_hidden_layers=1).train()
    plain.bert.encoder.layer[0].get_submodule(site).p = 0.3
    engine = zoo.init_training(copy.deepcopy(plain), strict=True)
    inputs = {name: x[1:2].repeat(400, 1) for name, x in inputs_for(plain).items()}
    with torch.no_grad():
        ours, theirs = (model(**inputs).logits.std(0).sum() for model in (engine, plain))
    assert 0.85 < ours / theirs < 1.15 and not zoo.report(engine).fallbacks


@pytest.mark.parametrize(
    ("model_type", "name", "stage"),
    [
        ("bert", "BertForMaskedLM", 3),
        *(pytest.param("roberta", "RobertaForTokenClassification", stage, marks=slow) for stage in range(3)),
        pytest.param("vit", "ViTForImageClassification", 3, marks=slow),
    ],
)
def test_zero(ranks, model_type, name, stage):
    def sgd(parameters):
        return torch.optim.SGD(parameters, 0.05)

    def train():
        model = tiny(model_type, name)
        batch = inputs_for(model, (TOKENS, TOKENS, 4, 7), labels=True)
        engine = zoo.init_training(model, zero_stage=stage, optimizer=sgd, gradient_clipping=0.0, strict=True)
        share = {key: x.chunk(2)[engine.dp_rank] for key, x in batch.items()}
        losses = [engine.train_step(share).loss for _ in range(3)]
        assert_fused(engine)
        return losses

    plain, expected = tiny(model_type, name).train(), []
    optimizer = sgd(plain.parameters())
    for _ in range(3):
        (loss := plain(**inputs_for(plain, (TOKENS, TOKENS, 4, 7), labels=True)).loss).backward()
        optimizer.step(), optimizer.zero_grad(), expected.append(loss.item())
    assert ranks(2).run(train) == [pytest.approx(expected, rel=1e-4)] * 2


# ---- Tensor parallelism ----


@pytest.mark.parametrize(
    ("model_type", "name", "by_folder"),
    [
        ("bert", "BertForMaskedLM", True),
        ("clip", "CLIPModel", False),
        *(pytest.param(model_type, None, True, marks=slow) for model_type in ENCODERS),
    ],
)
def test_split_over_ranks(ranks, tmp_path, model_type, name, by_folder):
    plain = tiny(model_type, name).requires_grad_(False)
    plain.save_pretrained(tmp_path / "whole")
    inputs = inputs_for(plain)

    def split():
        model = zoo.init_inference(tmp_path / "whole" if by_folder else tiny(model_type, name), tp_size=2, strict=True)
        assert_same(model(**inputs), tiny(model_type, name)(**inputs), inputs.get("attention_mask"))
        assert_fused(model)
        with pytest.raises(UnsupportedError, match="only some of the heads"):
            model(**inputs, output_attentions=True)
        with pytest.raises(InputError):
            model(**inputs_for(model, seed=torch.distributed.get_rank()))
        model.save_pretrained(tmp_path / "again")
        return {x.out_features for path, x in model.named_modules() if path.endswith(("query", "q_lin", "q_proj"))}

    assert sorted(map(tuple, ranks(2).run(split))) == [(16,), (32,)]  # three heads
    again = type(plain).from_pretrained(tmp_path / "again").state_dict()
    assert all(torch.equal(again[key], x) for key, x in plain.state_dict().items())


def test_there_are_no_rank_shards(tmp_path):
    tiny("bert").save_pretrained(tmp_path / "whole")
    with pytest.raises(UnsupportedError, match="without --tp"):
        convert(tmp_path / "whole", tmp_path / "shards", tp=2)


# ---- Real weights ----

SENTENCES = [TEXT, "A short one.", "The cat sat on the mat, and would not get up."]


@slow
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("google-bert/bert-base-uncased", hf.AutoModelForMaskedLM),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", hf.AutoModelForSequenceClassification),
        ("FacebookAI/roberta-base", hf.AutoModelForMaskedLM),
        ("google/vit-base-patch16-224", hf.AutoModelForImageClassification),
    ],
)
@torch.no_grad()
def test_real_weights(name, auto):
    model = auto.from_pretrained(name, dtype=torch.float32)
    if "vit" in name:
        inputs = {"pixel_values": torch.nn.functional.interpolate(torch.randn(1, 3, 9, 9), 224, mode="bicubic")}
    else:
        inputs = hf.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    expected, mask = model(**inputs).logits, inputs.get("attention_mask")
    assert_same(zoo.init_inference(model, strict=True)(**inputs).logits, expected, mask)
    ours = model.bfloat16()(**inputs).logits
    assert_fused(model)
    theirs, real = zoo.revert(model)(**inputs).logits, mask.bool() if expected.ndim == 3 else slice(None)
    assert (ours - expected)[real].abs().mean() <= 1.5 * (theirs - expected)[real].abs().mean()


@slow
def test_sentence_transformers(rows):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = model.encode(SENTENCES, convert_to_tensor=True)
    zoo.init_inference(model, strict=True)
    assert_close(model.encode(SENTENCES, convert_to_tensor=True), expected)
    assert rows[-1] == sum(map(len, model.tokenizer(SENTENCES).input_ids))
    assert_fused(model)


@slow
def test_colberts_queries_keep_their_masked_positions():
    from sentence_transformers import MultiVectorEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    bert = Transformer("sentence-transformers/all-MiniLM-L6-v2", query_expansion={"strategy": "fixed", "length": 12})
    model = MultiVectorEncoder(modules=[bert, MultiVectorMask()], device="cpu")
    expected = torch.as_tensor(model.encode_query(["A short one."])[0])
    zoo.init_inference(model, strict=True)
    assert_close(torch.as_tensor(model.encode_query(["A short one."])[0]), expected)
    assert_fused(model)


@slow
def test_the_benchmark_reports_its_targets():
    assert run_python("benchmarks/encoders.py", "--small", "--rounds", "1").count("target >=") >= 3

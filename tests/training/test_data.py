"""From data files to tokens, rows and batches."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tests.models import tiny
from zoo.errors import InputError
from zoo.training.data import Plan, choose_seq_len, keeps_documents_apart, load_corpus
from zoo.training.data.corpus import Corpus
from zoo.training.data.rows import Rows, hold_out, pack, split

END = "<|im_end|>"


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(content, name="data.jsonl", tokenizer=tokenizer):
        content = jsonl(*content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_corpus(tmp_path / name, tokenizer)

    return load


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": content} for content, role in zip(contents, roles, strict=False)]}


def learnt(corpus, tokenizer):
    """The text of each run of labelled tokens."""
    runs = itertools.groupby(zip(corpus.tokens.tolist(), corpus.labelled, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for labelled, run in runs if labelled]


RECORDS = [{"text": "Café\u2028au lait"}, {"text": "Two\nlines"}]
SPELLINGS = {
    "plain.jsonl": jsonl(*RECORDS),
    "bom.jsonl": "".join("\ufeff" + jsonl(record) for record in RECORDS),
    "crlf-blank.jsonl": "\r\n" + jsonl(*RECORDS).replace("\n", "\r\n \r\n"),
    "utf16.jsonl": jsonl(*RECORDS).encode("utf-16"),
    "nulls.jsonl": jsonl(*({"id": 1, "messages": None} | record for record in RECORDS)),
    "array.json": json.dumps(RECORDS),
    "indented.jsonl": json.dumps(RECORDS, indent=2),
    "lines.json": jsonl(*RECORDS),
    "misnamed.txt": jsonl(*RECORDS),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_documents(load, tokenizer, name):
    corpus = load(SPELLINGS[name], name)
    assert tokenizer.decode(corpus.tokens) == f"Café\u2028au lait{END}Two\nlines{END}"
    assert (len(corpus.bounds), corpus.tokens.dtype, corpus.digest) == (3, np.int32, load(RECORDS).digest)


def test_plain_text_is_one_document_however_long(load, tokenizer):
    text = "[1] A note.\n\n" + "Some  words, 12 and\nmore. " * 9000
    corpus = load(text.replace("\n", "\r\n").encode("utf-8-sig"), "book.txt")
    assert (corpus.tokens.tolist(), len(corpus.bounds)) == (tokenizer.encode(text + END), 2)


def test_empty_records_are_counted(load):
    plan = Plan(load([{"text": " "}, *RECORDS, {"text": ""}]), None, 0, 4, True, 1, 0)
    assert "split 1 longer than --seq-len 4" in next(plan.describe())
    assert "skipped 2 empty records" in next(plan.describe())


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
def test_a_document_opens_as_a_prompt_does_and_ends_once(load, template):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 0), ("</s>", 1)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    corpus = load([{"text": "a a"}, {"text": "<s>a</s>"}], tokenizer=tokenizer)
    assert corpus.tokens.tolist() == [0] * ("<s>" in template) + [2, 2, 1, 0, 2, 1]


def test_only_completions_carry_loss(load, tokenizer):
    earlier = chat("Hi", "Hello", "Bye", "See you")["messages"]
    records = [{"prompt": "Sky: ", "completion": "blue"}, {"prompt": earlier[:3], "completion": earlier[3:]}]
    assert learnt(load(records), tokenizer) == [f" blue{END}", f"See you{END}"]


def turns(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


OPEN, PROMPT = "<|im_start|>{{ m.role }}\n", "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CLOSED = [f"user{END}", f"assistant{END}"]
TEMPLATES = {
    "its own": (None, CLOSED),
    "no generation prompt": (turns(OPEN + "{{ m.content }}<|im_end|>\n"), CLOSED),
    "a trailer": (turns(OPEN + "{{ m.content | trim }}<|im_end|>\n", "<|endoftext|>"), CLOSED),
    "the last turn differs": (
        turns(OPEN + "{% if loop.last %}[thought]\n\n{% endif %}{{ m.content }}<|im_end|>", PROMPT),
        CLOSED,
    ),
    "no end of turn": (turns("{{ m.role }}: {{ m.content }}\n"), [" user", f" assistant\n{END}"]),
    "markers": (
        turns("{% if m.role == 'user' %}Q:{{ m.content }}.{% else %}{% generation %}A:{{ m.content }}."
              "{% endgeneration %}{% endif %}"),
        ["A:user.", "A:assistant."],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistant_carries_loss(load, tokenizer, monkeypatch, name):
    template, expected = TEMPLATES[name]
    monkeypatch.setattr(tokenizer, "chat_template", template or tokenizer.chat_template)
    record = chat("assistant", "user", "user", "assistant")  # words that a search would find in the wrong place
    corpus = load([record])
    assert learnt(corpus, tokenizer) == expected
    assert tokenizer.decode(corpus.tokens).startswith(tokenizer.apply_chat_template(record["messages"], tokenize=False))
    record["messages"][1]["weight"] = 0
    assert len(learnt(load([record]), tokenizer)) == 1


def test_tool_calls_carry_loss_and_their_results_do_not(load, tokenizer, monkeypatch):
    call = "{% if m.tool_calls %}call {{ m.tool_calls[0].name }}<|endoftext|>"
    template = turns(OPEN + call + "{% else %}{{ m.content }}<|im_end|>{% endif %}", PROMPT)
    monkeypatch.setattr(tokenizer, "chat_template", template)
    record = chat([{"type": "text", "text": "Time?"}], "Noon")
    record["messages"][1:1] = [
        {"role": "assistant", "tool_calls": [{"name": "now"}]},
        {"role": "tool", "content": "12"},
    ]
    assert learnt(load([record]), tokenizer) == ["call now<|endoftext|>", f"Noon{END}"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses.*Roles must alternate"),
        ("{{ messages[0].content }}", "cannot tell.*message 2"),
        ("{{ messages[-1].content | length }} " + turns("{{ m.content }}"), "cannot tell.*message 2"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(load, tokenizer, monkeypatch, template, message):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load([chat("Hi", "Hey")])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON .*column 10"),
        (b'{"text": "caf\xe9"}', "0xe9 in column 14 is not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b"[" * 100000, "not valid JSON"),
        ("words", "not an object"),
        ({"text": 5}, '"text" is 5'),
        ({"Text": "a"}, 'only "Text"'),
        ({"prompt": "a", "completion": None}, r'"completion" \(null\)'),
        ({"prompt": "a", "completion": ["b"]}, '"completion" is .*Write a string'),
        ({"messages": "Hi"}, "list of messages"),
        ({"messages": [{"from": "human"}]}, 'message 1 .*no "role"'),
        ({"messages": [{"role": "bot", "content": "a"}]}, 'unknown role "bot"'),
        (chat("Hi"), "no assistant turn"),
        (chat("Hi", None), '"content" of message 2 is missing'),
        (chat([{"type": "image"}], "A cat"), '"content" of message 1'),
        (chat("Hi", "Hi") | {"tools": "none"}, "list of JSON schemas"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(load, line, message):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    with pytest.raises(InputError, match=f"data.jsonl, line 3: .*{message}"):
        load(b'{"text": "fine"}\n\n' + line + b"\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.json", "[]", "no text to learn from"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"}, 7]', "record 2: the record is 7"),
        ("a.csv", "text\na", "convert it"),
        ("a.txt", "words".encode("utf-16")[:-1], "damaged"),
        ("a.bin", b"words and\0", "0x00"),
    ],
)
def test_a_bad_file_is_refused(load, name, content, message):
    with pytest.raises(InputError, match=message):
        load(content, name)


def numbered(masks):
    """Token i has the id i + 1, so that a batch tells where its tokens came from."""
    labelled, bounds = np.concatenate(masks), np.cumsum([0, *map(len, masks)])
    return Corpus(np.arange(1, len(labelled) + 1, dtype=np.int32), labelled, bounds)


masks = st.lists(st.booleans(), min_size=2, max_size=30).filter(lambda mask: any(mask[1:]))
corpora, seq_lens, seeds = st.lists(masks, min_size=1, max_size=12).map(numbered), st.integers(2, 20), st.integers(0, 9)


@given(corpora, seq_lens, st.booleans(), st.integers(1, 5), seeds)
def test_an_epoch_predicts_every_label_once_from_its_own_document(corpus, seq_len, packing, batch_size, seed):
    rows, seen = Rows(split(corpus, seq_len), seq_len, packing, batch_size, seed), []
    for batch, tokens in itertools.islice(rows.batches(0, 0, 1), rows.steps_per_epoch):
        ids, labels = batch["input_ids"], batch["labels"]
        assert (ids.shape[1] <= seq_len, tokens) == (True, ids.count_nonzero())
        positions = batch["position_ids"] if packing else torch.arange(ids.shape[1]).expand_as(ids)
        assert (labels[positions == 0] == -100).all() and (positions[:, 0] == 0).all()
        continues = (positions[:, 1:] > 0) & (ids[:, 1:] > 0)
        assert (ids.diff()[continues] == 1).all() and (positions.diff()[continues] == 1).all()
        assert not np.isin(ids[:, 1:][continues] - 1, corpus.bounds).any()
        assert packing or torch.equal(batch["attention_mask"].bool(), ids > 0)
        assert torch.equal(labels[labels != -100], ids[labels != -100])
        seen += labels[labels != -100].tolist()
    assert sorted(seen) == sorted(set(corpus.tokens[corpus.labelled]) - set(corpus.bounds + 1))
    assert len(seen) == corpus.labels


@given(st.lists(st.integers(2, 20), min_size=1, max_size=60), seeds)
def test_no_two_packed_rows_would_fit_into_one(lengths, seed):
    filled = np.sort(np.bincount(pack(np.array(lengths), 20, seed), lengths))
    assert filled[-1] <= 20
    assert len(filled) == 1 or filled[0] + filled[1] > 20


def contents(batch):
    return Counter(tuple(row[row > 0].tolist()) for row in batch["input_ids"] if row.any())


@given(corpora, seq_lens, st.booleans(), st.integers(1, 5), st.integers(1, 6), st.integers(0, 30))
def test_ranks_share_the_same_batch_from_any_step(corpus, seq_len, packing, batch_size, ranks, step):
    rows = Rows(split(corpus, seq_len), seq_len, packing, batch_size, 0)
    whole, _ = next(itertools.islice(rows.batches(0, 0, 1), step, None))
    shares = [next(rows.batches(step, rank, ranks))[0] for rank in range(ranks)]
    assert sum(map(contents, shares), Counter()) == contents(whole)
    assert sum((share["labels"] != -100).sum() for share in shares) == (whole["labels"] != -100).sum()
    assert {len(share["labels"]) for share in shares} <= {max(1, len(whole["labels"]) // ranks + n) for n in (0, 1)}
    evaluated = [contents(batch) for rank in range(ranks) for batch in rows.once(batch_size, rank, ranks)]
    assert sum(evaluated, Counter()) == contents(rows.collate(np.arange(len(rows))))


def test_the_order_follows_the_seed_and_the_epoch():
    def order(seed, epoch):
        rows = Rows(split(numbered([[True] * 2] * 6), 2), 2, False, 6, seed)
        return next(rows.batches(epoch, 0, 1))[0]["input_ids"][:, 0].tolist()

    assert order(0, 1) != order(0, 0) != order(1, 0)
    assert order(0, 0) == [9, 7, 3, 5, 1, 11]  # saved runs resume by this order


def test_held_out_documents_are_whole_unless_there_are_too_few():
    train, held = hold_out(split(numbered([[True] * 10] * 10), 4), 0.2, 0)
    assert (len(train.starts), len(held.starts), len(set(held.starts // 10))) == (24, 6, 2)
    assert not set(train.starts // 10) & set(held.starts // 10)
    assert [len(part.starts) for part in hold_out(split(numbered([[True] * 31]), 4), 0.2, 0)] == [8, 2]
    with pytest.raises(InputError, match="nothing to train on"):
        hold_out(split(numbered([[True] * 3]), 4), 0.2, 0)


def test_a_change_of_order_is_explained(load):
    plan = Plan(load(RECORDS), None, 0, 8, True, 2, 0)
    assert replace(plan, eval_corpus=plan.corpus).changes(plan.order()) == []
    for change, reason in [
        ({"corpus": load(RECORDS[::-1])}, "the records in the data file have changed"),
        ({"corpus": replace(plan.corpus, bounds=plan.corpus.bounds * 2)}, "the tokenizer or its chat template"),
        ({"seq_len": 9}, "--seq-len was 8 and is now 9"),
        ({"batch_size": 3}, "--batch-size was 2"),
        ({"seed": 1}, "--seed was 0"),
        ({"eval_fraction": 0.5}, "--eval-fraction was 0"),
        ({"packing": False}, "packing was on"),
    ]:
        (found,) = replace(plan, **change).changes(plan.order())
        assert found.startswith(reason)


def test_the_sequence_length_fits_the_model():
    assert [choose_seq_len(None, c) for c in (hf.GPT2Config(n_positions=64), hf.BloomConfig())] == [64, 1024]
    with pytest.raises(InputError, match="only 64 positions"):
        choose_seq_len(65, hf.GPT2Config(n_positions=64))


@pytest.mark.parametrize(
    ("family", "cache", "apart"), [("llama", False, True), ("llama", True, False), ("bloom", False, False)]
)
def test_a_model_that_attends_across_documents_is_found(family, cache, apart):
    model, corpus = tiny(family), numbered([[True] * 3])
    assert keeps_documents_apart(lambda batches: model(**batches[0], use_cache=cache).loss.item(), corpus, 8) == apart

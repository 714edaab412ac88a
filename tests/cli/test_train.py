import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file
from typer.testing import CliRunner

import zoo
from tests.models import TEXT, VOCAB, tiny
from tests.training.test_indexed import write_indexed
from zoo.cli import app
from zoo.training.checkpoints import list_checkpoints
from zoo.training.data.rows import Rows

WORDS = TEXT.split()
TEXTS = [" ".join(WORDS[start : start + 3 + start % 7]) for start in range(22)]


def save(model, folder):
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(["</s>", "?", *WORDS]))}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    model.save_pretrained(folder)


def write_data(texts):
    with open("data.jsonl", "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def write_config(**config):
    with open("config.json", "w") as file:
        json.dump(config, file)
    return "--config config.json"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tiny(), "model")
    write_data(TEXTS)


def arguments(options):
    return f"train model --data data.jsonl --seq-len 16 --lr 1e-3 {options}".split()


def train(options=""):
    result = CliRunner().invoke(app, arguments(options), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+/\d+  loss (\S+)  lr \S+  [\d,]+ tokens/s", output)]


def evaluations(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  eval loss (\S+)", output)}


@torch.no_grad()
def plain_loss(model, folder):
    """Over the whole data file, one document at a time."""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in TEXTS]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    return pytest.approx(total.item() / sum(ids.numel() - 1 for ids in rows), abs=2e-4)


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("packing", ["--packing", "--no-packing"])
def test_the_reported_losses_are_those_of_plain_transformers(packing):
    output = train(f"{packing} --epochs 5 --batch-size 32 --micro-batch-size 5 --eval-data data.jsonl --eval-every 2")
    found = evaluations(output)
    assert (list(found), "unpacked" in output) == ([0, 2, 4, 5], packing == "--no-packing")
    assert losses(output)[0] == plain_loss(load("model"), "model") == found[0]
    assert plain_loss(load("trained"), "trained") == found[5] < found[0]


def write_megatron_data():
    tokenizer = hf.AutoTokenizer.from_pretrained("model")
    write_indexed("data", [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in TEXTS])


@pytest.mark.parametrize("layout", ["--seq-len 256", "--no-packing"])
def test_megatrons_data_gives_the_losses_of_its_documents(layout):
    write_megatron_data()
    output = train(f"--data data.bin {layout} --batch-size 32 --eval-data data --save-every 0")
    assert losses(output) == [plain_loss(load("model"), "model")] == [evaluations(output)[0]]


def test_a_run_on_megatrons_data_resumes():
    write_megatron_data()
    options = "--data data --batch-size 3 --no-eod-mask-loss --eval-fraction 0.1"
    whole = train(f"{options} --steps 5 --output whole --save-every 0")
    train(f"{options} --steps 2")
    with pytest.raises(zoo.ZooError, match="--eod-mask-loss was False"):
        train(f"{options} --steps 5 --resume --eod-mask-loss")
    assert losses(train(f"{options} --steps 5 --resume")) == losses(whole)[2:] != []


def test_rows_without_loss_are_passed_over():
    write_indexed("data", [[3, 4, *[0] * 29]])  # padded with EOS
    output = train("--data data --batch-size 1 --save-every 0")
    assert (len(losses(output)), output.count("skipped: no token")) == (1, 1)


def test_an_interrupted_run_ends_as_an_uninterrupted_one(monkeypatch):
    save(tiny("gpt2"), "model")  # with dropout
    schedule = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}}
    options = write_config(train_batch_size=4, scheduler=schedule) + " --epochs 3 --save-every 2 --eval-fraction 0.1"
    whole, batches = train(f"{options} --output whole"), Rows.batches

    def interrupted(*arguments):
        yield from (batch for _, batch in zip(range(5), batches(*arguments), strict=False))
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Rows, "batches", interrupted)
        train(f"{options} --resume")
    resumed = train(f"{options} --resume")
    assert losses(resumed) == losses(whole)[4:] != []
    torch.testing.assert_close(
        *(load_file(f"{name}/model.safetensors") for name in ("trained", "whole")), rtol=0, atol=0
    )
    assert [path.name for path in list_checkpoints("trained/checkpoints")] == ["step8", "step9"]
    assert losses(train(f"{options} --resume")) == []  # a finished run only exports again


def test_earlier_work_is_neither_overwritten_nor_resumed_in_another_order():
    train("--steps 2")
    for options, message in [
        ("--steps 3", "holds checkpoints. Pass --resume"),
        ("--steps 3 --output model --resume", "already holds a model"),
        ("--steps 3 --resume --batch-size 4", "--batch-size was 8 and is now 4"),
        ("--steps 3 --resume --lr 0.5", "lr was 0.001 and is now 0.5"),
        ("--steps 1 --resume", "at step 2, and this run ends at 1"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            train(options)
    assert len(losses(train("--steps 3 --resume --micro-batch-size 1 --activation-checkpointing full --keep 1"))) == 1
    write_data(TEXTS[1:])
    with pytest.raises(zoo.ZooError, match="data file have changed"):
        train("--steps 4 --resume")
    assert [path.name for path in list_checkpoints("trained/checkpoints")] == ["step3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data model/config.json", "record 1: the record has only"),
        ("--eval-data absent.txt", "Cannot read absent.txt"),
        ("--data absent.bin", "Cannot read absent.idx"),
        ("--no-eod-mask-loss", "only to Megatron's"),
        ("--seq-len 4096", "only 2048 positions"),
        ("--steps 1 --epochs 1", "Pass one"),
        ("--eval-data data.jsonl --eval-fraction 0.1", "Pass one"),
        ("--eval-fraction 1", "nothing to train on"),
        ("--output data.jsonl/out", "not a folder"),
        ("--dtype int8", "dtype"),
        ("--tp-size 2 --lora-rank 2", "runs alone"),
        ("--device gpu", "--device cannot be"),
    ],
)
def test_mistakes_are_found_before_the_weights_are_read(options, message):
    os.remove("model/model.safetensors")
    with pytest.raises(zoo.ZooError, match=message):
        train(options)
    assert not os.path.exists("trained")


def test_the_decay_is_scheduled_over_the_run_and_multipliers_must_stay():
    def config(multiplier):
        schedule = {"style": "linear", "start": 0, "end": 0.3}
        return write_config(zoo={"lr_multipliers": {"lm_head.*": multiplier}, "weight_decay_schedule": schedule})

    train(f"{config(0)} --steps 3")
    assert torch.equal(load("trained").lm_head.weight, load("model").lm_head.weight)
    with open("trained/checkpoints/step3/zoo-1-index.json") as file:
        settings = dict(json.load(file)["optimizer"]["groups"][0]["settings"]["dict"])
    assert settings["weight_decay"] == pytest.approx(0.2)
    with pytest.raises(zoo.ZooError, match="lr_multipliers was"):
        train(f"{config(2)} --steps 4 --resume")
    with pytest.raises(zoo.ZooError, match="decay schedule was linear and is now None"):
        train(write_config(zoo={"lr_multipliers": {"lm_head.*": 0}}) + " --steps 4 --resume")
    assert len(losses(train(f"{config(0)} --steps 4 --resume"))) == 1


def test_a_quantized_model_is_refused():
    shutil.rmtree("model")
    save(zoo.init_inference(tiny(), quantize="int8", verify=False), "model")
    for options in ("", "--lora-rank 2"):
        with pytest.raises(zoo.ZooError, match="quantized, and cannot be trained"):
            train(options)


def test_the_model_must_suit_the_tokenizer_and_the_task():
    for model, message in [(tiny(vocab_size=9), "only 9 embeddings"), (tiny(auto=hf.AutoModel), "causal language")]:
        save(model, "model")
        with pytest.raises(zoo.ZooError, match=message):
            train()


@pytest.mark.filterwarnings("ignore::zoo.errors.ZooWarning")
@pytest.mark.parametrize(("kind", "packs"), [("persimmon", True), ("mpt", False)])
def test_an_unfused_model_is_packed_only_if_it_keeps_documents_apart(kind, packs):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 32}
    save(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, vocab_size=VOCAB, **sizes)), "model")
    schedule = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2}}
    output = train(write_config(scheduler=schedule) + " --batch-size 4 --eval-data data.jsonl --save-every 0")
    assert ("so it trains unpacked" not in output, os.path.exists("trained/checkpoints")) == (packs, False)
    assert evaluations(output)[0] == plain_loss(load("model"), "model")
    assert float(re.findall(r"lr (\S+)", output)[-1]) > 0  # the schedule lasts as long as the run


def test_lora_exports_an_adapter_for_plain_peft():
    import peft

    found = evaluations(train("--lora-rank 2 --steps 3 --eval-data data.jsonl"))
    assert plain_loss(peft.PeftModel.from_pretrained(load("model"), "trained"), "trained") == found[3] < found[0]


def test_generate_merges_the_adapter():
    import peft

    train("--lora-rank 2 --steps 3 --lr 0.05")
    tokenizer = hf.AutoTokenizer.from_pretrained("trained")
    inputs = {"input_ids": tokenizer(TEXTS[0], return_tensors="pt").input_ids, "max_new_tokens": 40}
    ids = peft.PeftModel.from_pretrained(load("model"), "trained").generate(**inputs)[0, len(TEXTS[0].split()) :]

    def generate(folder):
        command = ["generate", folder, TEXTS[0], "--max-new-tokens", "40"]
        return CliRunner().invoke(app, command, catch_exceptions=False).stdout

    assert generate("trained") == tokenizer.decode(ids, skip_special_tokens=True) + "\n" != generate("model")
    os.rename("model", "moved")
    with open("model", "w"), pytest.raises(zoo.ZooError, match="adapter for 'model'"):  # a file, so no hub is asked
        generate("trained")


def test_monitors_get_what_is_printed_once_each_across_a_resume():
    config = write_config(csv_monitor={"enabled": True, "output_path": "logs", "job_name": "run"})
    options = f"{config} --batch-size 2 --save-every 2 --keep 9 --eval-every 2 --eval-data data.jsonl --steps 4"
    printed = train(options)

    def column(name):
        with open(f"logs/run/Train_Samples_{name}.csv") as file:
            return [float(line.split(",")[1]) for line in list(file)[1:]]

    def check():
        assert column("train_loss") == pytest.approx(losses(printed), abs=1e-4)
        assert column("eval_loss") == pytest.approx(list(evaluations(printed).values()), abs=1e-4)

    check()
    shutil.rmtree("trained/checkpoints/step4")
    train(f"{options} --resume")
    check()


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"━.*2/2.*loss \d.*tokens/s", train("--steps 2"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "--tp-size 2", "--pp-size 2"])
def test_two_ranks_train_as_one_does_and_resume_on_one(layout):
    options = "--batch-size 3 --steps 7 --save-every 2 --keep 9 --eval-fraction 0.05"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "zoo", *arguments(f"{options} {layout}")]
    two = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert two.returncode == 0, two.stderr
    one = train(f"{options} --output one")
    assert losses(two.stdout) == pytest.approx(losses(one), abs=2e-4)
    assert evaluations(two.stdout) == pytest.approx(evaluations(one), abs=2e-4)
    for path in list_checkpoints("trained/checkpoints")[1:]:
        shutil.rmtree(path)
    assert losses(train(f"{options} --resume")) == pytest.approx(losses(one)[2:], abs=2e-4)

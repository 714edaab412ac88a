import re
import subprocess
import sys

import pytest
import transformers as hf
from typer.testing import CliRunner

import zoo
from tests.models import tiny
from zoo.cli import app, doctor
from zoo.ops.cpu import CpuBackend


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny(vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder, model, tokenizer


def run(*arguments, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_generate_applies_the_chat_template(chat_model):
    folder, model, tokenizer = chat_model

    def answer(text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        return tokenizer.decode(model.generate(ids, max_new_tokens=9)[0, -9:], skip_special_tokens=True) + "\n"

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    templated = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert run("generate", folder, "Hi", "--max-new-tokens", 9, "--system", "Be brief.") == answer(templated)
    assert run("generate", folder, "-", "--max-new-tokens", 9, "--no-chat", input="Hi") == answer("Hi")


@pytest.mark.slow
def test_generate_offloads(chat_model):
    arguments = "generate", chat_model[0], "Hi", "--max-new-tokens", 4, "--no-chat"
    assert run(*arguments, "--offload", "disk") == run(*arguments)


def test_generate_quantizes(chat_model):
    folder, _, tokenizer = chat_model
    ids = zoo.init_inference(folder, quantize="int4").generate(**tokenizer("Hi", return_tensors="pt"), max_new_tokens=9)
    arguments = "generate", folder, "Hi", "--max-new-tokens", 9, "--no-chat"
    assert run(*arguments, "--quantize", "int4") == tokenizer.decode(ids[0, -9:]) + "\n" != run(*arguments)


def test_generate_samples_repeatably(chat_model):
    a, b, c = (run("generate", chat_model[0], "Hi", "--top-p", 0.9, "--seed", seed) for seed in (1, 1, 2))
    assert a == b != c


def test_generate_needs_a_tokenizer_and_a_language_model(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    with pytest.raises(zoo.ZooError, match="tokenizer"):
        run("generate", tmp_path, "Hi")
    tiny().save_pretrained(tmp_path)
    with pytest.raises(zoo.ZooError, match="has no tokenizer files"):
        run("generate", tmp_path, "Hi")
    tiny("gpt2", hf.AutoModel).save_pretrained(tmp_path)
    with pytest.raises(zoo.ZooError, match="cannot generate"):
        run("generate", tmp_path, "Hi")


def test_doctor(monkeypatch):
    monkeypatch.setitem(doctor.OPTIONAL, "not-there", "this test")
    shown = run("doctor")
    assert re.search(r"cpu back end.*\n +self-test +passed", shown)
    assert re.search(r"(?s)accelerate \d.*tensorboard \d.*wandb \d.*comet-ml \d.*not-there \(not installed\)", shown)
    monkeypatch.setattr(CpuBackend, "attention", lambda self, query, *rest: query)
    result = CliRunner().invoke(app, ["doctor"])
    assert (result.exit_code, "FAILED" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [(f"--seed {2**64}", "64 bits"), ("--device gpu", "Use cpu or cuda"), ("--tp-size 2 --dtype int8", "dtype")],
)
def test_generate_checks_its_options_before_the_model(options, complaint):
    with pytest.raises(zoo.ZooError, match=complaint):
        run("generate", "./no-such-model", "Hi", *options.split())


HELP = """
import sys
from zoo.cli import app
for command in ("", "generate", "train", "plan", "convert", "bench", "doctor"):
    app([*command.split(), "--help"], prog_name="zoo", standalone_mode=False)
app(["--version"], standalone_mode=False)
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def test_help_imports_neither_torch_nor_transformers():
    result = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Usage: zoo") == 7
    assert "--activation-checkpointing" in result.stdout
    assert result.stdout.endswith(f"zoo {zoo.__version__}\n")


def test_an_error_is_one_line(tmp_path):
    result = subprocess.run([sys.executable, "-m", "zoo", "generate", tmp_path, "Hi"], capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(r"zoo: There is no .*config.json.*\n", result.stderr)


@pytest.mark.slow
def test_generate_on_two_ranks_prints_one_answer(chat_model):
    arguments = ["generate", chat_model[0], "-", "--max-new-tokens", 9, "--temperature", 0.9, "--seed", 1]
    expected = run(*arguments, input="Hi")
    assert run(*arguments, "--tp", 2, input="Hi") == expected
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m", "zoo"]
    options = {"input": "Hi", "capture_output": True, "text": True, "timeout": 200}
    result = subprocess.run([*torchrun, *map(str, arguments), "--tp", "2"], **options)
    assert result.stdout == expected, result.stderr

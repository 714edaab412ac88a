"""What the manual shows, runs."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf
import typer.main
from typer.testing import CliRunner

import zoo
from tests import support_table
from tests.training.runs import steady
from zoo.cli import app
from zoo.ops.cpu import bandwidth
from zoo.training.config import read_settings

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
DOCUMENTS = [*MANUAL, ROOT / "CONTRIBUTING.md", *NOTEBOOKS]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def name_of(path):
    return path.name


def cells_of(notebook, kind):
    return [cell for cell in json.loads(notebook.read_text("utf-8"))["cells"] if cell["cell_type"] == kind]


def prose_of(path):
    if path.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in cells_of(path, "markdown"))
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def links_of(path):
    """Each as the file that it leads to, and its anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(path))
    return [((path.parent / (target or path.name)).resolve(), anchor) for target, anchor in found]


def blocks_of(page):
    """Each fenced block's language and text."""
    text = page.read_text("utf-8").replace("```bash", "```sh")
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def samples_of(page, language):
    return [text for found, text in blocks_of(page) if found == language]


def all_samples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in MANUAL
        for number, text in enumerate(samples_of(page, language), 1)
    ]


def commands_of(page):
    """The arguments of each `zoo` command in the page's shell samples, and whether a launcher runs it."""
    lines = re.findall(r"^(torchrun .* -m )?zoo ([^|>\n]*)", "".join(samples_of(page, "sh")), re.MULTILINE)
    return [(shlex.split(arguments, comments=True), bool(launcher)) for launcher, arguments in lines]


WITH_COMMANDS = [page for page in MANUAL if commands_of(page)]


def run_python(*arguments, folder=ROOT):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "ZooWarning" not in result.stderr
    return result.stdout


@pytest.mark.parametrize("path", DOCUMENTS, ids=name_of)
def test_links_lead_somewhere(path):
    for target, anchor in links_of(path):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_every_page_is_at_most_two_links_from_the_readme():
    spine = {target for target, _ in links_of(README) if target in DOCUMENTS}
    details = {target for page in spine for target, _ in links_of(page)}
    assert set(DOCUMENTS) - {README} - spine - details == set()


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_no_sample_escapes_the_tests_by_its_language(page):
    assert {language for language, _ in blocks_of(page)} <= {"python", "sh", "json", "jsonl", "diff", "text", ""}


def test_the_support_table_is_that_of_the_policies():
    assert support_table.TABLE.search(support_table.PAGE.read_text())[0] == support_table.table(), "run `make format`"


@pytest.mark.parametrize("text", all_samples("json"))
def test_config_samples_load(text):
    read_settings(json.loads(text), {"total_steps": 1000}, 2)


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=name_of)
def test_command_samples_parse(page):
    commands = typer.main.get_command(app).commands
    for (name, *arguments), _ in commands_of(page):
        commands[name].make_context(name, arguments)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_notebooks_are_saved_with_a_plot_and_no_noise(path):
    cells = cells_of(path, "code")
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    assert_presentable(cells)


def assert_presentable(cells):
    outputs = [output for cell in cells for output in cell["outputs"]]
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert kinds & {"image/png", "image/svg+xml"}
    assert not [kind for kind in kinds if "widget" in kind]
    assert not [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"]
    texts = ["".join(output.get("text") or output["data"].get("text/plain", "")) for output in outputs]
    assert not re.findall(r"/(?:tmp|home|root|work|Users)/\S+", "\n".join(texts))


@pytest.mark.slow
@pytest.mark.parametrize("code", all_samples("python"))
def test_code_samples(code, tmp_path):
    run_python("-c", code, folder=tmp_path)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """A working folder with all that the commands name. A folder goes before the hub, so the models can be tiny."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bandwidth, "SIZE", 4 << 20)
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    for name in (SMOL, "openai-community/gpt2"):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    zoo.init_training(SMOL).save_checkpoint("runs/checkpoints")
    shutil.copytree(ROOT / "tests" / "convert" / "samples" / "megatron" / "gpt2", "runs/megatron")

    llama_8b = hf.LlamaConfig(num_key_value_heads=8, vocab_size=128256, intermediate_size=14336)
    for name in ("meta-llama/Llama-3.1-8B", "."):
        llama_8b.save_pretrained(name)
    Path("chats.jsonl").write_text(10 * samples_of(ROOT / "docs" / "train-command.md", "jsonl")[0])


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=name_of)
def test_command_samples_run(page, stand_ins):
    """Those that need a launcher, a disk to time or a run of DeepSpeed are only parsed."""
    for arguments, is_launched in commands_of(page):
        if not is_launched and not {"--disk", "runs/zero3"} & set(arguments):
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_notebooks_run(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=str(tmp_path), timeout=300)
    assert_presentable([cell for cell in notebook.cells if cell.cell_type == "code"])


@pytest.mark.slow
def test_the_benchmark_reports_every_target():
    """Whether they are met is for a quiet machine to say."""
    output = run_python("benchmarks/inference.py", "distilbert/distilgpt2", "--rounds", "1")
    assert len(re.findall(r"target [<>]=", output)) == 9


@pytest.mark.slow
def test_the_training_benchmark_reports_every_target(tmp_path):
    steady().save_pretrained(tmp_path)
    output = run_python("benchmarks/training.py", tmp_path, "--rounds", "1", "--tokens", "8")
    assert len(re.findall(r"target [<>]=", output)) == 14


@pytest.mark.slow
def test_the_diffusion_benchmark_reports_its_targets():
    arguments = "benchmarks/diffusion.py", "--only", "vae", "--small", "--latents", "8", "--rounds", "1"
    assert len(re.findall(r"target [<>]=", run_python(*arguments))) == 2

"""What the manual shows, runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support_table
from tests.training.runs import steady

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "ZooWarning" not in result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text()
        headings = [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in headings


def test_the_support_table_is_that_of_the_policies():
    assert support_table.TABLE.search(support_table.PAGE.read_text())[0] == support_table.table(), "run `make format`"


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_code_samples(code):
    run_python("-c", code)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path):
    import nbclient
    import nbformat

    notebook = nbclient.NotebookClient(nbformat.read(path, as_version=4), timeout=300).execute()
    assert "Container" in str([cell.get("outputs") for cell in notebook.cells])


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

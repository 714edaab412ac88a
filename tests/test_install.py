"""Installs the project as users do, into a folder that comes first on the path."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import torch, transformers as hf, zoo
sizes = dict(n_embd=16, n_head=2, n_layer=1, vocab_size=50, bos_token_id=1, eos_token_id=None, initializer_range=0.5)
model, ids = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)).eval(), torch.tensor([[3, 4]])
expected = model.generate(ids, max_new_tokens=5)
assert torch.equal(zoo.init_inference(model, strict=True).generate(ids, max_new_tokens=5), expected)
assert not zoo.report(model).fallbacks
print(zoo.__file__, zoo.report(model).backend)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def pip(*arguments, **options):
    return run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-cache-dir", **options)


def use(folder, **environment):
    """Runs the script on the copy in `folder`, and returns its back end and warnings."""
    path = os.pathsep.join([str(folder), *site.getsitepackages()])  # -S leaves the editable install out
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""} | environment
    result = run(sys.executable, "-S", "-c", SCRIPT, cwd=folder, env=environment)
    location, backend = result.stdout.split()
    assert Path(location).is_relative_to(folder)
    return backend, result.stderr


def test_with_no_compiler(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "uname").symlink_to(shutil.which("uname"))
    bare = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX", "CUDA_HOME")}
    # CMake looks in the system's folders too, whatever the PATH.
    bare |= {"PATH": str(tools), "CXX": str(tools / "no-such-compiler")}
    pip("install", ROOT, "--target", tmp_path / "site", env=bare)
    assert not list(tmp_path.glob("site/**/*.so"))
    backend, warnings = use(tmp_path / "site", PATH=str(tools))
    assert backend == "reference"
    assert "without a C++ compiler" in warnings


@pytest.mark.slow
def test_from_a_wheel(tmp_path):
    pip("wheel", ROOT, "--wheel-dir", tmp_path)
    pip("install", next(tmp_path.glob("zoo_engine-*-py3-none-*.whl")), "--target", tmp_path / "site")
    assert use(tmp_path / "site")[0] == "cpu"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_with_clang(tmp_path):
    pip("install", ROOT, "--target", tmp_path, env=os.environ | {"CXX": "clang++"})
    assert use(tmp_path)[0] == "cpu"


@pytest.mark.slow
def test_from_a_git_url(tmp_path):
    pip("install", f"git+{ROOT.as_uri()}", "--target", tmp_path / "site")
    assert use(tmp_path / "site")[0] == "cpu"

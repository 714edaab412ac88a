"""Installs the project as users do, and uses it outside the checkout, with none of the extras on the path."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
SCRIPT = """
import copy, torch, transformers as hf, zoo, zoo.deepspeed
from importlib.util import find_spec
from zoo import *
assert not any(map(find_spec, ["accelerate", "comet_ml", "deepspeed", "diffusers", "peft", "tensorboard", "wandb"]))

sizes = dict(n_embd=16, n_head=2, n_layer=1, vocab_size=50, bos_token_id=1, eos_token_id=None, initializer_range=0.5)
config = hf.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
plain, ids = hf.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 4, 9, 7]])
model = init_inference(copy.deepcopy(plain), strict=True)
assert torch.equal(model.generate(ids, max_new_tokens=5), plain.generate(ids, max_new_tokens=5))

engine = init_training(copy.deepcopy(plain), optimizer=lambda weights: torch.optim.SGD(weights, 0.1))
optimizer = torch.optim.SGD(plain.parameters(), 0.1)
for _ in range(3):
    (loss := plain(ids, labels=ids).loss).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    optimizer.step(), optimizer.zero_grad()
    assert abs(engine.train_step({"input_ids": ids, "labels": ids}).loss - loss.item()) < 1e-4

for found in (report(model), report(engine)):
    assert found.fused and not found.fallbacks and found.backend == report(model).backend, found
print(zoo.__file__, found.backend)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def pip(*arguments, **options):
    return run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-cache-dir", **options)


def build(folder, *what):
    """With neither --sdist nor --wheel, it makes the archive, and the wheel from that."""
    run(sys.executable, "-m", "build", ROOT, "--outdir", folder, *what)


def link_dependencies(folder):
    """Links the distributions that zoo requires without any extra, and those that they require in turn."""
    folder.mkdir()
    waiting = [(line, "") for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]]
    seen = set()
    while waiting:
        line, parents_extra = waiting.pop()
        needed = Requirement(line)
        if needed.marker and not needed.marker.evaluate({"extra": parents_extra}):
            continue
        found = metadata.distribution(needed.name)
        extras = {(canonicalize_name(needed.name), extra) for extra in ("", *needed.extras)} - seen
        seen |= extras
        waiting += [(line, extra) for _, extra in extras for line in found.requires or ()]
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"} if extras else ():
            if not (folder / name).exists():
                (folder / name).symlink_to(found.locate_file(name))


def use(folder, **environment):
    """Runs the script and the `zoo` command of the copy in `folder`, and returns the script's back end and warnings."""
    link_dependencies(core := folder / "core")
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{core}", "CUDA_VISIBLE_DEVICES": ""} | environment
    python = sys.executable, "-S"  # which leaves out the editable install, and all extras
    result = run(*python, "-c", SCRIPT, cwd=folder, env=environment)
    location, backend = result.stdout.splitlines()[-1].split()  # transformers prints that W&B is offline
    assert Path(location).is_relative_to(folder)
    if backend == "cpu":  # an install with kernels is a slow test anyway
        assert "cpu back end" in run(*python, folder / "bin" / "zoo", "doctor", cwd=folder, env=environment).stdout
    assert "generate" in run(*python, folder / "bin" / "zoo", "--help", cwd=folder, env=environment).stdout
    return backend, result.stderr


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("archive"), "--sdist", "--no-isolation")
    return next(folder.glob("zoo_engine-*.tar.gz"))


def test_the_archive_holds_the_sources_and_nothing_else(archive):
    with tarfile.open(archive) as opened:
        held = {Path(*Path(member.name).parts[1:]) for member in opened if member.isfile()}
    files = {"CMakeLists.txt", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    assert {path.parts[0] for path in held} == files | {"csrc", "docs", "zoo"}
    sources = {path.relative_to(ROOT) for name in ("csrc", "zoo") for path in (ROOT / name).rglob("*.*")}
    assert {path for path in held if path.parts[0] in ("csrc", "zoo")} == {
        path for path in sources if "__pycache__" not in path.parts
    }


def test_with_no_compiler(archive, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "uname").symlink_to(shutil.which("uname"))
    bare = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX", "CUDA_HOME")}
    # CMake looks in the system's folders too, whatever the PATH.
    bare |= {"PATH": str(tools), "CXX": str(tools / "no-such-compiler")}
    pip("install", archive, "--target", tmp_path / "site", env=bare)
    assert not list(tmp_path.glob("site/**/*.so"))
    backend, warnings = use(tmp_path / "site", PATH=str(tools))
    assert backend == "reference"
    assert "without a C++ compiler" in warnings


@pytest.mark.slow
def test_from_a_wheel_built_from_the_archive(tmp_path):
    build(tmp_path)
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

"""`import zoo` is lazy. Only a new interpreter shows that, so each script checks several things."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import zoo

ROOT = Path(__file__).parents[1]


def run(script):
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


def test_a_bare_import_loads_no_library():
    run("""
import sys, zoo
assert issubclass(zoo.errors.InputError, zoo.ZooError) and {*zoo.__all__, "deepspeed", "policies"} <= set(dir(zoo))
assert not any(hasattr(zoo, name) for name in ("init_infrence", "__main__", "__wrapped__", "a.b", ""))
assert not {"numpy", "torch", "transformers"} & sys.modules.keys()
""")


def test_a_late_first_use_from_many_threads_leaves_the_script_alone():
    run("""
import gc, pickle, random, sys, weakref
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
import torch.distributed as dist
import zoo
assert "transformers" not in sys.modules
dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
group, seeded = weakref.ref(dist.group.WORLD), random.getstate()

names = ["training.engine.Engine", "policies.LlamaPolicy", "inject.report.Report", "init_inference", "launch", "revert"]
with ThreadPoolExecutor(len(names)) as pool:
    found = list(pool.map(lambda name: attrgetter(name)(zoo), names))
assert pickle.loads(pickle.dumps(found)) == found
assert random.getstate() == seeded
dist.destroy_process_group()
gc.collect()
assert group() is None  # or its threads would outlive the interpreter, which can abort it
""")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Trainer", "profile", "report", "register_policy", "deepspeed", "checkpoint"])
def test_each_name_can_come_first(name):
    run(f"import zoo; zoo.{name}")


@pytest.mark.slow
def test_a_class_may_be_patched_before_the_first_use():
    run("""
import transformers, zoo
forward = transformers.LlamaModel.forward
transformers.LlamaModel.forward = lambda *args, **kwargs: forward(*args, **kwargs)
zoo.init_inference
""")


def test_each_export_is_what_type_checkers_are_told():
    source = Path(zoo.__file__).read_text()
    for name in zoo.__all__:
        assert re.search(rf"from {zoo._HOMES.get(name, 'zoo.errors')} import (\w+, )*{name}\b", source)
        assert getattr(zoo, name).__name__ == name
    assert zoo.deepspeed is sys.modules["zoo.deepspeed"]


def test_the_version_is_the_distributions():
    assert zoo.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

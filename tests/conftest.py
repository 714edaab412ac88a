import os
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

from zoo.ops.cpu import library

settings.register_profile(
    "zoo", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("zoo")
pytest.register_assert_rewrite("tests.models", "tests.ops.kernel_cases")
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--kernels", type=Path, help="load the CPU kernels from this build folder")
    parser.addoption("--sanitize", action="store_true", help="build the executor's kernels with the sanitizers")
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a real GPU")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if folder := config.getoption("--kernels"):
        library.library_path = lambda isa: next(folder.resolve().glob(f"libzoo_cpu_{isa}.so"), None)


def pytest_generate_tests(metafunc):
    if {"isa", "target"} & set(metafunc.fixturenames):
        assert "portable" in library.usable_isas(), "the CPU kernels were not built"
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", library.usable_isas())
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", ["reference", *library.usable_isas()], indirect=True)


@pytest.fixture
def target(request, monkeypatch):
    """Runs a test on each back end and instruction set, and gives the back end's name."""
    if request.param == "reference":
        monkeypatch.setenv("ZOO_BACKEND", "reference")
        return "reference"
    monkeypatch.setenv("ZOO_CPU_ISA", request.param)
    return "cpu"


@pytest.fixture(autouse=True)
def same_start():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)

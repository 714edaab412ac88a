import os
import resource
from types import SimpleNamespace

import psutil
import pytest
import torch

import zoo
from tests.models import fuse, prompt, tiny
from tests.training.runs import batches, steady
from zoo.errors import InputError, OutOfMemoryError, UnsupportedError
from zoo.observe import cap, memory

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_limits(monkeypatch):
    monkeypatch.setattr(cap, "_limits", {})


@pytest.mark.parametrize(
    ("value", "parsed"),
    [("12GB", 12 * 10**9), (" 1.5 gib", 3 << 29), (5e8, 5 * 10**8), ("5e8", 5 * 10**8), ("0.8", 0.8), (1, 1.0)],
)
def test_sizes_and_shares(value, parsed):
    assert (found := cap.parse_limit(value)) == parsed and type(found) is type(parsed)


@pytest.mark.parametrize("value", [0, -1, 12, True, "", "12 apples", "1.2.3GB", "1e999GB", float("nan"), [1]])
def test_other_values_are_refused(value):
    with pytest.raises(InputError, match=r"zoo\.memory_limit is"):
        cap.parse_limit(value)


def test_caps_that_cannot_work_are_refused(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(OutOfMemoryError, match="leaves no room"):
        cap.apply(CPU, "10MB")
    with pytest.raises(UnsupportedError, match="only on CUDA"):
        cap.apply(torch.device("mps"), "10GB")
    monkeypatch.setenv(cap.VARIABLE, "much")
    with pytest.raises(InputError, match="ZOO_MEMORY_LIMIT is 'much'"):
        zoo.init_inference(tiny())
    assert resource.getrlimit(resource.RLIMIT_DATA) == before and cap.room(CPU) is None


def _exceed():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    os.environ[cap.VARIABLE] = str(psutil.Process().memory_info().data + (400 << 20))
    try:
        model, engine = fuse(tiny(vocab_size=50_000)), zoo.init_training(steady(), zero_stage=0, verify=False)
        assert memory.available_bytes(CPU) <= 400 << 20
        with pytest.raises(MemoryError, match="memory cap of"):
            model(prompt(8, 500))  # 800 MB of logits
        with pytest.raises(MemoryError, match="under this process's memory cap"):
            memory.require_memory(500 << 20, CPU, "A cache", "")
        with pytest.raises(zoo.ZooError, match="memory cap of"):
            engine.train_step(next(batches(1)), lambda model, batch: model(**batch).loss + torch.ones(1 << 28).sum())
        return model(prompt(1, 4)).logits.isfinite().all() and not engine.train_step(next(batches(1))).skipped
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        cap._limits.clear()


def test_exceeding_the_cap_raises_and_the_process_goes_on(ranks):
    assert all(ranks(2).run(_exceed))


def test_a_gpu_gets_torchs_fraction(monkeypatch):
    fractions, gpu = [], torch.device("cuda", 1)
    card = SimpleNamespace(mem_get_info=lambda device: (0, 80e9), memory_allocated=lambda device: 10**9)
    card.set_per_process_memory_fraction = lambda *args: fractions.append(args)
    for name, function in vars(card).items():
        monkeypatch.setattr(torch.cuda, name, function)

    @cap.explained
    def fail(error):
        raise error

    with pytest.raises(torch.OutOfMemoryError, match=r"^full$"):
        fail(torch.OutOfMemoryError("full"))
    cap.apply(gpu, "20GB")
    assert fractions == [(0.25, gpu)] and cap.room(gpu) == 19 * 10**9
    for kind in (MemoryError, torch.OutOfMemoryError):
        with pytest.raises(kind, match=r"cap of 20\.00 GB on cuda:1"):
            fail(torch.OutOfMemoryError("full"))
    with pytest.raises(RuntimeError, match=r"^other$"):
        fail(RuntimeError("other"))


def test_the_configs_cap_outlasts_generate(monkeypatch):
    sizes = []
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: sizes.append(limits[0]))
    monkeypatch.setenv(cap.VARIABLE, "2TB")
    engine = zoo.init_training(steady(), {"zoo": {"memory_limit": "1TB"}})
    engine.generate(prompt(1, 4), max_new_tokens=2)
    assert sizes == [10**12]

"""Saving and resuming. The other checkpoint tests import `Run` from here."""

import copy
import json
import random
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler

from zoo.errors import InputError
from zoo.parallel import join_world
from zoo.training.checkpoints import Checkpointer, list_checkpoints

pytestmark = pytest.mark.timeout(240)
SAMPLE = Path(__file__).parent / "samples" / "version1"


class Net(nn.Module):
    """Has tied, frozen and unused parameters, buffers, and rows that leave uneven and empty shards."""

    def __init__(self, width=4, tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7, bias=False)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.gate, self.unused = nn.Linear(width, 1), nn.Linear(2, 2)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("scratch", torch.rand(2), persistent=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        self.calls += 1
        hidden = self.frozen(self.embed(ids))
        return self.head(hidden * self.gate(hidden)).square().mean()


def adamw(model):
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": n / 10} for n in (1, 2)]
    return torch.optim.AdamW(groups, lr=0.01)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def adafactor(model):
    """Its state has other shapes than its parameters."""
    return torch.optim.Adafactor(model.parameters())


def steps(optimizer):
    return lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


class Run:
    """A small training job. Every rank sees the same batches, so the world size does not change the result."""

    def __init__(self, seed=0, shard=0, optimizer=adamw, scheduler=steps, keep=None, model=Net, offload=False):
        torch.manual_seed(seed)
        self.world, self.model = join_world(), model()
        if shard:
            policy = CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy()
            fully_shard(self.model, mesh=self.world.mesh(shard), reshard_after_forward=True, offload_policy=policy)
        self.optimizer = optimizer(self.model)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**seed)
        self.checkpointer = Checkpointer(self.model, self.optimizer, self.scheduler, self.scaler, self.world, keep)

    def train(self, count):
        for _ in range(count):
            self.model((torch.arange(5) + self.model.calls) % 7).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step()
        return self

    def save(self, folder, tag="a", state=None, asynchronous=False):
        return self.checkpointer.save(folder, tag, {"global_step": int(self.model.calls)}, state, asynchronous)

    def load(self, folder, tag=None):
        return self.checkpointer.load(folder, tag)

    def values(self):
        """A copy of all that a checkpoint restores, unsharded."""

        def full(state):
            return {k: (v.full_tensor() if isinstance(v, DTensor) else v).clone() for k, v in state.items()}

        packed = self.optimizer.state_dict()
        tensors = [full(self.model.state_dict()), {n: full(state) for n, state in sorted(packed["state"].items())}]
        plain = [packed["param_groups"], self.scheduler and self.scheduler.state_dict(), self.scaler.state_dict()]
        return tensors, copy.deepcopy(plain)


def assert_same(actual, expected, tolerance=0):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=tolerance)
    assert actual[1] == expected[1]


def draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


def seed_all(torch_seed, other_seed):
    torch.manual_seed(torch_seed)
    random.seed(other_seed)
    np.random.seed(other_seed)


def cyclic(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)


def chained(optimizer):
    parts = [lr_scheduler.LambdaLR(optimizer, lambda step: step + 1), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (adamw, steps),
        (adamw, chained),
        (sgd, cyclic),
        (adafactor, None),
        (lambda model: torch.optim.NAdam(model.parameters(), lr=torch.tensor(0.01)), None),
    ],
)
def test_a_resumed_run_goes_on_exactly(tmp_path, optimizer, scheduler, asynchronous):
    first = Run(0, optimizer=optimizer, scheduler=scheduler).train(2)
    assert first.save(tmp_path, state={"epoch": 3}, asynchronous=asynchronous) == tmp_path / "a"
    expected = draw()
    first.train(3)
    second = Run(1, optimizer=optimizer, scheduler=scheduler)
    scratch = second.model.scratch.clone()
    assert second.load(tmp_path) == ({"global_step": 2}, {"epoch": 3})
    assert draw() == expected
    assert_same(second.train(3).values(), first.values())
    assert second.model.head.weight is second.model.embed.weight
    assert torch.equal(second.model.scratch, scratch)


def test_a_checkpoint_from_before_the_first_step_empties_the_optimizer(tmp_path):
    run = Run()
    before = run.values()
    run.save(tmp_path)
    run.train(2).load(tmp_path / "a")
    assert_same(run.values(), before)
    assert not run.optimizer.state


def test_a_scheduler_that_sets_rates_on_load_has_the_last_word(tmp_path):
    class Setting(lr_scheduler.LinearLR):
        def load_state_dict(self, state):
            self.optimizer.param_groups[0]["lr"] = 7

    Run(scheduler=Setting).save(tmp_path)
    run = Run(scheduler=Setting)
    run.load(tmp_path)
    assert run.optimizer.param_groups[0]["lr"] == 7


def save_on_ranks(folder, shard, optimizer=adamw, offload=False, asynchronous=False):
    run = Run(0, shard, optimizer, offload=offload).train(2)
    values = run.values()
    run.save(folder, state=run.world.rank, asynchronous=asynchronous)
    run.train(2).checkpointer.wait()
    return values, run.values()


def load_on_ranks(folder, shard, optimizer=adamw, offload=False):
    run = Run(1, shard, optimizer, offload=offload)
    _, state = run.load(folder)
    return run.values(), run.train(2).values(), state


def on(ranks, size, fn, *args):
    return ranks(size).run(fn, *args) if size > 1 else [fn(*args)]


@pytest.mark.parametrize(
    ("size", "shard", "options"),
    [(1, 0, ()), (2, 2, ()), (2, 0, (sgd,)), (2, 1, ()), (3, 3, (sgd, True, True))],
    ids=["one", "sharded", "plain", "replicated-mesh", "offloaded-asynchronous"],
)
def test_resumes_at_any_size_sharded_or_plain(ranks, tmp_path, size, shard, options):
    saved, later = on(ranks, size, save_on_ranks, tmp_path, shard, *options)[0]
    for new_size, new_shard in [(1, 0), (2, 2), (3, 3), (3, 0)]:
        results = on(ranks, new_size, load_on_ranks, tmp_path, new_shard, *options[:2])
        for rank, (loaded, resumed, state) in enumerate(results):
            assert_same(loaded, saved)
            assert_same(resumed, later, 1e-5)
            assert state == (rank if new_size == size else 0)

    # Each value is stored once, in files that the safetensors library reads.
    files = [load_file(path) for path in (tmp_path / "a").glob("*.safetensors")]
    stored = sum(tensor.numel() for file in files for name, tensor in file.items() if name.startswith("model/"))
    assert stored == sum(parameter.numel() for parameter in Net().parameters()) + 1


@pytest.mark.slow
def test_resumes_from_and_to_a_hybrid_mesh(ranks, tmp_path):
    saved, later = ranks(4).run(save_on_ranks, tmp_path, 2)[0]
    for loaded, resumed, _ in [*ranks(4).run(load_on_ranks, tmp_path, 2), *ranks(3).run(load_on_ranks, tmp_path, 3)]:
        assert_same(loaded, saved)
        assert_same(resumed, later, 1e-5)


def test_factored_state_moves_between_plain_and_sharded(ranks, tmp_path):
    def there_and_back():
        run = Run(1, 2, adafactor)
        run.load(tmp_path)
        run.save(tmp_path, "b")
        return run.values()

    first, second = Run(0, 0, adafactor).train(2), Run(2, 0, adafactor)
    first.save(tmp_path)
    assert_same(ranks(2).run(there_and_back)[1], first.values())
    second.load(tmp_path, "b")
    assert_same(second.values(), first.values())


def save_streams(folder):
    run = Run()
    seed_all(run.world.rank, 5)  # torch's streams differ between ranks; the others do not
    run.model.calls += run.world.rank + 1
    run.save(folder)
    return draw()


def load_streams(folder, seed):
    run = Run()
    seed_all(seed + run.world.rank, seed)
    run.load(folder)
    assert run.model.calls == 1
    return draw()


@pytest.mark.parametrize("size", [1, 2])
def test_random_streams_stay_apart_or_together(ranks, tmp_path, size):
    saved = on(ranks, size, save_streams, tmp_path)
    assert on(ranks, size, load_streams, tmp_path, 8) == saved
    grown = ranks(3).run(load_streams, tmp_path, 8)
    assert grown == ranks(3).run(load_streams, tmp_path, 9)
    assert grown[0] == saved[0]
    assert [len(set(stream)) for stream in zip(*grown, strict=True)] == [3, 1, 1]


def test_state_comes_back_with_its_types(tmp_path):
    state = {
        1: (1, 2.5, None, True, "é\ud800", b"\0\xff", 2**70, -0.0),
        "1": [float("inf"), float("-inf"), float("nan"), {"float": "tensor"}, {3}, frozenset([(1, 2)])],
        (1, "a"): [Counter({3: 2}), OrderedDict(b=1, a=2), torch.Size([2, 3]), (), {}],
        "numpy": [np.float64(0.5), np.int32(3), np.bool_(True), np.arange(6).reshape(2, 3).T[::-1], np.array(2)],
        "tensors": {1: torch.arange(6).view(2, 3).T, "1": torch.tensor(1.5).bfloat16(), 2: torch.empty(0, 3)},
        "more": [torch.tensor([True]), torch.tensor([1 + 2j]).conj(), torch.ones(1).expand(3)],
    }
    Run().save(tmp_path, state=state)
    assert repr(Run().load(tmp_path)[1]) == repr(state)


def loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [Path("x"), len, loop(), np.array(["a"]), torch.eye(2).to_sparse(), torch.ones(1, device="meta"), {Path("x"): 1}],
    ids=["object", "function", "cycle", "strings", "sparse", "meta", "key"],
)
def test_state_that_cannot_come_back_is_refused_before_writing(tmp_path, value):
    with pytest.raises(InputError, match=r"state\['data'\]\[1\].* cannot be saved"):
        Run().save(tmp_path / "new", state={"data": [0, value]})
    assert not (tmp_path / "new").exists()


def test_wrappers_do_not_change_names_and_floats_are_cast(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped():
        model = Net().double()
        model.gate = checkpoint_wrapper(model.gate)
        return model

    first = Run().train(2)
    first.save(tmp_path)
    second = Run(1, model=wrapped)
    second.load(tmp_path)
    torch.testing.assert_close(second.train(1).values()[0], first.train(1).values()[0], check_dtype=False)


def test_extra_state_of_modules_and_optimizers(tmp_path):
    class Noted(Net):
        note = 0

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    first, second = Run(model=Noted).train(1), Run(1, model=Noted)
    first.model.note = (1, "a")
    first.optimizer.state["k"] = torch.tensor([4])
    first.optimizer.state[first.model.gate.bias].update(codes=torch.tensor([2**40 + 1]), mode="fast")
    first.save(tmp_path)
    second.load(tmp_path)
    state = second.optimizer.state[second.model.gate.bias]
    assert (state["codes"].item(), state["mode"], second.optimizer.state["k"].item()) == (2**40 + 1, "fast", 4)
    assert second.model.note == (1, "a")


@pytest.mark.slow
def test_a_peft_model_resumes(tmp_path):
    import peft

    def lora():
        return peft.get_peft_model(Net(), peft.LoraConfig(r=2, target_modules=["frozen"]))

    first, second = Run(model=lora).train(2), Run(1, model=lora)
    first.save(tmp_path)
    second.load(tmp_path)
    assert_same(second.train(2).values(), first.train(2).values())


def test_the_newest_goes_by_sequence_and_keep_removes_only_checkpoints(tmp_path):
    assert list_checkpoints(tmp_path / "none") == []
    run = Run(keep=2)
    run.save(tmp_path, "best").rename(tmp_path / "kept")
    (run.save(tmp_path, "z") / "notes.txt").write_text("mine")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "model.bin").write_text("mine")
    for tag in ("y", "10", "9", "10"):
        run.save(tmp_path, tag, state=tag)
    (tmp_path / "9").touch()
    assert [path.name for path in list_checkpoints(tmp_path)] == ["kept", "9", "10"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "9", "kept", "other", "z"]
    assert [path.name for path in (tmp_path / "z").iterdir()] == ["notes.txt"]
    assert len(list((tmp_path / "10").iterdir())) == 3
    assert (run.load(tmp_path)[1], run.load(tmp_path, "9")[1], run.load(str(tmp_path / "9"))[1]) == ("10", "9", "9")


def sample_run(shard=0):
    """The sample holds this job on 2 ranks, after one step on gradients of 1. It must never be written again."""
    model, world = nn.Linear(2, 3), join_world()
    model.load_state_dict({"weight": torch.arange(6.0).view(3, 2), "bias": torch.zeros(3)})
    model.register_buffer("calls", torch.tensor(0))
    if shard:
        fully_shard(model, mesh=world.mesh(shard))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, betas=(0.5, 0.75), eps=0, weight_decay=0)
    scheduler, scaler = steps(optimizer), torch.amp.GradScaler("cpu")
    return model, optimizer, scheduler, scaler, Checkpointer(model, optimizer, scheduler, scaler, world, None)


def test_the_version_1_sample_loads():
    assert json.loads((SAMPLE / "zoo_checkpoint.json").read_text())["ranks"] == 2
    model, optimizer, scheduler, scaler, checkpointer = sample_run()
    counters, state = checkpointer.load(SAMPLE, None)
    assert (counters, state.pop("order").tolist()) == ({"global_step": 1}, [2, 0, 1])
    assert state == {"rank": 0, 7: (float("inf"), b"x")}
    assert torch.equal(model.weight, torch.arange(6.0).view(3, 2) - 0.5)
    assert (model.bias.tolist(), model.calls.item()) == ([-0.5] * 3, 4)
    moments = {key: value.unique().tolist() for key, value in optimizer.state[model.weight].items()}
    assert moments == {"step": [1], "exp_avg": [0.5], "exp_avg_sq": [0.25]}
    assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch, scaler.get_scale()) == (0.25, 1, 8)
    drawn = draw()
    seed_all(0, 0)
    assert drawn == draw()

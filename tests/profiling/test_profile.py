import errno
import gc
import gzip
import json
import os
import pickle
import threading
import time
import weakref
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.flop_counter import FlopCounterMode

import zoo
from tests import diffusion
from tests.models import assert_fell_back, assert_fused, pair, prompt
from tests.training.runs import batches, steady
from zoo.errors import ArgumentError, InputError, UnsupportedError
from zoo.observe import clock, marks, memory
from zoo.profiling import trace
from zoo.profiling.ledger import Ledger, Place

NAME = '<img src=x onerror="f()">[bold]&amp;\\\n\x1b[2J[/x]'


class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.03)
        return SlowBackward.apply(x)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        grad = grad + 0
        time.sleep(0.06)
        return grad


@pytest.fixture
def named():
    model = nn.Sequential()
    model.add_module(NAME, nn.Linear(4, 4))
    with zoo.profile(model) as found:
        model(torch.ones(2, 4))
    return found


def test_time_goes_to_its_phase_and_module():
    model = nn.Sequential(nn.Linear(4, 4), Slow(), nn.Linear(4, 4))
    optimizer, start = torch.optim.SGD(model.parameters()), time.perf_counter()
    optimizer.register_step_pre_hook(lambda *_: time.sleep(0.02))
    with zoo.profile(model, trace=False) as found:
        model(torch.ones(2, 4)).sum().backward()
        time.sleep(0.04)
        optimizer.step()
    assert found.modules["1"].forward_seconds >= 0.03 and found.modules["1"].backward_seconds >= 0.06
    least = {"forward": 0.03, "backward": 0.06, "optimizer": 0.02, "other": 0.04}
    assert all(found.phases[name].seconds >= seconds for name, seconds in least.items())
    assert found.seconds <= time.perf_counter() - start
    assert found.modules[""].backward_seconds == pytest.approx(found.phases["backward"].seconds)


def test_model_state_is_told_from_activations():
    model, data = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8)), torch.ones(4000, 64)
    optimizer, size = torch.optim.Adam(model.parameters()), 4 * sum(x.numel() for x in model.parameters())
    for _ in range(2):  # the optimizer's state is made in the first, and is there before the second
        with zoo.profile(model, trace=False) as found:
            model(data[:1000]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert (found.memory["weights"], found.memory["gradients"]) == (size, size)
        assert found.memory["optimizer"] == 2 * size + 4 * 4
        assert found.memory["activations"] == 2 * 4 * 1000 * 256  # the ReLU's input and output
        assert (found.modules["0"].kept_bytes, found.modules["2"].kept_bytes) == (4 * 1000 * 256, 0)
        largest = found.largest_tensors[0]
        assert (largest.shape, largest.dtype, largest.bytes) == ((1000, 256), torch.float32, 4 * 1000 * 256)
        assert max(found.memory.values()) < found.peak_bytes <= sum(found.memory.values())


def test_recomputation_and_offload_show_in_an_engines_memory(tmp_path):
    def memory_of(**options):
        engine = zoo.init_training(steady(num_hidden_layers=4), verify=False, **options)
        with zoo.profile(SimpleNamespace(module=engine), trace=False) as found:
            engine.train_step(next(batches(1, tokens=40)))
        assert zoo.report(engine).fallbacks == {}
        return found.memory, 4 * found.parameters

    (usual, size), (recomputed, _) = memory_of(), memory_of(activation_checkpointing="full")
    assert (usual["weights"], usual["gradients"], usual["optimizer"]) == pytest.approx((size, size, 2 * size), rel=0.01)
    assert recomputed["activations"] < usual["activations"] / 2
    assert memory_of(offload_optimizer="disk", offload_folder=str(tmp_path))[0]["optimizer"] < size / 10


def test_the_trace_has_modules_and_native_ops(tmp_path):
    _, model = pair()
    model.generate(prompt(1, 4), max_new_tokens=2)  # the first call also probes the head
    with zoo.profile(model) as found:
        model.generate(prompt(1, 4), max_new_tokens=3)
    for name, read in (("trace.json", bytes), ("trace.json.gz", gzip.decompress)):
        events = json.loads(read(found.export_chrome_trace(tmp_path / name).read_bytes()))["traceEvents"]
        names = [event.get("name") for event in events]
        assert names.count("zoo::qkv") == 3 * 2 and "model" in names
    assert_fused(model)


def test_a_trace_is_written_whole_or_not_at_all(named, tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        with open(path, "wb") as file:
            file.write(data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "trace.json").write_text("before")
    for bad in (tmp_path, tmp_path / "missing" / "trace.json"):
        with pytest.raises(InputError, match=r"not a file|Could not write"):
            named.export_chrome_trace(bad)
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(InputError, match="No space"):
        named.export_chrome_trace(path)
    named._trace = named._trace[:-50]  # as torch leaves it when the temporary folder is full
    with pytest.raises(InputError, match="TMPDIR"):
        named.export_chrome_trace(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "before"


def test_names_stay_text(named, tmp_path):
    shown, tags, texts = NAME.replace("\n", "\\n").replace("\x1b", "\\x1b"), set(), []
    assert f"  {shown}  " in str(named) and "\x1b" not in str(named)
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(named._repr_html_())
    assert f"  {shown}" in texts and "svg" in tags and "img" not in tags
    assert "onerror" in str(json.loads(named.export_chrome_trace(tmp_path / "trace.json").read_text()))


def test_the_table_merges_numbered_modules_or_shows_the_slowest():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Slow()), nn.Linear(4, 4))
    with zoo.profile(model, trace=False) as found:
        model(torch.ones(2, 4))
    assert "\n  * (3 summed) " in found.table() and "\n    * (1 summed) " in found.table()
    assert "1 summed" not in found.table(depth=1)
    assert "\n  2 " in found.table(top=3) and found.table(top=3).index("\n  1 ") < found.table(top=3).index("\n  0 ")
    assert "\n  0 " not in found.table(top=1) and "allocated" not in found.table(detailed=False)
    with pytest.raises(InputError, match="depth is -1"):
        found.table(depth=-1)


def test_utilization_is_against_the_ceiling(named, monkeypatch):
    monkeypatch.setattr(memory, "fits", lambda *_: False)
    assert named.utilization is None and "No memory is free" in str(named)
    monkeypatch.undo()
    monkeypatch.setattr("zoo.profiling.api.ceiling", lambda *_: zoo.profiling.ceiling.Rates(64.0, 10.0))
    operands = 4 * (4 + 2 * 4 + 4 * 4)
    assert named.utilization == pytest.approx((1 / named.seconds, operands / 10 / named.seconds))


def test_a_profile_holds_no_model_and_can_be_sent():
    model = nn.Linear(4, 4)
    with zoo.profile(model) as found:
        model(torch.ones(4))
    reference, model, state = weakref.ref(model), None, torch.get_rng_state()
    gc.collect()
    assert reference() is None and str(found) == str(pickle.loads(pickle.dumps(found)))
    assert torch.equal(state, torch.get_rng_state())


def test_a_pipeline_goes_by_its_components():
    pipe = zoo.init_inference(diffusion.pipeline())
    with zoo.profile(pipe, trace=False) as found:
        diffusion.draw(pipe)
    parts = [found.modules[name].flops for name in ("text_encoder", "unet", "vae")]
    assert all(parts) and sum(parts) == found.flops and zoo.report(pipe).fallbacks == {}


def test_an_error_leaves_nothing_behind():
    _, model = pair()
    with pytest.raises(IndexError), zoo.profile(model) as found:
        model(prompt(1, 4))
        model(torch.tensor([[1000]]))
    assert found.flops and (marks.watcher, marks.listeners) == (None, [])
    assert not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
    assert not (torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled())


def test_a_users_own_mode_still_gets_the_original_code():
    _, model = pair()
    with zoo.profile(model, trace=False), FlopCounterMode(display=False):
        model(prompt(1, 4))
    assert_fell_back(model, "dispatch mode")


def test_compiled_code_is_counted_and_still_compiles_afterwards():
    layer, graphs = nn.Linear(4, 4), []
    compiled = torch.compile(lambda x: layer(x).relu(), backend=lambda graph, _: graphs.append(graph) or graph)
    with zoo.profile(layer, trace=False) as found:
        compiled(torch.ones(2, 4))
    assert found.flops == 64 and not graphs
    compiled(torch.ones(2, 4))
    assert graphs


def test_lazy_and_sparse_parameters():
    model = nn.Sequential(nn.Embedding(10, 5, sparse=True), nn.LazyLinear(3))
    with zoo.profile(model, trace=False) as found:
        model(torch.tensor([1, 2])).sum().backward()
    assert (found.parameters, found.modules["1"].flops) == (50 + 18, 3 * 2 * 2 * 15)


def test_other_threads_are_left_out():
    _, model = pair()
    with zoo.profile(model, trace=False) as found:
        (thread := threading.Thread(target=model, args=[prompt(1, 4)])).start()
        thread.join()
    assert found.flops == 0 and "No matrix product ran" in str(found)
    assert_fused(model)


def test_misuse_is_refused(tmp_path, monkeypatch):
    model = nn.Linear(2, 2)
    with pytest.raises(ArgumentError, match="not str"):
        zoo.profile("gpt2")
    with pytest.raises(ArgumentError, match="export_chrome_trace"):
        zoo.profile(model, trace="trace.json")
    with zoo.profile(model, trace=False) as found:
        with pytest.raises(InputError, match="once it has ended"):
            found.table()
        with pytest.raises(InputError, match="Another"), zoo.profile(model):
            pass
    with pytest.raises(InputError, match="runs once"), found:
        pass
    with pytest.raises(InputError, match="no trace"):
        found.export_chrome_trace(tmp_path / "trace.json")
    with torch.profiler.profile(), pytest.raises(InputError, match="trace=False"), zoo.profile(model):
        pass
    cards = [SimpleNamespace(device=torch.device("cuda", index), is_meta=False) for index in range(2)]
    monkeypatch.setattr(model, "parameters", lambda: cards)
    with pytest.raises(UnsupportedError, match="one CUDA GPU"):
        zoo.profile(model)


def test_ranges_go_to_nvtx_on_a_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", calls.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: calls.append("end"))
    ranges = trace.Ranges(torch.device("cuda", 0))
    ranges.open("forward"), ranges.open("zoo::qkv"), ranges.close()
    assert calls == ["forward", "zoo::qkv", "end", "end"]


def test_a_side_stream_that_runs_ahead_adds_no_time(monkeypatch):
    ledger, moments = Ledger(torch.device("cuda", 0)), iter([0.0, 5.0, 1.0, 7.0])
    monkeypatch.setattr(clock, "now", lambda device: next(moments))
    monkeypatch.setattr(clock, "seconds_between", lambda start, end: max(0.0, end - start))
    for name in ("forward", "other", "backward", "other"):
        ledger.move(Place(name))
    assert {place.phase: time for place, time in ledger.seconds().items()} == {"forward": 5, "other": 0, "backward": 2}


def test_a_users_capture_is_left_alone(monkeypatch):
    model, is_capturing = nn.Linear(4, 4), False
    monkeypatch.setattr("zoo.profiling.watching.is_capturing", lambda device: is_capturing)
    with zoo.profile(model, trace=False) as found:
        model(torch.ones(2, 4))
        is_capturing = True
        model(torch.ones(2, 4))
    assert found.flops == 64


def test_an_error_under_loss_fn_in_the_profiled_step_is_the_one_raised():
    engine = zoo.init_training(steady(), {"flops_profiler": {"enabled": True, "profile_step": 0}})
    with pytest.raises(ArgumentError, match="attention_masks"):
        engine.train_step(next(batches(1)), lambda model, batch: model(**batch, attention_masks=1).loss)
    assert (marks.watcher, marks.listeners, torch._C._len_torch_dispatch_stack()) == (None, [], 0)


def test_a_forked_data_loader_takes_no_moment(monkeypatch):
    """On a GPU that would be a CUDA call, which a forked process may not make."""
    move, parent = Ledger.move, os.getpid()

    def move_in_parent(self, place):
        assert os.getpid() == parent
        move(self, place)

    monkeypatch.setattr(Ledger, "move", move_in_parent)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader([torch.ones(2, 2)], collate_fn=lambda rows: rows[0] @ rows[0], **options)
    with zoo.profile(model := nn.Linear(2, 2), trace=False) as found:
        for batch in loader:
            model(batch)
    assert found.flops == 16

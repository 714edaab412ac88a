import csv
import gc
import logging
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import zoo
from tests.training.monitors.stored import PREFIX, from_csv, from_tensorboard
from tests.training.runs import assert_trains_fused, batches, share, steady
from zoo.observe.logs import log
from zoo.observe.meter import Meter, Reading, Traffic
from zoo.parallel import World
from zoo.training.config import read_settings
from zoo.training.monitors import channel, monitor
from zoo.training.monitors.breakdown import Breakdown
from zoo.training.monitors.client import Client
from zoo.training.monitors.watch import Watch

LOSS = PREFIX + "train_loss"
SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 8, "warmup_type": "linear"}}


def files(folder, job_name="job", names=("csv_monitor", "tensorboard")):
    return {name: {"enabled": True, "output_path": str(folder), "job_name": job_name} for name in names}


def alone(config):
    return monitor.Monitor(read_settings(config, {}, 1).watch.monitors, World(0, 1, 1, torch.device("cpu")))


def train(engine, data):
    results = [engine.train_step(share(batch, engine)) for batch in data]
    engine.monitor.flush()
    return results


def values(found, name):
    return [value for _, value in found[PREFIX + name]]


@pytest.fixture(autouse=True)
def level_restored():
    yield
    log.setLevel(logging.NOTSET)


def test_a_steps_figures_lie_where_deepspeed_puts_them(tmp_path):
    config = files(tmp_path) | {"scheduler": SCHEDULE, "fp16": {"enabled": True, "initial_scale_power": 4}}
    engine = zoo.init_training(steady(), config)
    results = train(engine, [*batches(2), *batches(1, rows=4)])
    loss = engine.evaluate(batches(1))
    with engine.monitor.paused():
        engine.evaluate(batches(1))
    engine.monitor.flush()
    found = from_csv(tmp_path / "job")
    assert found.pop(LOSS) == [(x, result.loss) for x, result in zip((0, 6, 12), results, strict=True)]
    assert found.pop(PREFIX + "eval_loss") == [(16, loss)] and engine.global_samples == 16
    assert {tuple(x for x, _ in points) for points in found.values()} == {(6, 12, 16)}
    assert values(found, "lr") == [results[1].lr, results[2].lr, engine.optimizer.param_groups[0]["lr"]]
    assert values(found, "loss_scale") == [16] * 3 and values(found, "global_step") == [1, 2, 3]
    for name in ("grad_norm", "tokens"):
        assert values(found, name) == [getattr(result, name) for result in results]
    speeds = zip(values(found, "tokens_per_second"), values(found, "step_time_ms"), strict=True)
    assert [speed * ms / 1e3 for speed, ms in speeds] == pytest.approx(values(found, "tokens"))
    assert from_tensorboard(tmp_path / "job").keys() == from_csv(tmp_path / "job").keys()
    assert_trains_fused(engine)


def test_rank_0_alone_writes_the_whole_batchs_figures(ranks, tmp_path):
    def work():
        rank, records = torch.distributed.get_rank(), []
        config = files(tmp_path / str(rank), names=["csv_monitor"]) | {"zero_optimization": {"stage": 2}}
        config |= {"comms_logger": {"enabled": True, "prof_all": False, "prof_ops": ["all_gather_into_tensor"]}}
        engine = zoo.init_training(steady(), config, gradient_accumulation_steps=2)
        first, second = batches(2, rows=5)
        results = train(engine, [first])
        for rows in (slice(1), slice(1, None)):
            engine.backward(engine(**{name: each[rows] for name, each in share(second, engine).items()}).loss)
            result = engine.step()
        engine.monitor.flush()
        log.addHandler(handler := logging.Handler())
        handler.emit = records.append
        log.warning("%d otters", 2)
        log.removeHandler(handler)
        return [results[0].loss, result.loss], engine.global_samples, records[0].rank, records[0].getMessage()

    first, second = ranks(2).run(work)
    assert (first[1:], second[1:]) == ((10, 0, "[rank 0] 2 otters"), (10, 1, "[rank 1] 2 otters"))
    assert os.listdir(tmp_path) == ["0"]
    found = from_csv(tmp_path / "0" / "job")
    assert found[LOSS] == list(zip((0, 5), first[0], strict=True))
    assert values(found, "tokens") == [(batch["labels"][:, 1:] != -100).sum() for batch in batches(2, rows=5)]
    assert min(values(found, "all_gather_bytes")) > 0 and PREFIX + "all_reduce_bytes" not in found


def test_a_resumed_run_has_the_curves_of_an_unbroken_one(tmp_path):
    data, config = list(batches(5)), {"scheduler": SCHEDULE}
    train(zoo.init_training(steady(), config | files(tmp_path, "whole")), data)
    engine = zoo.init_training(steady(), config | files(tmp_path))
    train(engine, data[:2])
    engine.save_checkpoint(tmp_path / "saved")
    lost = train(engine, batches(2, rows=4, seed=1))
    engine = zoo.init_training(steady(), config | files(tmp_path))
    engine.load_checkpoint(tmp_path / "saved")
    engine.monitor.flush()
    assert len(from_csv(tmp_path / "job")[LOSS]) == 4, "a load alone voids nothing"
    train(engine, data[2:])
    for name in ("train_loss", "lr", "grad_norm", "global_step"):
        assert from_csv(tmp_path / "job")[PREFIX + name] == from_csv(tmp_path / "whole")[PREFIX + name]
        found, expected = (from_tensorboard(tmp_path / job)[PREFIX + name] for job in ("job", "whole"))
        assert dict(found) == dict(expected)
    replaced = (tmp_path / "job" / "Train_Samples_train_loss.csv.replaced").read_text().split()
    assert replaced == [f"12,{lost[0].loss}", f"16,{lost[1].loss}"]


def test_a_checkpoint_without_samples_goes_on_at_the_next_steps_size(tmp_path, monkeypatch):
    engine = zoo.init_training(steady())
    train(engine, batches(2))
    monkeypatch.setattr(Watch, "saving", lambda *_: {})
    engine.save_checkpoint(tmp_path / "saved")
    engine = zoo.init_training(steady(), files(tmp_path))
    engine.load_checkpoint(tmp_path / "saved")
    train(engine, batches(2))
    assert [x for x, _ in from_csv(tmp_path / "job")[LOSS]] == [12, 18]


def test_a_line_that_a_kill_cut_short_is_set_aside(tmp_path):
    (tmp_path / "Train_Samples_lr.csv").write_bytes(b"step,lr\r\n6,0.5\r\n12,1e")
    (one := alone(files(tmp_path, "", ["csv_monitor"]))).write_events([(PREFIX + "lr", torch.tensor(0.25), 12)])
    one.close()
    assert from_csv(tmp_path) == {PREFIX + "lr": [(6, 0.5), (12, 0.25)]}
    assert (tmp_path / "Train_Samples_lr.csv.replaced").read_bytes() == b"12,1e\r\n"


def test_a_resume_leaves_a_users_copy_of_a_file_alone(tmp_path):
    for name in ("lr", "lr_first_try"):
        (tmp_path / f"Train_Samples_{name}.csv").write_bytes(whole := b"step,lr\r\n6,0.5\r\n12,0.25\r\n")
    (one := alone(files(tmp_path, "", ["csv_monitor"]))).rewind(6)
    one.close()
    assert (tmp_path / "Train_Samples_lr.csv").read_bytes() == b"step,lr\r\n6,0.5\r\n"
    assert (tmp_path / "Train_Samples_lr_first_try.csv").read_bytes() == whole


NAMES = st.lists(st.sampled_from([*'/\\.=+-@;,"\t\r\n\0 aé\ud800', "..", "x" * 300]), min_size=1, max_size=6).map(
    "".join
)


@given(NAMES, NAMES)
@example("../../out", "../../=SUM(1,2)")
@example("/", 'a;=1+1"')
def test_names_stay_text_and_files_stay_in_their_folder(tmp_path_factory, job_name, tag):
    top = tmp_path_factory.mktemp("names")
    one = alone(files(folder := top / "a" / "b" / "c" / "output", job_name.replace("\ud800", ""), ["csv_monitor"]))
    one.write_events([(tag, -1.5, 3)])
    one.close()
    (path,) = (path for path in top.rglob("*") if path.is_file())
    assert folder in path.parents
    with path.open(newline="", encoding="utf-8") as file:
        (_, header), row = csv.reader(file)
    assert row == ["3", "-1.5"] and header.replace("'", "") == tag.rpartition("/")[2].replace("\ud800", "?")
    for delimiter in ",;\t":
        with path.open(newline="", encoding="utf-8") as file:
            cells = [cell for line in list(csv.reader(file, delimiter=delimiter))[:-1] for cell in line]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_an_absolute_job_name_and_tags_with_one_file_name(tmp_path):
    one = alone(files(tmp_path / "output", str(tmp_path / "other")))
    one.write_events([("a/b", 1, 0), ("a b", 2, 0)])
    one.close()
    assert os.listdir(tmp_path) == ["output"]
    assert sorted(path.read_text() for path in tmp_path.rglob("*.csv")) == ["step,a b\n0,2.0\n", "step,b\n0,1.0\n"]


def test_bad_events_are_left_out_and_reported_once(tmp_path, caplog):
    one = alone(files(tmp_path))
    one.write_events([("a", "b", 0), (LOSS, torch.ones(2), 0), (7, 1, 0), (LOSS, 1), (LOSS, 1, 2**70), (LOSS, 1, 2)])
    one.close()
    assert from_csv(tmp_path / "job") == from_tensorboard(tmp_path / "job") == {LOSS: [(2, 1.0)]}
    assert len(caplog.records) == 1


@pytest.mark.parametrize("fault", ["package", "folder", "url", "disk", "value"])
def test_a_monitor_that_cannot_write_is_reported_once(tmp_path, caplog, monkeypatch, fault):
    config, cause = files(tmp_path, "good", ["tensorboard"]) | files(tmp_path, names=["csv_monitor"]), fault
    if fault == "package":
        monkeypatch.setitem(sys.modules, "comet_ml", None)
        config["comet"], cause = {"enabled": True, "online": False}, "pip install comet-ml"
    elif fault == "folder":
        (tmp_path / "job").touch()
        cause = "FileExistsError"
    elif fault == "disk":
        if not Path("/dev/full").exists():
            pytest.skip("needs /dev/full")
        (tmp_path / "job").mkdir()
        (tmp_path / "job" / "Train_Samples_lr.csv").symlink_to("/dev/full")
        cause = "No space left"
    else:
        config["csv_monitor"]["output_path"], cause = "s3://bucket" if fault == "url" else [], "output_path"
    engine = zoo.init_training(steady(), config)
    train(engine, batches(2))
    train(engine, batches(1))
    (record,) = caplog.records
    assert cause in record.getMessage() and len(from_tensorboard(tmp_path / "good")[LOSS]) == 3


def faulty(method, fault):
    """A client whose `method` calls `fault` first. It keeps the losses that it is given."""

    class Faulty(Client):
        def __init__(self, section):
            self.losses = Faulty.losses = []

        def write(self, rows):
            self.losses += [row.values[LOSS] for row in rows if LOSS in row.values]

    sound = getattr(Faulty, method)
    setattr(Faulty, method, lambda *arguments: (fault(), sound(*arguments)))
    return Faulty


@pytest.mark.parametrize("method", ["load", "open", "write", "close"])
def test_a_client_that_raises_is_reported_once(monkeypatch, caplog, method):
    monkeypatch.setitem(monitor.CLIENTS, "wandb", faulty(method, lambda: sys.exit("no login")))
    one = alone({"wandb": {"enabled": True}})
    for _ in range(2):
        one.write_events([(LOSS, 1, 0)])
        one.close()
    (record,) = caplog.records
    assert "wandb failed" in record.getMessage() and "no login" in record.getMessage()


@pytest.mark.parametrize("source", ["config", "variable", "elsewhere"])
def test_a_clients_error_does_not_show_the_api_key(monkeypatch, caplog, source):
    error = RuntimeError("The given API key 'hush' is invalid")

    def refuse(self):
        raise error

    monkeypatch.setattr(monitor.CometClient, "load", refuse)
    if source == "variable":
        monkeypatch.setenv("COMET_API_KEY", "hush")
    elif source == "elsewhere":
        error.api_key = "hush"  # as Comet's have it
    with caplog.at_level(logging.DEBUG, "zoo"):
        alone({"comet": {"enabled": True, "online": False, "api_key": "hush" if source == "config" else None}}).close()
    assert "is invalid" in caplog.text and "Traceback" in caplog.text and "hush" not in caplog.text


def test_prof_ops_picks_no_collective_whose_name_is_a_part_of_anothers(monkeypatch):
    names = ("all_reduce", "reduce", "reduce_scatter", "scatter", "send")
    monkeypatch.setattr(Meter, "take", lambda self: Reading({}, {(name, "gloo"): Traffic(1) for name in names}))
    section = {"enabled": True, "prof_all": False, "prof_ops": ["reduce_scatter_tensor", "isend"]}
    figures = Breakdown(read_settings({"comms_logger": section}, {}, 1).watch, torch.device("cpu")).end(1, False)
    assert {name.rpartition("_")[0] for name in figures} == {"reduce_scatter", "send"}


@pytest.mark.parametrize("method", ["load", "open", "write"])
def test_a_client_that_hangs_holds_up_no_rank_and_catches_up(ranks, method):
    client_for = faulty

    def work():
        records, is_free = [], threading.Event()
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(monitor.CLIENTS, "wandb", client := client_for(method, is_free.wait))
            patch.setattr(monitor, "IMPORT_SECONDS", 0.01)
            patch.setattr(channel, "PATIENCE", 0.01)
            patch.setattr(log, "callHandlers", records.append)
            engine, losses = zoo.init_training(steady(), {"wandb": {"enabled": True}}), []
            for batch in batches(4):
                losses.append(engine.train_step(share(batch, engine)).loss)
                time.sleep(0.02)
            engine.monitor.flush(1000)  # known to hang, so not waited for
            is_free.set()
            deadline = time.monotonic() + 20
            while engine.dp_rank == 0 and client.losses != losses and time.monotonic() < deadline:
                time.sleep(0.01)
        return [record.getMessage() for record in records], engine.dp_rank or client.losses == losses

    ((report,), has_caught_up), (others, _) = ranks(2).run(work, timeout=60)
    assert report.startswith("[rank 0] The monitor wandb has not answered") and has_caught_up and not others


def test_a_dropped_engine_writes_its_figures_and_ends_its_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "INTERVAL", 0.01)
    before = set(threading.enumerate())
    zoo.init_training(steady(), files(tmp_path)).train_step(next(batches(1)))
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()
    assert len(from_csv(tmp_path / "job")[LOSS]) == 1


def test_asked_for_lines_go_to_logging_or_else_to_stdout(capsys, caplog):
    engine = zoo.init_training(steady(), {"steps_per_print": 1})
    train(engine, batches(1))
    assert capsys.readouterr().out.startswith("step 1  loss ") and not caplog.records
    with caplog.at_level(logging.INFO):
        train(engine, batches(1))
    assert caplog.messages[0].startswith("step 2  loss ") and caplog.records[0].rank == 0
    train(zoo.init_training(steady(), {"steps_per_print": 1, "log_level": "WARNING"}), batches(1))
    assert not capsys.readouterr().out and len(caplog.records) == 1


@pytest.mark.parametrize("by_parts", [False, True])
def test_timers_memory_and_flops_reach_the_monitors_and_change_nothing(tmp_path, capsys, by_parts):
    def run(config):
        engine, losses = zoo.init_training(steady("gpt2", resid_pdrop=0.1), config), []
        torch.manual_seed(0)
        for batch in batches(3):
            if by_parts:
                engine.backward(engine(**batch).loss)
            losses.append((engine.step() if by_parts else engine.train_step(batch)).loss)
        engine.monitor.flush()
        assert_trains_fused(engine)
        return losses, sum(parameter.numel() for parameter in engine.parameters())

    profiler = {"enabled": True, "output_file": str(tmp_path / "new" / "flops.txt") if by_parts else None}
    config = {"wall_clock_breakdown": True, "memory_breakdown": True, "flops_profiler": profiler, "steps_per_print": 3}
    losses, parameters = run(config | files(tmp_path))
    out, found = capsys.readouterr().out, from_csv(tmp_path / "job")
    assert losses == run({})[0]
    parts = [values(found, f"elapsed_time_ms_{name}") for name in ("forward", "backward", "step")]
    for whole, *each in zip(values(found, "step_time_ms"), *parts, strict=True):
        assert min(each) > 0 and sum(each) <= whole
    assert 0 < values(found, "memory_gib")[0] <= values(found, "peak_memory_gib")[-1]
    assert found[PREFIX + "parameters"] == [(12, parameters)] and values(found, "flops")[0] > parameters
    assert out.count("breakdown of step") == 1 and "breakdown of step 3:  forward " in out
    assert "profile of step 2:" in (Path(profiler["output_file"]).read_text() if by_parts else out)


def test_a_profile_that_cannot_be_written_or_a_failed_step_stop_nothing(tmp_path, caplog):
    profiler = {"enabled": True, "profile_step": 0, "output_file": str(tmp_path)}
    engine = zoo.init_training(steady(), {"flops_profiler": profiler})
    with pytest.raises(zoo.ZooError, match="no loss"):
        engine.train_step({"input_ids": next(batches(1))["input_ids"]})
    with zoo.profile(engine):  # the failed step's is over
        pass
    train(engine, batches(2))
    (message,) = caplog.messages
    assert message.startswith("flops_profiler failed") and engine.global_samples == 12


def test_weighted_and_listed_micro_batches_make_one_step():
    (batch,) = batches(1)
    parts = [{name: each[rows] for name, each in batch.items()} for rows in (slice(2), slice(2, None))]
    whole, listed, weighted = (zoo.init_training(steady()) for _ in range(3))
    expected = whole.train_step(batch)
    weighted.backward(weighted(**batch).loss, is_last=False)
    weighted.zero_grad()
    for part in parts:
        weight = int((part["labels"][:, 1:] != -100).sum()) / expected.tokens
        weighted.backward(weighted(**part).loss, weight=weight, is_last=part is parts[-1])
        result = weighted.step()
    for found, engine in ((result, weighted), (listed.train_step(parts), listed)):
        assert (found.loss, found.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-5)
        assert (engine.global_step, engine.global_samples) == (1, 6)
    assert whole.evaluate(batch) == whole.evaluate([batch])
    with pytest.raises(zoo.ZooError, match=r"loss_fn\(model, batch\)"):
        whole.train_step(batch, torch.nn.CrossEntropyLoss())


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"zero_stage": 0}, {"zero_stage": 3}, {"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_everything_on_changes_no_layouts_run(ranks, tmp_path, layout):
    def work():
        config = files(tmp_path, names=["csv_monitor"]) | {"wall_clock_breakdown": True, "memory_breakdown": True}
        config |= {name: {"enabled": True} for name in ("comms_logger", "flops_profiler")}
        return [train(zoo.init_training(steady(), each, **layout), batches(3)) for each in (config, {})]

    watched, plain = ranks(2).run(work)[0]
    found = from_csv(tmp_path / "job")
    assert watched == plain and found[LOSS] == [(6 * step, result.loss) for step, result in enumerate(plain)]
    assert (
        min(values(found, "flops") + values(found, "all_reduce_bytes") + values(found, "elapsed_time_ms_backward")) > 0
    )

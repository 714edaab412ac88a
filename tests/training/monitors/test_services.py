"""The real clients, offline. They change the process that imports them, so each script has its own."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.overhead import offline
from tests.training.monitors.stored import PREFIX, by_tag, from_comet, from_csv, from_tensorboard, from_wandb

START = """
import json, os, random, socket, sys, time

def refuse_hosts(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        print("a client reached for", arguments, file=sys.__stderr__, flush=True)
        os._exit(9)

sys.addaudithook(refuse_hosts)
import zoo
from tests.training.runs import batches, steady
"""


def run(folder, script, config):
    """Returns what the script printed last, as JSON, and its stderr."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "COMET_"))}
    environment |= offline(folder) | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-c", f"{START}\nconfig = {config!r}\n{script}"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_all_four_hold_the_same_figures_at_exit(tmp_path):
    config = {
        "tensorboard": {"enabled": True, "output_path": "boards", "job_name": "otters"},
        "csv_monitor": {"enabled": True},
        "wandb": {"enabled": True, "project": "otters", "group": "river", "team": "keepers"},
        "comet": {"enabled": True, "online": False, "samples_log_interval": 10, "project": "otters"},
    }
    config["comet"] |= {"workspace": "keepers", "experiment_name": "first"}
    script = """
model = steady()
random.seed(1)
engine = zoo.init_training(model, config)
losses = [engine.train_step(batch).loss for batch in batches(3)]
engine.monitor.flush(100)
assert random.random() == random.Random(1).random(), "a client drew from the script's generator"
losses += [engine.train_step(batch).loss for batch in batches(2)]
print(json.dumps(losses))
"""
    losses, errors = run(tmp_path, script, config)
    assert "The monitor" not in errors
    expected = from_csv(tmp_path / "DeepSpeedJobName")
    assert expected[PREFIX + "train_loss"] == list(zip(range(0, 30, 6), losses, strict=True))
    boards = from_tensorboard(tmp_path / "boards" / "otters")
    assert boards == {tag: [(x, pytest.approx(y, rel=1e-6)) for x, y in points] for tag, points in expected.items()}
    ((about, rows),) = from_wandb(tmp_path)
    assert (about.project, about.run_group, about.entity) == ("otters", "river", "keepers")
    assert by_tag(rows, "_step") == by_tag(rows, "samples") == expected
    ((about, rows),) = from_comet(tmp_path)
    assert (about["project_name"], about["workspace"], about["Name"]) == ("otters", "keepers", "first")
    assert by_tag(rows, "step") == {tag: points[::2] for tag, points in expected.items()}


def test_comets_import_draws_nothing_even_if_it_outlasts_the_wait(tmp_path):
    script = """
from zoo.training.monitors import monitor
monitor.IMPORT_SECONDS = 0
model = steady()
random.seed(1)
zoo.init_training(model, config).monitor.flush(100)
print(json.dumps(random.random()))
"""
    drawn, errors = run(tmp_path, script, {"comet": {"enabled": True, "online": False}})
    assert "The monitor" not in errors
    assert drawn == random.Random(1).random()


@pytest.mark.slow
def test_a_scripts_own_runs_are_joined_and_lose_nothing_to_a_resume_or_their_end(tmp_path):
    config = {"wandb": {"enabled": True}, "comet": {"enabled": True, "online": False, "samples_log_interval": 1}}
    script = """
import comet_ml, wandb
wandb.init(project="mine")
experiment = comet_ml.start(online=False)
engine, losses = zoo.init_training(steady(), config), []
for index, batch in enumerate(batches(5)):
    if index in (1, 3):
        (engine.save_checkpoint if index == 1 else engine.load_checkpoint)("saved")
    losses.append(engine.train_step(batch).loss)
    if index < 4:
        engine.monitor.flush(100)
        wandb.log({"mine": index})
wandb.finish()
experiment.end()
print(json.dumps(losses))
"""
    losses, errors = run(tmp_path, script, config)
    assert "The monitor" not in errors
    expected = list(zip([0, 6, 12, 6, 12], losses, strict=True))
    ((about, rows),) = from_wandb(tmp_path)
    assert about.project == "mine" and [row["mine"] for row in rows if "mine" in row] == [0, 1, 2, 3]
    assert by_tag(rows, "samples")[PREFIX + "train_loss"] == expected
    ((_, rows),) = from_comet(tmp_path)
    assert by_tag(rows, "step")[PREFIX + "train_loss"] == expected


@pytest.mark.slow
def test_each_engine_has_its_own_run(tmp_path):
    config = {"wandb": {"enabled": True}, "comet": {"enabled": True, "online": False}}
    script = """
engines, losses = [], []
for batch in batches(2):
    engines.append(zoo.init_training(steady(), config))
    losses.append(engines[-1].train_step(batch).loss)
    engines[-1].monitor.flush(100)
print(json.dumps(losses))
"""
    losses, errors = run(tmp_path, script, config)
    assert "The monitor" not in errors
    for runs, axis in ((from_wandb(tmp_path), "_step"), (from_comet(tmp_path), "step")):
        assert [by_tag(rows, axis)[PREFIX + "train_loss"] for _, rows in runs] == [[(0, loss)] for loss in losses]


@pytest.mark.slow
def test_a_client_that_refuses_and_one_that_hangs_let_the_program_end(tmp_path):
    config = {"wandb": {"enabled": True, "project": "no/slashes"}, "csv_monitor": {"enabled": True}}
    config["comet"] = {"enabled": True, "online": False}
    script = """
import comet_ml
from zoo.training.monitors import channel
comet_ml.start, channel.EXIT_SECONDS = lambda **options: time.sleep(1000), 5
engine = zoo.init_training(steady(), config)
print(json.dumps([engine.train_step(batch).loss for batch in batches(3)]))
"""
    losses, errors = run(tmp_path, script, config)
    assert errors.count("The monitor wandb failed") == errors.count("The monitor comet has not answered") == 1
    assert [loss for _, loss in from_csv(tmp_path / "DeepSpeedJobName")[PREFIX + "train_loss"]] == losses

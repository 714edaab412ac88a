"""Reads back what each monitor stored, as {tag: [(samples, value), ...]}."""

import csv
import json
import struct
import zipfile
from collections import defaultdict

PREFIX = "Train/Samples/"


def from_csv(folder):
    found = {}
    for path in folder.glob("Train_Samples_*.csv"):
        with path.open(newline="") as file:
            (first, name), *rows = csv.reader(file)
        assert (first, path.stem) == ("step", f"Train_Samples_{name}")
        found[PREFIX + name] = [(int(samples), float(value)) for samples, value in rows]
    return found


def from_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, whose chunks each have a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record, block = path.read_bytes(), 7, b"", 1 << 15
    while at + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the end of one
            yield Record.FromString(record)
            record = b""
        if (left := -at % block) < 7:
            at += left


def from_wandb(folder):
    """For each run, oldest first: its own record, and its rows."""
    runs = []
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        rows = [record.history.item for record in records if record.HasField("history")]
        rows = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
        assert any(record.HasField("exit") for record in records), "the run was not finished"
        runs.append((next(record.run for record in records if record.HasField("run")), rows))
    return sorted(runs, key=lambda run: run[0].start_time.ToNanoseconds())


def by_tag(rows, axis):
    found = defaultdict(list)
    for row in rows:
        for tag in (tag for tag in row if tag.startswith(PREFIX)):
            found[tag].append((row[axis], row[tag]))
    return dict(found)


def from_comet(folder):
    """For each experiment, oldest first: its description with its name, and its rows."""
    experiments = []
    for path in folder.glob("comet/*.zip"):
        with zipfile.ZipFile(path) as archive:
            about = json.loads(archive.read("experiment.json"))
            messages = [json.loads(line) for line in archive.read("messages.json").splitlines()]
        about |= {m["payload"]["key"]: m["payload"]["value"] for m in messages if m["type"] == "log_other"}
        metrics = [message["payload"]["metric"] for message in messages if message["type"] == "metric_msg"]
        experiments.append((about, [{"step": m["step"], m["metricName"]: m["metricValue"]} for m in metrics]))
    return sorted(experiments, key=lambda experiment: experiment[0]["start_time"])

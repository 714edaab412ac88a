import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.marks import slow
from zoo.errors import ArgumentError, CheckpointError, DistributedError, InputError
from zoo.parallel import join_world, launch


def are_gone(pids, seconds=0.0):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return not any(map(is_running, pids))


def test_a_rank_has_its_place_the_parent_s_paths_and_a_voice(ranks, tmp_path, monkeypatch, capsys):
    pool = ranks(2)
    (tmp_path / "beside_the_notebook.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    offset = torch.arange(3.0)

    def work(scale):
        from beside_the_notebook import VALUE

        print("é" * 100_000, dist.get_rank())  # more than a pipe holds
        print("no newline", end="", file=sys.stderr)
        place = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
        return place, Path.cwd(), torch.get_num_threads(), offset.requires_grad_() * scale + VALUE

    for rank, (place, directory, threads, tensor) in enumerate(pool.run(work, 2)):
        assert (place, directory, tensor.tolist()) == ([str(rank), str(rank), "2", "2"], tmp_path, [7, 9, 11])
        assert threads == max(1, torch.get_num_threads() // 2) and not tensor.is_shared()
    output, errors = capsys.readouterr()
    assert output.count("é") == 200_000 and errors.count("no newline") == 2


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((int, 0), InputError, "nproc is 0"),
        ((int, 2.0), ArgumentError, "nproc is 2.0"),
        ((int, True), ArgumentError, "nproc is True"),
        ((2, int), ArgumentError, "Pass the function itself"),
        ((int, 2, threading.Lock()), ArgumentError, "cannot be sent between processes.*lock"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        launch(*arguments)


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(InputError, match="nproc is 2, but the number of GPUs is 1"):
        launch(int, 2)


def raises_while_the_other_waits():
    if dist.get_rank() == 1:
        return 1 / 0
    return dist.barrier()


def raises_after_its_echo():
    world = join_world()
    try:
        with world.together():
            if world.rank == 1:
                raise CheckpointError("no room")
    finally:
        time.sleep(world.rank)


def dies():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


@pytest.mark.parametrize(
    "fn, error, message",
    [
        (raises_while_the_other_waits, DistributedError, r"(?s)^Rank 1 failed: ZeroDivisionError.*return 1 / 0"),
        slow(raises_after_its_echo, CheckpointError, r"^Rank 1 failed: CheckpointError: no room"),
        slow(dies, DistributedError, r"^Rank 1 failed: its process was killed by signal 9"),
        slow(lambda: dist.get_rank() and sys.exit(3), DistributedError, r"^Rank 1 failed: SystemExit: 3"),
        slow(lambda: dist.get_rank() and time.sleep(60), DistributedError, r"within 8 s. Still running: rank 1"),
        slow(threading.Lock, ArgumentError, "The result cannot be sent"),
        slow(lambda: launch(int, 1), InputError, "A rank called zoo.launch"),
    ],
)
def test_a_failure_ends_all_ranks_and_names_the_cause(ranks, fn, error, message):
    pool = ranks(2)
    pids = pool.run(os.getpid)
    with pytest.raises(error, match=message):
        pool.run(fn, timeout=8)
    assert are_gone(pids)
    with pytest.raises(DistributedError, match="were closed"):
        pool.run(int)


SCRIPT = """
import os, time, torch, torch.distributed as dist
from zoo.parallel import launch
class Result(list): pass
def work():
    total = torch.ones(1)
    dist.all_reduce(total)
    return Result([dist.get_rank(), total.item()])
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT + "found = launch(work, 2)\nprint(found, type(found[0]) is Result)")
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[[0, 2.0], [1, 2.0]] True\n", "")


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_parent_s_end_leaves_no_process_and_no_folder(ending, tmp_path):
    script = SCRIPT + "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += "launch(lambda: (print(os.getpid()), time.sleep(100)), 2)"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        assert list(tmp_path.glob("zoo-*"))
        parent.send_signal(ending)
    assert are_gone(pids, 10) and not list(tmp_path.glob("zoo-*"))

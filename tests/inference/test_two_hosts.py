"""Tensor parallelism across two hosts: network namespaces joined by a cable, each with shared memory of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RANK = """
import torch
from tests.inference.test_tensor_parallel import check_parity, segments
from tests.models import assert_fused, tiny
from zoo.parallel import join_world

join_world(), torch.manual_seed(0)
model = check_parity(tiny("gpt2"))
assert_fused(model)
print("steps cut into at least", min(segments(model)))
"""
# The first host makes the second, and hands it one end of the cable.
HOSTS = """
set -e
host() {
  mount -t tmpfs none /dev/shm
  until ip link show cable$1 >/dev/null 2>&1; do sleep 0.1; done
  ip addr add 10.99.0.$(($1 + 1))/24 dev cable$1 && ip link set cable$1 up && ip link set lo up
  RANK=$1 GLOO_SOCKET_IFNAME=cable$1 "$PYTHON" -c "$SCRIPT"
}
export -f host
unshare --net --mount bash -ec 'host 1' & other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add cable0 type veth peer name cable1 netns $other
host 0
wait $other
"""
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]


@pytest.mark.slow
def test_a_model_split_over_two_hosts():
    trial = [*ISOLATED, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    meeting = {"MASTER_ADDR": "10.99.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "ZOO_TIMEOUT": "90"}
    environment = os.environ | meeting | {"PYTHON": sys.executable, "SCRIPT": RANK, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*ISOLATED, "bash", "-c", HOSTS],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("steps cut into at least 15") == 2  # around gloo's seven sums

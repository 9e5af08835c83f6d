"""tools/examples/shards.py, killed and resumed on other numbers of ranks, and across a network."""

import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples import TOOLS
from ranks import CONTEXT, LOOPBACK

SCRIPT, OPTIONS = str(TOOLS / "examples/shards.py"), ["--steps=30", "--every=3"]


def _example(arguments, environment, output):
    os.environ.update(environment)
    os.dup2(output.fileno(), 1)
    sys.argv = [SCRIPT, *arguments]
    runpy.run_path(SCRIPT, run_name="__main__")
    sys.stdout.flush()


def run_on(size, *arguments, until=None):
    """Its lines. After the line `until`, every rank gets SIGKILL."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    group = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    reading, writing = CONTEXT.Pipe(duplex=False)
    environments = [{**group, "RANK": str(rank), "GLOO_SOCKET_IFNAME": LOOPBACK} for rank in range(size)]
    ranks = [
        CONTEXT.Process(target=_example, args=([*OPTIONS, *arguments], each if size > 1 else {}, writing))
        for each in environments
    ]
    for each in ranks:
        each.start()
    writing.close()
    lines = []
    with reading, open(reading.fileno(), closefd=False) as output:
        for line in output:
            lines += [line.strip()] * line.startswith(("step", "accuracy"))
            if until and line.startswith(until):
                for each in ranks:
                    each.kill()
    for each in ranks:
        each.join()
    return lines


@pytest.fixture(scope="module")
def unbroken():
    lines = run_on(1)
    assert lines[-1].startswith("accuracy=0.")
    return lines


def test_killed_on_three_ranks_it_resumes_on_two_and_on_one_to_the_same_hash(unbroken, tmp_path):
    checkpoint = f"--checkpoint={tmp_path / 'run.pt'}"
    parts = [run_on(3, checkpoint, until="step 3:"), run_on(2, checkpoint, until="step "), run_on(1, checkpoint)]
    assert all(0 < len(part) < len(unbroken) and set(part) <= set(unbroken) for part in parts)
    assert [part[-1] == unbroken[-1] for part in parts] == [False, False, True]


@pytest.fixture
def namespaces():
    """Two, joined by one cable and to nothing else."""
    if not shutil.which("ip"):
        pytest.skip("it needs iproute2")
    names = [f"convdrop-{os.getpid()}-{side}" for side in range(2)]
    try:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        cable = ["link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1]]
        subprocess.run(["ip", "-n", names[0], *cable], check=True, capture_output=True)
        for side, name in enumerate(names, 1):
            for command in (f"address add 192.0.2.{side}/24 dev cable", "link set cable up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *command.split()], check=True)
        yield names
    except subprocess.CalledProcessError as error:
        pytest.skip(f"network namespaces cannot be made here: {error.stderr}")
    finally:
        for name in names:
            if Path("/run/netns", name).exists():
                subprocess.run(["ip", "netns", "delete", name], check=True)


@pytest.mark.slow
def test_it_has_that_hash_under_torchrun_across_two_network_namespaces(unbroken, namespaces):
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=192.0.2.1", "--master-port=29500"]
    machines = [{}, {"CONVDROP_ISA": "scalar", "ATEN_CPU_CAPABILITY": "default"}]
    nodes = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, sys.executable, *launch, f"--node-rank={node}", SCRIPT, *OPTIONS],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "cable", **machine},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, (name, machine) in enumerate(zip(namespaces, machines, strict=True))
    ]
    outputs = [node.communicate(timeout=600)[0] for node in nodes]
    assert ([node.returncode for node in nodes], outputs[0].splitlines()[-1]) == ([0, 0], unbroken[-1])

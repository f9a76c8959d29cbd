"""Jobs on two hosts, which are network namespaces. Only root can make those."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import WATCHDOG

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def on_hosts(tmp_path):
    """Runs Python on both hosts at once, and returns what the first prints."""
    hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holders = [subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in "ab"]
    entries = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
    for holder in holders:
        holder.stdout.readline()
    link = f"link add eth0 type veth peer name eth0 netns {holders[1].pid}\n"
    for host, enter in enumerate(entries):
        setup = f"address add 10.7.0.{host + 1}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        subprocess.run(
            [*enter, "ip", "-batch", "-"], input=link * (host == 0) + setup, text=True, check=True
        )

    def run(words):
        environment = os.environ | {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        watched = ["timeout", "-k", "5", str(WATCHDOG), sys.executable]
        jobs = [
            subprocess.Popen(
                [*enter, *watched, *words(host)], env=environment, stdout=subprocess.PIPE, text=True
            )
            for host, enter in enumerate(entries)
        ]
        outputs = [job.communicate()[0] for job in jobs]
        assert [job.returncode for job in jobs] == [0, 0]
        return outputs[0]

    yield run
    for holder in holders:
        holder.communicate()


def test_as_root_ddp_under_torchrun(on_hosts):
    torchrun = "-m torch.distributed.run --nnodes=2 --nproc-per-node=2 --master-addr=10.7.0.1"
    script = [EXAMPLES / "ddp.py", "--steps=40"]
    assert "steps/s" in on_hosts(lambda host: [*torchrun.split(), f"--node-rank={host}", *script])


def test_as_root_kmeans_under_symcoll_run(on_hosts):
    run = "-m symcoll run -n 2 --nodes 2 --rendezvous 10.7.0.1:7000"
    script = [sys.executable, EXAMPLES / "kmeans.py"]
    assert "points" in on_hosts(lambda host: [*run.split(), f"--node-rank={host}", "--", *script])

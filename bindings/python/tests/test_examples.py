"""The Python examples, each of which checks its own result; the docs' code; and torch's tests."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import WATCHDOG, launch

ROOT = Path(__file__).parents[3]


def run(*words):
    done = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, timeout=WATCHDOG
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("example", "flags", "report"),
    [("ddp", "--steps=40", "steps/s"), ("generate", "--tokens=12", "tokens/s")],
)
def test_under_torchrun(example, flags, report):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    assert report in run(*torchrun, "--nproc-per-node=2", ROOT / f"examples/{example}.py", flags)


def test_kmeans():
    done = launch(3, ROOT / "examples/kmeans.py")
    assert "60000 points" in done.stdout and done.returncode == 0, done.stderr


def test_the_package_page():
    page = (ROOT / "docs/python.md").read_text().partition("## PyTorch")[0]
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    done = launch(2, "-c", "\n".join(blocks))
    assert len(blocks) > 1 and done.returncode == 0, done.stderr


def test_part_of_torchs_own_suite():
    pattern = "_(all_reduce_sum|all_gather|broadcast|send_recv|barrier_group)$|DataParallelCPU"
    assert run(Path(__file__).with_name("torch_suite.py"), "symcoll", pattern).count(" passed") >= 6

"""Runs torch's own distributed tests on one backend, and prints each outcome.

Usage: python torch_suite.py BACKEND [PATTERN]
"""

import multiprocessing
import os
import re
import sys
import tempfile
import unittest


class AlsoGloo(str):
    """A backend's name that passes the tests' own comparisons with "gloo"."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other


def main(backend, pattern=""):
    os.environ.update(BACKEND="gloo", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch._dynamo  # noqa: F401  (every rank would import it again)
    from torch.testing._internal.common_distributed import DistTestCases

    import symcoll.torch  # noqa: F401

    for feature in ("ddp", "subgroup"):
        DistTestCases.backend_feature[feature].add("symcoll")
    from torch.testing._internal.distributed import distributed_test as theirs

    # Importing as Gloo has let through every test that Gloo runs, not only those for any backend.
    os.environ["BACKEND"], theirs.BACKEND = backend, AlsoGloo(backend)

    class Tests(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Forking saves each rank the seconds that importing torch takes.
            self._start_processes(multiprocessing.get_context("fork").Process)

    failures = 0
    for name in filter(
        re.compile(pattern).search, unittest.defaultTestLoader.getTestCaseNames(Tests)
    ):
        result = unittest.TestSuite([Tests(name)]).run(unittest.TestResult())
        problems = [text for _, text in result.errors + result.failures]
        outcome = (
            "failed"
            if problems
            else f"skipped: {result.skipped[0][1]}"
            if result.skipped
            else "passed"
        )
        print(*problems, file=sys.stderr, flush=True)
        print(f"OUTCOME {name} {outcome}", flush=True)
        failures += bool(problems)
    return failures > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        sys.exit(main(*sys.argv[1:]))

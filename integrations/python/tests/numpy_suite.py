"""Runs NumPy's own tests for its core with and without our allocator, and compares the two.

Any arguments go to pytest in place of the whole suite.
"""

import collections
import contextlib
import gc
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import pytest

import hetmem

OPTIONS = ["-qq", "--tb=short", "-p", "no:cacheprovider", "--rootdir", numpy.__path__[0]]
# NumPy's own default leaves out the slow ones too.
SUITE = ["--pyargs", "numpy._core", "-m", "not slow"]


class Outcomes:
    def __init__(self):
        self.by_test = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.by_test[report.nodeid] = report.outcome

    def pytest_collectreport(self, report):
        if not report.passed:
            self.by_test[report.nodeid] = report.outcome


def run_here(allocator, arguments):
    pool, outcomes = hetmem.Pool("host", track=True), Outcomes()
    with hetmem.numpy.use(pool) if allocator == "hetmem" else contextlib.nullcontext():
        pytest.main([*OPTIONS, *arguments], [outcomes])
    return outcomes.by_test, pool


def forget_the_tests():
    """Test modules keep arrays in their globals, and so do the caches of pytest and NumPy."""
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2].startswith("test_"):
            vars(module).clear()
    for thing in gc.get_objects():
        if type(thing).__name__ == "_lru_cache_wrapper":
            thing.cache_clear()
    while gc.collect():
        pass


def child(allocator, output, *arguments):
    outcomes, pool = run_here(allocator, arguments)
    forget_the_tests()
    usage = pool.snapshot()["usage"]
    print(pool.snapshot()["blocks"][:50])
    Path(output).write_text(json.dumps([outcomes, usage, pool.stats().live_bytes]))


def run(allocator, arguments):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "outcomes.json")
        command = [sys.executable, __file__, "--child", allocator, output, *arguments]
        subprocess.run(command, cwd=folder, check=True)
        outcomes, usage, live_bytes = json.loads(output.read_text())
    print(f"With {allocator}'s allocator: {dict(collections.Counter(outcomes.values()))}")
    return outcomes, usage, live_bytes


def main(arguments):
    theirs, _, _ = run("numpy", arguments)
    ours, usage, live_bytes = run("hetmem", arguments)
    print(f"The pool served {usage['allocations']} allocations, and has {live_bytes} bytes live.")
    differences = [
        f"{test}: {theirs.get(test)} without the pool, and {ours.get(test)} with it"
        for test in sorted(theirs | ours)
        if theirs.get(test) != ours.get(test)
    ]
    assert not differences, "\n".join(differences)
    assert "passed" in ours.values() and usage["allocations"] > 0
    assert (usage["live_blocks"], live_bytes) == (0, 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:])
    else:
        main(sys.argv[1:] or SUITE)

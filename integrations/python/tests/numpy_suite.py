"""Runs NumPy's own tests for its core with and without our allocator, and compares the two.

Any arguments go to pytest in place of the whole suite.
"""

import collections
import gc
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import pytest

import hetmem

ROOT = Path(numpy.__path__[0])
OPTIONS = ["-qq", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", f"--rootdir={ROOT}"]
# NumPy's default leaves out the slow tests too. Those of its memory policy build a handler of their
# own, and expect the default one by name.
SUITE = [f"{ROOT}/_core", "-m", "not slow", f"--ignore={ROOT}/_core/tests/test_mem_policy.py"]


class Plain:
    """A plugin that notes each test's outcome."""

    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def pytest_collectreport(self, report):
        if not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def memory(self):
        return {}


class Pooled(Plain):
    """Runs each test, with its set-up and its fixtures, on one pool."""

    def __init__(self):
        super().__init__()
        self.pool, self.instances = hetmem.Pool("host", track=True), []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        if item.instance is not None:
            self.instances.append(item.instance)
        with hetmem.numpy.use(self.pool):
            return (yield)

    def memory(self):
        # Some tests keep arrays on `self` or on their class, which pytest never lets go of.
        for holder in [*self.instances, *set(map(type, self.instances))]:
            for name, value in list(vars(holder).items()):
                if not isinstance(holder, type) or isinstance(value, numpy.ndarray):
                    delattr(holder, name)
        while gc.collect():
            pass
        return self.pool.snapshot()["usage"] | {"live_in_pool": self.pool.stats().live_bytes}


def child(kind, output, *arguments):
    plugin = globals()[kind]()
    pytest.main([*OPTIONS, *arguments], [plugin])
    Path(output).write_text(json.dumps([plugin.outcomes, plugin.memory()]))


def run(kind, arguments):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "outcomes.json")
        command = [sys.executable, __file__, "--child", kind.__name__, output, *arguments]
        subprocess.run(command, cwd=folder, check=True)
        return json.loads(output.read_text())


def main(arguments):
    (theirs, _), (ours, usage) = run(Plain, arguments), run(Pooled, arguments)
    print("With NumPy's allocator:", dict(collections.Counter(theirs.values())))
    print("With a pool:", dict(collections.Counter(ours.values())))
    print(f"Of {usage['allocations']} allocations, {usage['live_blocks']} are still live.")
    differences = {test for test in theirs | ours if theirs.get(test) != ours.get(test)}
    assert not differences, sorted(differences)
    assert "passed" in ours.values() and "failed" not in ours.values() and usage["allocations"]
    assert (usage["live_blocks"], usage["live_in_pool"]) == (0, 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:])
    else:
        main(sys.argv[1:] or SUITE)

"""Runs each test in a process of its own, since an allocator can be installed only once."""

import functools
import os
from pathlib import Path

import pytest
from rig import in_new_process, is_simulated


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    try:
        in_new_process(functools.partial(pyfuncitem.obj, **arguments))
    finally:
        if is_simulated():
            report = Path(os.environ["MEMORY_SIM_REPORT"])
            lines = report.read_text().splitlines()
            report.write_text("")
            assert not [line for line in lines if line.startswith("violation")]
    return True

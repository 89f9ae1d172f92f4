import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest


@pytest.fixture
def run_script():
    """Runs code in a new interpreter, which must end well and say nothing on stderr."""

    def run(code):
        command = [sys.executable, "-X", "dev", "-W", "ignore", "-c", textwrap.dedent(code)]
        done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.fixture
def ctrl_c():
    """Interrupts a body that would wait for a minute, from a thread that needs the GIL."""

    @contextlib.contextmanager
    def interrupted():
        # A shell starts a background job with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        began = time.monotonic()
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            yield
        assert time.monotonic() - began < 25, "the signal was noticed only after the wait"

    return interrupted

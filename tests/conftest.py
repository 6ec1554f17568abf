import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from rig.processes import Children

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "stowq",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("stowq")

# A shell's background job ignores Ctrl-C, and would hand that down to the children under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def children():
    """Starts child processes, and kills them when the test ends."""
    with Children() as started:
        yield started


@pytest.fixture
def memory_path():
    """`tmp_path`, in memory if the system allows, for a test that would spend its time in syncs."""
    with TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as directory:
        yield Path(directory)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A parallel run breaks down over a captured log line that is not Unicode."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report

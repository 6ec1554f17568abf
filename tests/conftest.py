import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from rig.processes import Children
from rig.systems import LINUX, WINDOWS

# All that runs on systems other than Linux. The rest mounts disks, traces calls or needs a server.
_PORTABLE = (
    "queue/contract",
    "bus/contract",
    "tasks/contract",
    "tasks/test_fresh_processes.py",
    "faults/test_storms.py",
    "format/test_version_1.py",
    "format/test_version_2.py",
    "systems",
    "threads",
)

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


def pytest_ignore_collect(collection_path):
    portable = (Path(__file__).parent / each for each in _PORTABLE)
    if LINUX or any(
        collection_path.is_relative_to(each) or each.is_relative_to(collection_path)
        for each in portable
    ):
        return None
    return True


def pytest_collection_modifyitems(config, items):
    def can_run(item):
        marks = {mark.name for mark in item.iter_markers()}
        is_on_nats = hasattr(item, "callspec") and item.callspec.params.get("backend") == "nats"
        return not (
            ("windows" in marks and not WINDOWS)
            or ("posix" in marks and WINDOWS)
            or (("linux" in marks or is_on_nats) and not LINUX)
        )

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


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

"""Runs every test here on every back end.

A back end is a file in backends/ with three names:

- `fresh(request)`: a context manager around one test. It yields the text to give `stowq.Tasks`,
  for a location at which nothing is stored yet.
- `UNSUPPORTED`: `{pattern: reason}`. These tests pass only by raising `stowq.Unsupported`.
- `EXEMPT`: `{pattern: reason}`. These tests do not run.

A pattern is a shell pattern for a test's file and name without their `test_`, such as "keys::*".
"""

import runpy
from fnmatch import fnmatch
from pathlib import Path

import pytest

import stowq
from rig.systems import LINUX

_BACKENDS = {
    path.stem: runpy.run_path(str(path)) for path in Path(__file__).parent.glob("backends/*.py")
}


def _is_in(table, backend, test):
    name = "::".join(part.removeprefix("test_") for part in (test.path.stem, test.originalname))
    return any(fnmatch(name, pattern) for pattern in _BACKENDS[backend][table])


def pytest_generate_tests(metafunc):
    chosen = [each for each in _BACKENDS if not _is_in("EXEMPT", each, metafunc.definition)]
    metafunc.parametrize("backend", sorted(chosen))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if _is_in("UNSUPPORTED", item.callspec.params["backend"], item):
        with pytest.raises(stowq.Unsupported):
            yield
        return None
    return (yield)


@pytest.fixture(autouse=True)
def location(request, backend):
    with _BACKENDS[backend]["fresh"](request) as text:
        yield text


@pytest.fixture(autouse=True)
def threads_in_place_of_forks(monkeypatch):
    """Only a fork has a test's own functions. Elsewhere `project` has the real processes."""
    worker = stowq.Tasks.worker

    def in_threads(app, *, processes=1, concurrency=1, **options):
        return worker(app, processes=0, concurrency=max(processes, 1) * concurrency, **options)

    if not LINUX:
        monkeypatch.setattr(stowq.Tasks, "worker", in_threads)

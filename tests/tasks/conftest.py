"""An application on a fresh location, and ways to see what its worker processes did."""

import inspect
import json
import os
import sys
import time
from contextlib import ExitStack

import pytest

import stowq
from rig import logs
from rig.waiting import DEADLINE, eventually

_PRELUDE = """\
import asyncio, json, os, pathlib, runpy, signal, subprocess, sys, time
import stowq
from stowq.tasks import current_job
from stowq.tasks._worker import supervisor

supervisor._LEAVE_SECONDS = {deadline}

_append = runpy.run_path({logs!r})["append"]

def note(value):
    _append({notes!r}, json.dumps(value))

def wait_at_gate():
    while not os.path.exists({gate!r}):
        time.sleep(0.005)

app = stowq.Tasks({location!r})
"""


class Trail:
    """Notes that any process can add to, and a gate at which jobs wait until the test opens it."""

    def __init__(self, folder):
        self.path = folder / "notes"
        self.gate = folder / "gate"
        self.path.touch()

    def note(self, value):
        logs.append(self.path, json.dumps(value))

    @property
    def notes(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    def wait_for(self, count):
        """The notes, once there are at least `count`."""
        __tracebackhide__ = True
        eventually(lambda: len(self.notes) >= count, what=f"{count} notes")
        return self.notes

    def open_gate(self):
        self.gate.touch()

    def wait_at_gate(self):
        eventually(self.gate.exists, timeout=2 * DEADLINE)


class Project:
    """The module `jobs` in a directory, for commands that run in other processes."""

    def __init__(self, folder, location, trail, children):
        self.folder = folder
        self._children = children
        paths = {"notes": str(trail.path), "gate": str(trail.gate), "logs": logs.__file__}
        self._prelude = _PRELUDE.format(**paths, location=location, deadline=DEADLINE)
        self.apps = []

    def source(self, text):
        return self._prelude + inspect.cleandoc(text) + "\n"

    def write(self, source, name="jobs"):
        """Save the module, and return it as this process would import it."""
        path = self.folder / f"{name.replace('.', os.sep)}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(self.source(source))
        module = type(sys)(name)
        module.__file__ = str(path)
        exec(compile(path.read_text(), path, "exec"), vars(module))
        self.apps.append(module.app)
        return module

    def stowq(self, *args):
        return self._children.stowq(*args, cwd=self.folder, env={"PYTHONDONTWRITEBYTECODE": "1"})

    def worker(self, *options, module="jobs"):
        """`stowq worker`, once it is ready."""
        worker = self.stowq("worker", f"{module}:app", *options)
        eventually(lambda: "worker ready" in worker.stderr or not worker.alive, what="the worker")
        assert "worker ready" in worker.stderr, worker.stderr
        return worker

    def burst(self, *options, module="jobs"):
        """The log of `stowq worker --burst`."""
        worker = self.stowq("worker", f"{module}:app", "--burst", *options)
        worker.finish()
        return worker.stderr


@pytest.fixture(autouse=True)
def time_to_leave(monkeypatch):
    """A process that must leave does so by itself, and is not killed first for being slow."""
    monkeypatch.setattr("stowq.tasks._worker.supervisor._LEAVE_SECONDS", DEADLINE)
    monkeypatch.setattr("stowq.tasks._worker.process._IDLE_LEAVE_SECONDS", DEADLINE)


@pytest.fixture
def location(tmp_path):
    return str(tmp_path / "tasks")


@pytest.fixture
def make_app(location):
    """Makes another application on the test's location, with any options."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(stowq.Tasks(location, **options))


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def trail(tmp_path):
    return Trail(tmp_path)


@pytest.fixture
def project(tmp_path, location, trail, children):
    project = Project(tmp_path, location, trail, children)
    yield project
    for app in project.apps:
        app.close()


@pytest.fixture
def forever():
    """A function that never returns."""
    return lambda: time.sleep(10 * DEADLINE)

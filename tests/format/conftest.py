"""Opening what a release stored. Every later release must pass the tests in its folder."""

import json
import subprocess
import time
from pathlib import Path

import pytest

from rig import faketime, jetstream


@pytest.fixture
def unpack(request, tmp_path, monkeypatch):
    """Unpacks an archive beside the test into the working directory, and returns its facts."""
    folder = tmp_path / "stored"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def unpack(name):
        archive = request.path.with_name(f"{name}.tar.gz")
        subprocess.run(["tar", "--warning=no-timestamp", "-xpf", archive], check=True)
        return json.loads((folder / "facts.json").read_text())

    return unpack


@pytest.fixture
def on_nats(unpack, children, tmp_path):
    """The URL of a server that has the stored streams, and their facts."""
    facts, server = unpack("nats"), jetstream.Server(children, tmp_path)
    (tmp_path / server.name).symlink_to(Path.cwd())
    return server.start().url, facts


@pytest.fixture(params=["directory", "nats"])
def stored(request, unpack):
    """Gives the location of the stored "bus" or "tasks" on each back end, and its facts."""

    def stored(kind):
        if request.param == "directory":
            return kind, unpack(kind)
        url, facts = request.getfixturevalue("on_nats")
        return f"{url}/{kind}", facts

    return stored


@pytest.fixture
def clock_at():
    """Gives the variables that set a child's clock a second past the moment of some facts."""
    return lambda facts: faketime.shifted_by(facts["time"] + 1 - time.time())


@pytest.fixture
def a_moment_later(children, clock_at):
    """Runs code whose clock is a second past the moment at which the release stopped."""
    return lambda function, facts: children.python(function, facts, env=clock_at(facts)).finish()

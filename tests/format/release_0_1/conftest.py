"""What stowq 0.1 stored and documented. Every later release must pass these tests."""

import glob
import json
import subprocess
import time
from pathlib import Path

import pytest

from rig import jetstream, needs


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpacks one of make.py's archives into the working directory, and returns its facts."""
    folder = tmp_path / "stored"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def unpack(name):
        archive = Path(__file__).with_name(f"{name}.tar.gz")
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
def a_moment_later(children):
    """Runs code whose clock is a second past the moment at which 0.1 stopped."""
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    if not libraries:
        needs.lacking("needs libfaketime")

    def run(function, facts):
        clock = {
            "LD_PRELOAD": libraries[0],
            "FAKETIME": f"{facts['time'] + 1 - time.time():+.0f}",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        children.python(function, facts, env=clock).finish()

    return run

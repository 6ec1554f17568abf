"""The `stowq` command, run to its end as a shell would run it."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rig.systems import STOWQ_COMMAND
from rig.waiting import DEADLINE

STOWQ = Path(sys.executable).with_name("stowq")


@dataclass(frozen=True)
class Outcome:
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()

    @property
    def lines(self):
        return self.out.splitlines()

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.raw.splitlines()]


def sh(*args, input=b"", status=0, env=None):
    """Run `stowq *args`, and assert its exit status. `input` is text, bytes or a file's path."""
    __tracebackhide__ = True
    command = [*STOWQ_COMMAND, *map(str, args)]
    options = {"capture_output": True, "timeout": DEADLINE, "env": os.environ | (env or {})}
    if isinstance(input, Path):
        with input.open("rb") as file:
            done = subprocess.run(command, stdin=file, **options)
    else:
        data = input.encode() if isinstance(input, str) else input
        done = subprocess.run(command, input=data, **options)
    err = done.stderr.decode()
    assert done.returncode == status, f"exit status {done.returncode}:\n{done.stdout!r}\n{err}"
    assert "Traceback" not in err, err
    return Outcome(done.stdout, err)


def on_terminal(*args, typed=b""):
    """All that `stowq *args` writes to a terminal at which `typed` is typed."""
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([STOWQ, *map(str, args)], **streams), open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        terminal.write(typed)
        shown = b""
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while chunk := terminal.read(65536):
                shown += chunk
    return shown.decode()

"""Other Unix users for a test to act as. They need no account, and have no privilege."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from rig import needs
from rig.processes import Children
from rig.shell import STOWQ, Outcome
from rig.waiting import DEADLINE

_LOGIN = Path(__file__).with_name("login.py")
_CHECKOUT = Path(__file__).parents[2]

TEAM = 54320


@dataclass(frozen=True)
class User:
    """Its primary group has the number of its `uid`, and `groups` are its others."""

    uid: int
    groups: tuple[int, ...] = ()
    umask: int = 0o022

    def command(self, *command):
        """The command line that runs `command` as this user, in the same process."""
        needs.root()
        needed = [sys.prefix, sys.base_prefix, _CHECKOUT, *filter(os.path.isabs, sys.path)]
        who = repr((self.uid, self.groups, self.umask, [os.fspath(path) for path in needed]))
        return [sys.executable, "-I", "-S", _LOGIN, who, *map(str, command)]

    def children(self, children):
        """A `Children` whose processes run as this user, and end with `children`."""
        return children.enter_context(_ChildrenOf(self))

    def sh(self, *args, input="", status=0):
        """Run `stowq *args` as this user, and assert its exit status."""
        __tracebackhide__ = True
        done = subprocess.run(
            self.command(STOWQ, *args), input=input.encode(), capture_output=True, timeout=DEADLINE
        )
        err = done.stderr.decode()
        assert done.returncode == status, f"exit status {done.returncode}:\n{done.stdout!r}\n{err}"
        assert "Traceback" not in err, err
        return Outcome(done.stdout, err)


OWNER = User(54321, (TEAM,))
COLLEAGUE = User(54322, (TEAM,))
OUTSIDER = User(54323)


class _ChildrenOf(Children):
    def __init__(self, user):
        super().__init__()
        self._user = user

    def start(self, *command, **options):
        return super().start(*self._user.command(*command), **options)


@contextmanager
def folder(*, uid=0, gid=TEAM, mode=0o2775):
    """A temporary folder that every user can reach, as they cannot reach `tmp_path`."""
    needs.root()
    with TemporaryDirectory(dir="/tmp", prefix="stowq-users-") as name:
        os.chown(name, uid, gid)
        os.chmod(name, mode)
        yield Path(name)

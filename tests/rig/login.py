"""The script behind `rig.users`: it becomes another user, and runs a command.

Python and the checkout may lie below folders that only root can enter. In a mount namespace of its
own, the script covers each such folder with an open one that holds only the needed entries.
"""

import ast
import ctypes
import os
import stat
import sys
from pathlib import Path

CLONE_NEWNS = 0x20000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
OPEN_TO_ALL = stat.S_IROTH | stat.S_IXOTH

libc = ctypes.CDLL(None, use_errno=True)


def check(result, what):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def mount(source, target, kind, flags, options=None):
    names = os.fsencode(source), os.fsencode(target)
    check(libc.mount(*names, kind, ctypes.c_ulong(flags), options), str(target))


def cover(folder, names):
    hidden = Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")
    mount("tmpfs", folder, b"tmpfs", 0, b"mode=755")
    for name in names:
        source, target = hidden / name, folder / name
        if source.is_symlink():
            target.symlink_to(source.readlink())
        else:
            target.mkdir() if source.is_dir() else target.touch()
            mount(source, target, None, MS_BIND | MS_REC)


def open_the_way(needed):
    entries = {}
    for path in filter(Path.is_dir, {*needed, *map(Path.resolve, needed)}):
        entries.setdefault(path, set()).update(os.listdir(path))
        for step in (path, *path.parents[:-1]):
            entries.setdefault(step.parent, set()).add(step.name)
    for folder in sorted(entries):
        if folder.stat().st_mode & OPEN_TO_ALL != OPEN_TO_ALL:
            cover(folder, entries[folder])


def main(who, *command):
    uid, groups, umask, needed = ast.literal_eval(who)
    check(libc.unshare(CLONE_NEWNS), "unshare")
    # No mount below reaches the rest of the machine.
    mount("none", "/", None, MS_REC | MS_SLAVE)
    open_the_way([Path(path) for path in needed])
    os.chdir(os.getcwd())
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)
    os.umask(umask)
    os.execvpe(command[0], command, os.environ | {"HOME": "/nonexistent"})


if __name__ == "__main__":
    main(*sys.argv[1:])

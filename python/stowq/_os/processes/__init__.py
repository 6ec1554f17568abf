"""Child processes: start one, talk to it, and end it with all that it has started.

A child's standard input is empty, and Ctrl-C reaches only its parent. "Its programs" are the
processes that descend from it, but for those that have detached themselves.
"""

import mmap
import os
import sys
from typing import TypeAlias

from stowq._os.processes.children import Channel, Program, exit_now, flush_output

if sys.platform == "win32":
    from stowq._os.processes import windows as _system
else:
    from stowq._os.processes import posix as _system

__all__ = [
    "CAN_FORK",
    "DESCRIPTORS_PER_CHILD",
    "Channel",
    "Child",
    "Parent",
    "SharedMemory",
    "end_self",
    "exit_now",
    "flush_output",
    "kill",
    "memory_in_use",
    "programs",
    "reap_orphans",
]

DESCRIPTORS_PER_CHILD = 3

SharedMemory: TypeAlias = mmap.mmap
Child: TypeAlias = _system.Child
Parent: TypeAlias = _system.Parent

CAN_FORK = _system.CAN_FORK
end_self, kill, reap_orphans = _system.end_self, _system.kill, _system.reap_orphans
memory_in_use = _system.memory_in_use


def programs() -> dict[Program, list[int]]:
    """Those that we started or that have lost their parent, each with its tree of processes."""
    table = _system.relatives()
    table.pop(os.getpid(), None)
    trees: dict[Program, list[int]] = {}
    for pid, root in table.items():
        while root.parent in table:
            root = table[root.parent]
        trees.setdefault(root, []).append(pid)
    return trees

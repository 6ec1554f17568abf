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
    from stowq._os.processes.windows import (
        CAN_FORK,
        Child,
        Parent,
        end_self,
        kill,
        memory_in_use,
        reap_orphans,
        relatives,
    )
else:
    from stowq._os.processes.posix import (
        CAN_FORK,
        Child,
        Parent,
        end_self,
        kill,
        memory_in_use,
        reap_orphans,
        relatives,
    )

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


def programs() -> dict[Program, list[int]]:
    """Those that we started or that have lost their parent, each with its tree of processes."""
    table = relatives()
    table.pop(os.getpid(), None)
    trees: dict[Program, list[int]] = {}
    for pid, root in table.items():
        while root.parent in table:
            root = table[root.parent]
        trees.setdefault(root, []).append(pid)
    return trees

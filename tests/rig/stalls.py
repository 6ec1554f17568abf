"""A process that is stopped while it holds a queue's lock."""

import stowq
from rig import signals

_BUSY = """
import sys, stowq
queue = stowq.Queue(sys.argv[1], create=False)
print("open")
while True:
    queue.groups
"""


def stall(children, path):
    """Start a process, and stop it again and again until that is inside the lock. Returns it."""
    holder = children.python(_BUSY, path)
    holder.expect("open")
    with stowq.Queue(path, create=False) as probe:
        while True:
            holder.signal(signals.STOP)
            try:
                probe.sync(timeout=0)
            except stowq.Stalled:
                return holder
            holder.signal(signals.CONTINUE)

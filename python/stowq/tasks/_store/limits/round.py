"""`Round`: the tenants that have had a start from a task's own limit, at one priority of a queue.

The queue's turns count the jobs of all tasks. By those alone, a tenant whose other jobs keep
running would be last in line whenever the limit allows a start, and would never get one.
"""

import os
import struct
from contextlib import suppress

from stowq._os.files import write_at
from stowq.tasks._store.limits.files import DIGEST_BYTES, digest, opened, read_all

# The file is read at every start. Beyond so many tenants, the queue's turns alone decide.
MOST_TENANTS = 10_000
_HEADER = struct.Struct("<QQ")


class Round:
    """Each tenant whose job was stored before the round began gets one start in it.

    The file holds the round's number, the queue's tip at its beginning, and the tenants' digests.
    A round that is lost, or that a full disk cannot record, costs only some fairness.
    """

    def __init__(self, path: str) -> None:
        self.path, stored = path, b""
        with suppress(OSError), opened(path) as file:
            stored = read_all(file)
        self.number, self._end = _HEADER.unpack_from(stored.ljust(_HEADER.size, b"\0"))
        self._served = stored[_HEADER.size :]

    @property
    def is_open(self) -> bool:
        return 0 < len(self._served) < MOST_TENANTS * DIGEST_BYTES

    def has_turn(self, tenant: str | None, position: int) -> bool:
        return position < self._end and digest("", tenant) not in self._served

    def add(self, tenant: str | None) -> None:
        """The caller holds the task's lock."""
        with suppress(OSError), opened(self.path) as file:
            write_at(file, digest("", tenant), os.fstat(file).st_size)

    def begin_next(self, tip: int, tenant: str | None) -> None:
        """With a start for `tenant`. The caller holds the task's lock."""
        content = _HEADER.pack((self.number + 1) % 2**64, tip) + digest("", tenant)
        with suppress(OSError), opened(self.path) as file:
            os.ftruncate(file, write_at(file, content, 0))

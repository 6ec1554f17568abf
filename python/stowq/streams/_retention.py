"""Retention. The queue's own `keep` does it, except that with no group nothing is ever settled."""

from __future__ import annotations

import secrets
from datetime import UTC, datetime, timedelta
from typing import Any

from stowq._queue.queue import Queue

_SWEEPER = "_retention-"


def groups(queue: Queue[Any]) -> list[str]:
    """The groups of relays and of other programs."""
    return [name for name in queue.groups if not name.startswith(_SWEEPER)]


def first_kept(queue: Queue[Any], retention: timedelta) -> int:
    """Where the stream starts. Files go whole, so expired messages may be stored before that."""
    floors = [queue._inner.backlog(group)[0] for group in groups(queue)]
    return min([queue._inner.locate(datetime.now(UTC) - retention), *floors])


def apply(queue: Queue[Any], retention: timedelta) -> None:
    """Delete the files that hold only what has expired."""
    start = first_kept(queue, retention)
    if not queue._inner.count(0, start):
        return
    if groups(queue):
        queue.sync()
        return
    # Not `max_age`, which would also drop the backlog of a group that appears later.
    sweeper = _SWEEPER + secrets.token_hex(4)
    queue._inner.add_private_group(sweeper, start)
    try:
        queue.sync()
    finally:
        queue.remove_group(sweeper)

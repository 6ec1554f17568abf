"""Jobs as a tool sees them, without the application."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from stowq._native import Item
from stowq._queue.closing import Closing
from stowq.tasks import _ids
from stowq.tasks._app import DEFAULT_KEEP_RESULTS
from stowq.tasks._job import Job, find_job
from stowq.tasks._storage import NAME_HEADER, NONCE_HEADER, TASK_HEADER, Storage, opener

if TYPE_CHECKING:
    from stowq._backend.queue import Record


def as_new_job(item: Item[bytes]) -> Item[bytes]:
    """An exported job with an id of its own, so that no worker takes it for the original's twin.

    A message that is no job comes back as it is.
    """
    headers = dict(item.headers or {})
    name = headers.pop(NAME_HEADER, "")
    if TASK_HEADER not in headers:
        return item
    headers[NONCE_HEADER] = _ids.new_nonce()
    dedup_id = None if item.dedup_id == name else item.dedup_id
    return Item(item.value, key=item.key, headers=headers, delay=item.delay, dedup_id=dedup_id)


class JobIds(Closing):
    """Goes between ids and jobs at a location that exists already."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._storage = Storage(
            location, opener(location, create=False), keep_results=DEFAULT_KEEP_RESULTS
        )

    def of(self, queue: str, record: Record[Any]) -> str:
        return self._storage.id_of(queue, record)

    def job(self, job_id: str) -> Job[Any]:
        """A job whose result comes back as plain data."""
        return find_job(self._storage, job_id, lambda name: None)

    def close(self) -> None:
        self._storage.close()

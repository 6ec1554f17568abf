"""One location's store, opened at first use, with the application's settings and clock."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from stowq._backend.location import remote, shown
from stowq._backend.tasks import Result, Store
from stowq.tasks import _ids

if TYPE_CHECKING:
    from stowq._backend.queue import Queue, Record

TASK_HEADER: Final = "task"
NAME_HEADER: Final = "job"
"""Only on a job that was named before it was stored."""
NONCE_HEADER: Final = "job-nonce"
POSITIONAL_HEADER: Final = "job-positional"
OWN_HEADERS: Final = frozenset({TASK_HEADER, NAME_HEADER, NONCE_HEADER, POSITIONAL_HEADER})
# Room for results is set aside for this many jobs at a time, and checked at least this often.
_JOBS_AHEAD, _ROOM_SECONDS = 1000, 1.0


def place_of(record: Record[Any]) -> _ids.Place:
    headers = record.headers
    if NAME_HEADER in headers:
        return headers[NAME_HEADER]
    if NONCE_HEADER in headers:
        return _ids.Stamped(record.position, headers[NONCE_HEADER])
    return record.position


def opener(location: str | os.PathLike[str], *, create: bool) -> Callable[[], Store]:
    """The function that opens `location`. A relative path is fixed now."""
    text = os.fspath(location)
    if not isinstance(text, str):
        raise TypeError("the location must be text or a Path, not bytes")
    if back_end := remote(text):
        return partial(back_end.open_tasks, text, create=create)
    if not text or "\0" in text:
        raise ValueError(f"the location must name a directory or a URL, not {text!r}")
    return partial(_open_directory, os.path.join(os.getcwd(), text), create)


def _open_directory(path: str, create: bool) -> Store:
    from stowq.tasks._directory.store import DirectoryStore

    return DirectoryStore(path, create=create)


class Storage:
    has_workers = True

    def __init__(
        self,
        location: str | os.PathLike[str],
        open_store: Callable[[], Store],
        *,
        keep_results: float,
        max_results: int | None = None,
        max_dead: int | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.shown = shown(location)
        self.keep_results = keep_results
        self.max_results = max_results
        self.max_dead = max_dead
        self.now = clock
        self._open_store = open_store
        self._opened: dict[None, Store] = {}
        self._queues: dict[str, Queue[Any]] = {}
        self._room: dict[str, tuple[int, float]] = {}
        """For each queue: for how many more jobs room was set aside, and until when that counts."""

    @property
    def store(self) -> Store:
        if not self._opened:
            # With no lock, there is none for a fork to inherit.
            store = self._open_store()
            if self._opened.setdefault(None, store) is not store:
                store.close()
        return self._opened[None]

    def queue(self, name: str) -> Queue[Any]:
        """The queue `name`, made if it is missing."""
        if name not in self._queues:
            queue = self.store.queue(name)
            if self.max_dead is not None and queue.options["max_dead"] != self.max_dead:
                queue.configure(max_dead=self.max_dead)
            self._queues[name] = queue
        return self._queues[name]

    async def queue_async(self, name: str) -> Queue[Any]:
        if name in self._queues:
            return self._queues[name]
        from asyncio import to_thread

        return await to_thread(self.queue, name)

    def queue_for(self, name: str, jobs: int) -> Queue[Any]:
        """The queue in which to store `jobs` jobs, once there is room for their results."""
        queue = self.queue(name)
        if not self._takes_room(name, jobs):
            self._room.pop(name, None)
            self.store.make_room(name, jobs + _JOBS_AHEAD, most=self._most_results)
            self._room[name] = _JOBS_AHEAD, time.monotonic() + _ROOM_SECONDS
        return queue

    async def queue_for_async(self, name: str, jobs: int) -> Queue[Any]:
        if self._takes_room(name, jobs):
            return self._queues[name]
        from asyncio import to_thread

        return await to_thread(self.queue_for, name, jobs)

    def fit_room(self) -> None:
        """Set aside what the backlogs of the open queues need, and give back the rest."""
        most = sys.maxsize if self._most_results is None else self._most_results
        queues = dict(self._queues)
        self.store.fit_room(
            {name: min(each._inner.backlog()[1], most) for name, each in queues.items()}
        )

    def job_id(self, queue: str, place: _ids.Place) -> str:
        return _ids.job_id(self.store.secret, queue, place)

    def id_of(self, queue: str, record: Record[Any]) -> str:
        return self.job_id(queue, place_of(record))

    def put_results(self, results: Sequence[Result], *, replace: bool) -> None:
        if self._most_results != 0:
            self.store.results.put(results, replace=replace, keep_newest=self.max_results)

    def close(self) -> None:
        self._room.clear()
        self._queues.clear()
        if store := self._opened.pop(None, None):
            store.close()

    @property
    def _most_results(self) -> int | None:
        return self.max_results if self.keep_results else 0

    def _takes_room(self, name: str, jobs: int) -> bool:
        """Count `jobs` against the room that this process has set aside, if that is enough."""
        left, until = self._room.get(name, (0, 0.0))
        if jobs > left or time.monotonic() > until:
            return False
        self._room[name] = left - jobs, until
        return True

"""Cron schedules. Each has two marks, on which all workers agree.

One is the moment up to which its ticks have been dealt with. The other lists its jobs that have not
ended, so that a tick adds none while one of them waits. A job is listed before it is stored, and
whoever finds it listed but not stored stores it, so no race and no kill loses or doubles a tick.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from stowq.tasks import _ids
from stowq.tasks._status import place_at
from stowq.tasks._storage import NAME_HEADER, TASK_HEADER, Storage

if TYPE_CHECKING:
    from stowq.tasks._context import RunningJob
    from stowq.tasks._task import Task
    from stowq.tasks._timetable import Timetable

# A mark that is further ahead comes from a clock that has since been mended, and starts anew.
_CLOCK_SKEW = 3600


class _Listed(msgspec.Struct, array_like=True):
    name: str
    position: int | None = None
    """None until it is stored."""
    started: int = 0
    """The last attempt that got past the task's limits."""


class Schedule:
    def __init__(self, task: Task[..., Any], timetable: Timetable) -> None:
        self.task = task
        self.name = f"cron {task.name} {timetable}"
        self._timetable = timetable
        # A job in a queue that the task has left may never run, and must not hold up the others.
        self._list_name = f"{self.name} in {task.queue}"
        self._is_limited = task.concurrency is not None or task.rate_limit is not None

    def fire(self, storage: Storage) -> float:
        """Deal with the ticks that have come since the mark, and return when the next comes."""
        marks, now = storage.store.marks, storage.now()
        while True:
            # In this order, so that the list is never of a later tick than the mark leads to.
            listed, mark = marks.read(self._list_name), marks.read(self.name)
            jobs = _decode(listed)
            if mark is None or float(mark) >= now + _CLOCK_SKEW:
                # By a clock that was fast, a listed job's retry may be years away.
                if not jobs or self._replace(storage, listed, []):
                    marks.swap(self.name, mark, repr(now))
            elif jobs and jobs[-1].position is None:
                jobs[-1].position = self._store(storage, jobs[-1].name)
                self._replace(storage, listed, jobs)
            elif (tick := self._timetable.after(float(mark))) > now:
                return tick
            elif (with_tick := self._with_job_for(tick, jobs, storage)) is not None:
                self._replace(storage, listed, with_tick)
            else:
                marks.swap(self.name, mark, repr(now))

    def note_start(self, job: RunningJob) -> None:
        """A worker also holds a job while it checks its limits, so "held" is not yet "started"."""
        if not self._is_limited:
            return
        storage, name = job._storage, job._message.headers.get(NAME_HEADER)
        while name is not None:
            jobs = _decode(listed := storage.store.marks.read(self._list_name))
            if (own := next((each for each in jobs if each.name == name), None)) is None:
                return
            own.started = job.attempt
            if self._replace(storage, listed, jobs):
                return

    def _with_job_for(
        self, tick: float, jobs: list[_Listed], storage: Storage
    ) -> list[_Listed] | None:
        """The list with a new job and without those that have ended, or None if none is needed."""
        # Whoever read the same mark makes the same name, and a name runs once.
        name = _ids.name_for(tick, self.name.encode())
        if any(job.name == name for job in jobs):
            return None
        running = []
        for job in jobs:
            assert job.position is not None
            progress = storage.queue(self.task.queue)._inner.progress(job.position)
            if progress is None or progress.state in ("settled", "dead"):
                continue
            if place_at(storage, self.task.queue, job.position) != job.name:
                continue  # The queue was restored or made anew, and this is another job.
            if progress.state != "held" or (self._is_limited and job.started != progress.attempts):
                return None
            running.append(job)
        return [*running, _Listed(name)]

    def _store(self, storage: Storage, name: str) -> int:
        task = self.task
        body, headers = task._signature.encode_call((), {})
        position = storage.queue(task.queue).enqueue(
            body, headers=headers | {TASK_HEADER: task.name, NAME_HEADER: name}, dedup_id=name
        )
        return storage.store.marks.bind(task.queue, {name: position})[name]

    def _replace(self, storage: Storage, listed: str | None, jobs: list[_Listed]) -> bool:
        return storage.store.marks.swap(self._list_name, listed, msgspec.json.encode(jobs).decode())


def _decode(listed: str | None) -> list[_Listed]:
    return msgspec.json.decode(listed, type=list[_Listed]) if listed else []

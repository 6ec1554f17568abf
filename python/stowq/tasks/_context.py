"""What a running task, or a hook, can learn about its job."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from stowq.tasks._storage import OWN_HEADERS, Storage

if TYPE_CHECKING:
    from stowq._backend.queue import Message
    from stowq.tasks._task import Task


class RunningJob:
    """One attempt at a job."""

    __slots__ = (
        "_end_turn",
        "_free_slot",
        "_message",
        "_started",
        "_storage",
        "_task",
        "attempt",
        "is_last_attempt",
        "queue",
        "task",
    )

    def __init__(
        self, storage: Storage, queue: str, message: Message[Any], task: Task[..., Any]
    ) -> None:
        self.queue = queue
        """The name of its queue."""
        self.task = task.name
        """The name of its task."""
        claims, allowed = message.attempt, task._attempts
        self.is_last_attempt = allowed is not None and claims >= allowed
        """Whether the job is dead if this attempt fails."""
        # The claim that finds the last attempt to have died is no attempt itself.
        self.attempt = claims if allowed is None or claims < allowed else allowed
        """1 at first. An attempt that a shutdown cut short is made again under its number."""
        self._storage = storage
        self._message = message
        self._task = task
        self._started = storage.now()
        self._free_slot: Any = None
        self._end_turn: Any = None

    @property
    def id(self) -> str:
        """The same for every attempt, so it can serve as an idempotency key."""
        return self._storage.id_of(self.queue, self._message)

    @property
    def key(self) -> str | None:
        return self._message.key

    @property
    def headers(self) -> dict[str, str]:
        """What `using(headers=...)` and the `around_enqueue` hooks gave it."""
        stored = self._message.headers
        return {name: stored[name] for name in stored.keys() - OWN_HEADERS}

    @property
    def enqueued_at(self) -> datetime:
        return self._message.timestamp

    def __repr__(self) -> str:
        return f"<stowq.tasks.RunningJob {self.id} of {self.task}, attempt {self.attempt}>"


@dataclass(frozen=True, slots=True)
class OutgoingJob:
    """A job, or a batch of them, about to be stored. A hook may add to its `headers`."""

    task: str
    queue: str
    headers: dict[str, str]


running: ContextVar[RunningJob | None] = ContextVar("stowq_job", default=None)


def current_job() -> RunningJob | None:
    """The job that the caller is part of, or None if its task was called as a plain function."""
    return running.get()

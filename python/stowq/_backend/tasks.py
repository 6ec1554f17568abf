"""All that ties tasks to one machine: queues, results, records, marks, limits and workers.

A job is a message in the group "default" of a named queue, and is known by that queue's name and
its position. A store is thread-safe, and works after `fork`. Its waits for other processes keep
`stall_timeout`. Queue names match `[A-Za-z0-9][A-Za-z0-9_-]*`; other names are any text.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from stowq._backend.queue import Message, Queue, Reader, Record
from stowq._queue.readers import Readers

T = TypeVar("T")

NOWHERE = -1
"""Stands for a position where a job has none. It can be bound, watched and announced."""
PRUNE_SECONDS = 60
"""How often a worker calls `Store.prune`."""


class Result(NamedTuple):
    queue: str
    position: int
    expires: float
    """Unix time, or infinity. The caller hides an expired result until `prune` deletes it."""
    body: bytes


class Results(Protocol):
    """How jobs ended, and wake-ups for those who wait for that."""

    @property
    def max_bytes(self) -> int:
        """The largest body that `put` takes."""

    def put(self, results: Sequence[Result], *, replace: bool, keep_newest: int | None) -> None:
        """Store durably. Without `replace`, a job's earlier result stands.

        Then all but the `keep_newest` results that were stored last, in any queue, are deleted.
        """

    def get(self, queue: str, position: int) -> Result | None: ...

    def get_many(self, jobs: Sequence[tuple[str, int]]) -> list[Result | None]:
        """`get` for each queue and position."""

    def since(self, number: int, limit: int) -> list[tuple[int, Result]]:
        """Some results with a number above `number`, lowest first. Empty only if there is none.

        Numbers start at 1, and rise in the order of storing. A replaced result may keep its own.
        """

    def forgotten(self, queue: str) -> int:
        """No result at a higher position was ever deleted. It may err upwards."""

    def announce(self, queue: str, positions: Iterable[int]) -> None:
        """Wake the watchers of these jobs in every process. A wake-up may be lost, but seldom."""

    def watch(
        self, queue: str, position: int, wake: Callable[[], object]
    ) -> AbstractContextManager[object]:
        """Once entered, call `wake` from any thread at each announcement, or for no reason."""


Key: TypeAlias = tuple[str, str, str]
"""A record's kind, owner and item. A kind is a lower-case word. The others are any text of up to
2,000 characters, and may be empty."""

ABSENT = 0
"""The revision of a key that has no record, because it was never written or was deleted."""


class Entry(NamedTuple):
    """A record as it is stored."""

    key: Key
    body: bytes
    revision: int
    """Above that of every earlier write to the store, whatever its key."""


class Change(NamedTuple):
    key: Key
    body: bytes | None
    """None deletes the record, and leaves nothing behind."""
    over: int | None = None
    """Make the change only if this is the key's revision. None makes it in any case."""
    review: float | None = None
    """The Unix time from which `due` lists the record. None is never."""


class Records(Protocol):
    """Durable values with compare-and-swap, on which workflows, names, steps and schedules stand.

    Every read sees every write that has returned. No call is atomic over several keys, and any
    may be given 100,000 of them. A body may be as large as a result's, and a few bytes more.
    """

    def read(self, keys: Sequence[Key], *, head: int | None = None) -> list[Entry | None]:
        """Each key's record. With `head`, a body may be cut short after so many bytes."""

    def write(self, changes: Sequence[Change], *, use_reserve: bool = True) -> list[int | None]:
        """Make each change durably, in any order. No key comes twice.

        Without `use_reserve`, it leaves alone the room that was set aside for a full disk.
        Returns each new revision: `ABSENT` after a delete, and None where `over` did not hold.
        """

    def under(self, kind: str, owners: Sequence[str]) -> list[Entry]:
        """All the records of these owners, in any order."""

    def scan(self, kind: str, after: int, limit: int) -> list[Entry]:
        """Up to `limit` records of a kind with a revision above `after`, lowest first.

        Empty only if there is none. That answer must be cheap: workers ask for it with `after=0`
        and `limit=1` whenever they store results, and for a few kinds every second.
        """

    def due(self, now: float) -> Iterator[Sequence[Entry]]:
        """The records whose review has come, in pages. The caller deletes or rewrites each."""


class Presence(Protocol):
    """Which worker processes are alive."""

    def join(self, body: bytes) -> Callable[[], object]:
        """List `body` until the function that this returns is called, or this process dies."""

    def live(self) -> list[bytes]: ...


class Marks(Protocol):
    """Small durable facts on which all workers agree."""

    def read(self, name: str) -> str | None:
        """The mark `name`, such as the last tick of a cron schedule."""

    def swap(self, name: str, old: str | None, new: str) -> bool:
        """Set the mark if it still is `old`."""

    def bind(self, queue: str, positions: Mapping[str, int]) -> dict[str, int]:
        """Give each name its position unless it has one, and return the positions that stand.

        Outbox rows and cron ticks are named before they are stored, and may be stored twice. Only
        the message at the bound position runs.
        """

    def bound(self, queue: str, name: str) -> int | None: ...


class TaskLimits(Protocol):
    """What a task allows, over all queues and workers. A rate is so many starts in so many seconds.

    No span of a rate's seconds holds more starts than its count.
    """

    name: str
    rate: tuple[int, float] | None
    concurrency: int | None
    tenant_rate: tuple[int, float] | None
    tenant_concurrency: int | None
    is_limited: bool
    limits_tenants: bool


class Permit(NamedTuple):
    """Leave for one job to start. Its holder's death frees its slots."""

    free: Callable[[], object]
    """Call it when the job has ended."""
    give_back: Callable[[], object]
    """Or this, if the job does not start after all."""


class Claim(NamedTuple):
    """A job of a limited task, which may be from another queue than the one that was asked."""

    queue: str
    message: Message[Any]
    permit: Permit


class Worker(Protocol):
    """What a gate needs of the worker process that it serves."""

    readers: Readers[Reader[Any]]

    def find(self, name: str) -> TaskLimits | None:
        """The task that a job names, which may be imported now."""

    def expire(self, queue: str, job: Record[Any]) -> None:
        """End a job that has turned up past its expiry, and perhaps others with it."""


class Gate(Protocol):
    """Keeps from one worker process the jobs that a limit holds back, or whose task it lacks.

    One thread calls it at a time, and no call waits for a limit.
    """

    def open(self, queue: str, rank: int) -> Reader[Any]:
        """A reader for `receive`, which is the caller's to close. The lowest rank goes first."""

    def receive(self, queue: str, reader: Reader[Any]) -> Message[Any] | Claim | None:
        """The next job. A bare message needs `admit` if its task is limited or unknown."""

    def admit(self, queue: str, message: Message[Any], task: TaskLimits | None) -> Permit | None:
        """Leave to start, or None once the message is back in its queue at no cost in attempts."""

    def expired(self, queue: str, limit: int) -> Sequence[Record[Any]]:
        """Jobs past their expiry that `receive` might never come to. Any thread may call this."""

    def review(self) -> None:
        """Notice tasks that are new or have changed. It is called about once a second."""

    def is_waiting(self) -> bool:
        """Whether a limit is holding back some job."""

    def next_turn(self) -> float:
        """The Unix time at which a rate next lets a job that was held back start, or infinity."""

    def close(self) -> None: ...


class Custody(Protocol):
    """What becomes of held jobs when a worker process is ended for a timeout or a shutdown.

    The supervisor calls `take_over` for each overdue job, then `forgive`, then tells the process
    to `leave`, and kills it if it does not. A back end does the work on one side or the other.
    """

    def holder(self, queue: str) -> int:
        """The number, from 0 to 2**63 - 1, by which the next two calls know this process."""

    def take_over(self, reader: Reader[Any], holder: int, position: int) -> Message[Any] | None:
        """Move a message to `reader`, to be failed once `holder` is dead. None if it cannot."""

    def forgive(self, queue: str, holder: int) -> None:
        """What `holder` holds when it dies comes back at no cost in attempts."""

    def leave(self, readers: Sequence[Reader[Any]], fail_overdue: Callable[[], object]) -> None:
        """The last call of the process, whose jobs may still be running.

        If the calls above do nothing, call `fail_overdue` and then close the readers.
        """


class Store(Protocol):
    """What `open_tasks(url, create=True)` returns. With `create=False` it may raise `NotFound`."""

    @property
    def secret(self) -> bytes:
        """32 random bytes, made once with the store. They sign the job ids."""

    @property
    def descriptors_per_queue(self) -> int:
        """The most that a queue and its reader keep open."""

    @property
    def index_path(self) -> Path | None:
        """Where processes share the index of jobs. With None, each keeps its own in memory."""

    @property
    def results(self) -> Results: ...
    @property
    def records(self) -> Records: ...
    @property
    def presence(self) -> Presence: ...
    @property
    def marks(self) -> Marks: ...
    @property
    def custody(self) -> Custody: ...

    def queue(self, name: str, *, create: bool = True) -> Queue[Any]:
        """The store's own handle on a queue, the same at each call, with the default codec.

        It is made with the group "default". With `create=False` a missing one is `NotFound`.
        """

    def gate(self, worker: Worker) -> Gate: ...

    def queue_names(self) -> list[str]:
        """The queues that exist, sorted."""

    def make_room(self, queue: str, jobs: int, *, most: int | None) -> None:
        """Before `jobs` more are stored, set aside room for the queue's results, or for `most`.

        Raises `DiskFull` if there is none, since jobs whose results do not fit cannot drain.
        """

    def fit_room(self, jobs: Mapping[str, int]) -> None:
        """Keep room for so many results of each of these queues and no more, if there is any."""

    def with_room(self, step: Callable[[], T]) -> T:
        """Run a change to a queue, on a full disk again with the room that was set aside.

        Results can take the space that a queue has given up for its own use.
        """

    def check_writable(self) -> None:
        """Raise if this process could not store results."""

    def prune(self, now: float) -> None:
        """Delete expired results, and bindings over a day old whose job is settled and has none.

        A binding to `NOWHERE` stays. Each worker process calls this about once a minute.
        """

    def close(self) -> None: ...

"""A partition as topics, groups and subscribers see it. `ring` and `queue` implement it."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar

from stowq._errors import Stalled
from stowq._native import Item, Retry
from stowq._os.fork import after_fork
from stowq._units import Place
from stowq.bus._event import DeadEvent, Event, Origin, Reason, Run
from stowq.bus._listeners import in_handler
from stowq.bus._options import Limits

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Wake = Callable[[], None]
Headers = dict[str, str] | None

NO_EVENTS: Iterator[Any] = iter(())

TURN = 16
"""The most events in a row that a consumer takes from one partition while another has some.

Going from one to the next after every event would find each one's state gone from the caches.
"""


def runs_from(first: int, runs: Iterable[range]) -> list[range]:
    """`runs` of offsets, without those below `first`."""
    return [range(max(run.start, first), run.stop) for run in runs if run.stop > first]


def runs_without(offset: int, runs: Sequence[range]) -> list[range] | None:
    """`runs` of offsets without that one, or None if it is not among them."""
    for at, run in enumerate(runs):
        if offset in run:
            parts = range(run.start, offset), range(offset + 1, run.stop)
            return [*runs[:at], *filter(None, parts), *runs[at + 1 :]]
    return None


DELETED: Any = object()
"""In place of the value, in a batch of one `Item` that is to be a tombstone."""


class Causes(NamedTuple):
    """Why each value of a write is published. `bus/_causes.py` explains the fields."""

    source: int
    name: str
    offset: int
    numbers: Sequence[int]


class Publisher(NamedTuple):
    events: int
    in_handler: bool
    since: float


class Publishers:
    """This process's publishers that may be waiting for a partition's room."""

    def __init__(self) -> None:
        self._present: dict[object, Publisher] = {}
        after_fork(self._forget)

    def _forget(self) -> None:
        self._present.clear()

    @contextmanager
    def adding(self, events: int) -> Iterator[None]:
        self._present[token := object()] = Publisher(events, in_handler.get(), monotonic())
        try:
            yield
        finally:
            self._present.pop(token, None)

    def __bool__(self) -> bool:
        return bool(self._present)

    def waiting_for(self, seconds: float) -> list[Publisher]:
        return [it for it in self._present.copy().values() if monotonic() - it.since > seconds]

    def needing_more_than(self, room: int) -> list[Publisher]:
        return [each for each in self._present.copy().values() if each.events > room]


class Cursor(Protocol):
    """An owner's access to a partition, for one thread at a time.

    A call that finds nothing arranges for the cursor's `wake` to be called when it may find more.
    Any thread may call `is_locked` and `wait_for_lock`. By default no other process has a lock.
    """

    origin: Origin
    """That of the events that it hands out."""
    lock_error: Stalled | None = None
    """Set if the last call found nothing only because another had the partition's lock."""

    on_repartitioned: Wake
    """Called in place of `wake`, if it found nothing because its `bound` is out of date."""

    @property
    def reached(self) -> int:
        """The highest offset handed out, or a lower one before the first."""

    @property
    def received(self) -> int:
        """An offset up to which all is handed out or committed."""
        return self.reached

    def bound(self, partitions: int, end: int | None) -> None:
        """Hand out nothing from `end` on, and nothing once the topic has more than `partitions`."""

    def is_locked(self) -> bool:
        """Whether settling would wait for another process. It does not wait to say."""
        return False

    def wait_for_lock(self, timeout: float | None) -> None:
        """Wait until the partition's lock is free. Raises `Stalled` as a queue's call does."""
        return

    def close(self) -> None:
        """Give back all that is not committed."""


class ReadCursor(Cursor, Protocol[T]):
    """For a consumer, which gets events in order and commits up to an offset.

    A commit does not wait for a stalled lock. It raises `Stalled`, and can be repeated.
    """

    keeps_turn: bool = False
    """Whether the next event is to come from here too. It soon turns false."""
    prefetched: Iterator[Event[T]] = NO_EVENTS
    """Events after the last `next`, to be taken with no lock. It may end at any time.

    Taking one hands it out, and commits all that was handed out before it.
    """

    def next(self, prefetch: int) -> Event[T] | None:
        """Hand out an event, and leave up to `prefetch` more in `prefetched`."""

    def take(self, max_items: int) -> Run[T] | None: ...
    def commit(self, offset: int, spared: Set[int]) -> None:
        """Commit what was handed out, up to and including `offset`, except at `spared`."""

    def commit_all(self) -> None:
        """Commit all that was handed out, unless the partition has been lost."""

    def reject(self, event: Event[T], error: Reason) -> bool:
        """Make one that was handed out a dead letter. False if it is settled already."""

    def end_prefetch(self) -> Event[T] | None:
        """Returns the last event that was taken from `prefetched`."""
        return None


class Claim(Protocol):
    """A subscriber's hold on one event. After the cursor has closed, settling is `LeaseLost`."""

    @property
    def attempt(self) -> int: ...
    def ack(self) -> None: ...
    def nack(self, error: Reason, /) -> None: ...
    def reject(self, error: Reason, /) -> None: ...
    def release(self) -> None: ...


class WorkCursor(Cursor, Protocol[T_co]):
    """For a subscriber, which settles each event by itself."""

    def claim(self) -> tuple[Event[T_co], Claim] | None: ...
    def poison_attempt(self) -> int | None:
        """If the next event is poison, since its holders died twice, the number of its attempt."""
        return None

    def retry_wait(self) -> float | None:
        """Seconds until a failed event is due again, or None if none is waiting."""


class GroupProgress(NamedTuple):
    committed: int
    """The group's lowest uncommitted offset, or the next offset."""
    dead: int
    dropped: int


class Partition(Protocol[T]):
    """Calls that name a group raise `NotFound` if it is missing."""

    limits: Limits
    """Those of the last `configure`, with the partition's own defaults."""

    def configure(self, limits: Limits) -> None: ...
    def close(self) -> None: ...

    # A write names the count of `partitions` that it was routed by, and raises `Repartitioned` if
    # the topic has more.

    def append(
        self, value: T, key: str | None, headers: Headers, timeout: float | None, partitions: int
    ) -> int: ...
    async def append_async(
        self, value: T, key: str | None, headers: Headers, timeout: float | None, partitions: int
    ) -> int: ...
    def prepare(
        self, values: list[T | Item[T]], atomic: bool, partitions: int, causes: Causes | None
    ) -> Any:
        """Check a batch for `store`, storing nothing."""

    def stored(self, prepared: Any) -> Sequence[int]:
        """After `store` has failed: the offsets of the values that it did store."""

    def store(self, prepared: Any, timeout: float | None) -> Sequence[int]: ...
    async def store_async(self, prepared: Any, timeout: float | None) -> Sequence[int]: ...

    def groups(self) -> list[str]: ...
    def add_group(self, group: str, start: Place) -> None:
        """Make the group unless it exists. A private one ends with this process."""

    def is_paused(self, group: str) -> bool:
        """Whether `stowq pause` has stopped the group's deliveries here."""

    def pause(self, group: str) -> None: ...

    def remove_group(self, group: str) -> None: ...
    def seek(self, group: str, to: Place) -> None: ...
    def advance(self, group: str, keep: int) -> int:
        """Make the group skip all but the newest `keep` events. Returns how many it skipped."""

    def is_held(self, group: str) -> bool:
        """Whether events that a past owner held have yet to come back."""

    def read(self, group: str, wake: Wake) -> ReadCursor[T]: ...
    def work(self, group: str, wake: Wake, retry: Retry, keyed: bool) -> WorkCursor[T]: ...
    def replay(self, start: Place) -> Iterator[Event[T]]: ...

    def dead_letters(self, group: str) -> Iterator[DeadEvent[T]]: ...
    def retry_dead(self, group: str, offsets: Iterable[int] | None) -> int: ...
    def drop_dead(self, group: str, offsets: Iterable[int] | None) -> int: ...

    def span(self) -> tuple[int, int, int]:
        """The oldest kept offset, the next offset, and the count of events between them."""

    def count(self, start: int, end: int) -> int:
        """How many events are stored from `start` to just before `end`."""

    def lag(self, group: str) -> int:
        """How many events the group has not committed, dead letters apart."""

    def progress(self, group: str) -> GroupProgress: ...
    def used(self) -> int:
        """How many events hold room."""

    def blocked(self) -> list[Publisher]:
        """This process's publishers that wait for room."""

    # What only a directory and memory offer. `_native.Internals` describes these calls.

    def require(self, feature: str) -> None:
        """Raise `Unsupported`, naming `feature`, unless it has them."""

    def fenced(self) -> int:
        """The count that `fence` was last given, or 0. Any partition can say."""

    def fence(self, partitions: int) -> int | None: ...
    def original(self, dedup_id: str) -> int | None: ...
    def discard(self, offsets: list[int]) -> None: ...
    def sync(self) -> None: ...
    def sync_group(self, group: str) -> None: ...
    def epoch(self, group: str, known: int) -> int: ...
    def settled(self, group: str, epoch: int, offsets: list[int]) -> list[int]: ...
    def effects(self, source: int, offset: int) -> tuple[list[tuple[int, int]], int | None]: ...
    def sources(self) -> list[tuple[int, str | None, list[int]]]: ...
    def forget_causes(self, causes: list[tuple[int, int]]) -> None: ...

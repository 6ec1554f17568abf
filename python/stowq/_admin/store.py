"""Any location, seen as named queues and their groups."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import stowq
from stowq._admin.directory import Listing, enclosing, kind_of
from stowq._backend.bus import PRIVATE, Settings
from stowq._backend.location import remote, shown
from stowq._backend.marker import Kind
from stowq._backend.queue import Queue, Record
from stowq._errors import Error, NotFound, Stalled
from stowq._os import descriptors
from stowq._os.fork import after_fork, load
from stowq._os.locks import Mutex
from stowq._os.threads import start_thread
from stowq._os.waiting import stall_timeout
from stowq._queue.closing import Closing
from stowq._reports import Stats

if TYPE_CHECKING:
    from stowq.tasks._store.jobs import JobStore

OnStall: TypeAlias = Callable[[str, Error], object]

DEFAULT_GROUP = "default"
# A queue's directory, lock and newest section. Each group that is looked at adds its ledger.
_DESCRIPTORS_PER_QUEUE = 3
_FOLDERS = ("topics/", "queues/", "streams/")
_NAMES_IN_AN_ERROR = 12

_on_stall: ContextVar[OnStall | None] = ContextVar("on_stall", default=None)
# The queues that are known to be stalled, by path. Finding a stall takes three seconds, which
# every request to a dashboard would otherwise spend in a thread of its pool.
_stalls: dict[str, Stalled] = {}
after_fork(lambda: _stalls.clear())


@contextmanager
def skipping_stalled(on_stall: OnStall) -> Iterator[None]:
    """In this block no call outwaits a stalled lock, and `Store.if_available` skips its queue.

    `on_stall` gets that queue's name and the error. It may raise the error, to skip nothing. A
    partition whose folder has been removed by hand is treated in the same way.
    """
    token = _on_stall.set(on_stall)
    try:
        with stall_timeout(0):
            yield
    finally:
        _on_stall.reset(token)


def _remember_stall(path: str, error: Stalled) -> None:
    """One thread waits for the queue on behalf of all callers, and then forgets the stall."""

    def outwait() -> None:
        try:
            with suppress(Error, OSError), stall_timeout(None):
                # Opening takes the main lock, and the handle closes when it is dropped.
                stowq.Queue[Any](path, create=False)._inner.await_sync()
        finally:
            del _stalls[path]

    if path not in _stalls and _stalls.setdefault(path, error) is error:
        start_thread("stowq-stalled", outwait)


def descriptor_budget() -> int:
    """How many descriptors a command may keep for its queues. It may not be alone in a process."""
    return descriptors.limit() // 4


class _Handles:
    """Keeps open the first queues that fit the budget, and the one that was last opened.

    Any other closes with its last user, so no thread loses a queue that it is reading. Commands
    go round all queues in order, so a cache of the most recently used would never have a hit.
    No queue is opened or closed under the mutex, since a stalled one would hold up the rest.
    """

    def __init__(self, open_queue: Callable[[str], Queue[Any]], *, bounded: bool) -> None:
        self._open_queue = open_queue
        self._bounded = bounded
        self._mutex = Mutex()
        self._open: WeakValueDictionary[str, Queue[Any]] = WeakValueDictionary()
        self._kept: dict[str, tuple[Queue[Any], int]] = {}
        self._last: Queue[Any] | None = None
        self._closes = 0

    def get(self, name: str) -> Queue[Any]:
        with self._mutex:
            if (queue := self._open.get(name)) is not None:
                return queue
            closes = self._closes
        queue = self._open_queue(name)
        cost = _DESCRIPTORS_PER_QUEUE + len(queue.groups) if self._bounded else 0
        with self._mutex:
            # After a `close` meanwhile, this may be a deleted queue whose name is in use again.
            # If another thread was first, `close` would miss this handle. So neither is kept.
            if closes != self._closes or self._open.setdefault(name, queue) is not queue:
                return queue
            if sum(each for _, each in self._kept.values()) + cost <= descriptor_budget():
                self._kept[name] = queue, cost
        self._last = queue
        return queue

    def names(self) -> set[str]:
        with self._mutex:
            return set(self._open)

    def close(self, name: str) -> None:
        with self._mutex:
            self._closes += 1
            queue = self._open.pop(name, None)
            self._kept.pop(name, None)
        if queue is not None:
            queue.close()


def open_queue(location: str, **options: Any) -> Queue[Any]:
    """The one queue at a path or a URL."""
    if back_end := remote(location):
        return back_end.open_queue(location, **options)
    return stowq.Queue(location, **options)


@dataclass(frozen=True)
class Group:
    """One group's view of one queue. The queue of a plain queue directory has the name ""."""

    queue_name: str
    name: str
    store: "Store"

    @property
    def queue(self) -> Queue[Any]:
        return self.store.queue(self.queue_name)

    def if_available(self) -> AbstractContextManager[None]:
        """`Store.if_available` for this group."""
        return self.store.if_available(self.queue_name, self.name)

    def fields(self) -> dict[str, Any]:
        return {"queue": self.queue_name, "group": self.name}

    def stats(self) -> Stats:
        return self.queue.stats(self.name)

    @property
    def label(self) -> str:
        return label(self.queue_name, self.name)


def label(name: str, group_name: str | None) -> str:
    """Such as "orders/3, group billing"."""
    return ", ".join(filter(None, [name, group_name and f"group {group_name}"]))


class Store(Closing):
    """A location of any kind. It opens queues when asked, and creates nothing."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self.shown = shown(self.location)
        self._remote = remote(self.location)
        kind = self._remote.kind(self.location) if self._remote else kind_of(self.location)
        if kind is None:
            raise NotFound(f"there is no queue, bus or tasks at {self.shown}")
        self.kind: Kind = kind
        self.noun = {"bus": "topic", "streams": "stream"}.get(self.kind, "queue")
        if not self._remote:
            self.location = os.path.realpath(self.location)
        outer = enclosing(self.location) if self.kind == "queue" else None
        self._root = outer[0] if outer else self.location
        self.owner = outer[1] if outer else self.kind
        """`owner` is `kind`, or for a queue inside another directory the kind of that."""
        self.has_jobs = self.owner == "tasks"
        self._jobs: dict[None, JobStore] = {}
        self._handles = _Handles(self.open, bounded=not self._remote)
        self._places: dict[str, str] = {}
        self._listing: Listing | None = None
        self.refresh()

    def refresh(self) -> None:
        """Notice the queues that were made or deleted since the last look."""
        if self.kind == "queue":
            places = {"": self.location}
        elif self._remote:
            places = self._remote.queues(self.location)
        else:
            # An expected queue that is missing stays in the list, and fails when it is opened.
            root = Path(self.location)
            before, listing = self._listing, Listing(root, self.kind)
            paths = {*listing.expected, *listing.present} - listing.spares
            places = {path.relative_to(root).as_posix(): str(path) for path in paths}
            for path in before.deleted_since(listing) if before else ():
                self.forget(short_name(path.relative_to(root).as_posix()))
            self._listing = listing
        named = {short_name(relative): place for relative, place in places.items()}
        old = self._places
        self._places = {name: named[name] for name in sorted(named, key=_natural_order)}
        for name in self._handles.names():
            if name not in named or named[name] != old.get(name):
                self.forget(name)

    @property
    def topics(self) -> dict[str, Settings]:
        """The settings of the topics of a bus in a directory, as of the last look."""
        return self._listing.topics if self._listing else {}

    @contextmanager
    def if_available(self, name: str, group_name: str | None = None) -> Iterator[None]:
        """Ends its block quietly at an error, if the queue or that group has been deleted.

        Inside `skipping_stalled` it does so too if the queue is stalled.
        """
        listing, place = self._listing, self._places.get(name)
        try:
            yield
        except BrokenPipeError:
            raise
        except Stalled as error:
            if place is None or (on_stall := _on_stall.get()) is None:
                raise
            _remember_stall(place, error)
            on_stall(name, error)
        except (Error, OSError) as error:
            may_lack_group = group_name and isinstance(error, NotFound)
            if place is None or self._is_deleted(name, place, listing, error):
                self.forget(name)
            elif self.kind == "bus" and listing and not os.path.exists(place):
                topic = name.partition("/")[0]
                missing = NotFound(
                    f"there is no queue at {place}, which is a partition of {topic!r}: `stowq "
                    "repair` makes it anew, empty, and `stowq topic delete` deletes the topic"
                )
                if (on_stall := _on_stall.get()) is None:
                    raise missing from None
                on_stall(name, missing)
            elif not may_lack_group or group_name in self.queue(name).groups:
                raise

    def _is_deleted(self, name: str, place: str, listing: Listing | None, error: Exception) -> bool:
        if self._remote and self.kind == "bus" and isinstance(error, NotFound):
            return self._remote.queues(self.location).get(f"topics/{name}") != place
        return listing is not None and Path(place) in listing.deleted_since()

    def _raise_known_stall(self, name: str) -> None:
        if _on_stall.get() and (stall := _stalls.get(self._places.get(name, ""))):
            raise Stalled(*stall.args)

    def names(self, wanted: str | None = None) -> list[str]:
        """The queues' names: all of them, or the one `wanted`, or that topic's partitions."""
        names = list(self._places)
        # An unset shell variable must not come to mean every queue.
        if wanted is None or (not wanted and self.kind == "queue"):
            return names
        if self.kind == "queue":
            raise NotFound(f"{self.shown} is a single queue, so leave out the name {wanted!r}")
        found = [name for name in names if wanted in (name, name.partition("/")[0])]
        if not found:
            raise NotFound(f"{self.shown} has nothing named {wanted!r}; it has {listed(names)}")
        return found

    def one_name(self, wanted: str | None) -> str:
        """The name of the only queue that `wanted` can mean."""
        names = self.names(wanted)
        if len(names) != 1:
            raise ValueError(f"choose one with --{self.noun}; {self.shown} has {listed(names)}")
        return names[0]

    def queue(self, name: str) -> Queue[Any]:
        """The shared handle on the queue `name`."""
        self._raise_known_stall(name)
        return self._handles.get(name)

    def open(self, name: str, codec: Literal["msgpack", "json"] = "msgpack") -> Queue[Any]:
        """A handle of the caller's own on the queue `name`."""
        if (place := self._places.get(name)) is None:
            raise NotFound(f"{self.shown} no longer has {name!r}")
        return open_queue(place, create=False, codec=codec)

    def forget(self, name: str) -> None:
        """Close the shared handle, so that the next use opens the queue afresh."""
        self._handles.close(name)

    def group_names(self, name: str) -> list[str]:
        """A queue's groups. Where readers will make the default group, it counts as there."""
        found = self.queue(name).groups
        if self.kind in ("bus", "streams"):
            # Private groups, such as that of a consumer with none, end with their process.
            return [each for each in found if not each.startswith(PRIVATE)]
        return found or [DEFAULT_GROUP]

    def groups(self, wanted: str | None = None, group_name: str | None = None) -> list[Group]:
        """Every group of every queue, or only those asked for. A mistyped name is an error."""
        groups, names = [], self.names(wanted)
        for name in names:
            with self.if_available(name):
                groups += [Group(name, each, self) for each in self.group_names(name)]
        if chosen := [group for group in groups if group_name in (None, group.name)]:
            return chosen
        for name in names:  # What was asked for may be in a queue that was skipped.
            self._raise_known_stall(name)
        if group_name is None:
            return []
        known = listed(sorted({group.name for group in groups}))
        raise NotFound(f"{self.shown} has no group {group_name!r}; it has {known}")

    def names_with_group(self, wanted: str | None, group_name: str | None) -> list[str]:
        """`names`, but only of the queues that have the group, if one is named."""
        if group_name is None:
            return self.names(wanted)
        return [group.queue_name for group in self.groups(wanted, group_name)]

    def groups_of_one_name(self, wanted: str | None, group_name: str | None) -> list[Group]:
        """One group in each queue that has it. It must be named if there is a choice."""
        groups = self.groups(wanted, group_name)
        if len(known := sorted({group.name for group in groups})) != 1:
            raise ValueError(f"choose a group with --group; {self.shown} has {listed(known)}")
        return groups

    def one_group(self, wanted: str | None, group_name: str | None) -> Group:
        """One group of one queue, for a command that takes positions."""
        return self.groups_of_one_name(self.one_name(wanted), group_name)[0]

    def task_name(self, record: Record[Any]) -> str | None:
        """The task that a job or a broker's message is for, or None for any other message."""
        return record.headers.get("task") if self.owner in ("tasks", "broker") else None

    def task_id(self, record: Record[Any]) -> str | None:
        """The id that Celery has given a broker's message, or None for any other message."""
        return record.headers.get("id") if self.owner == "broker" else None

    @property
    def jobs(self) -> "JobStore":
        """The job store, if it `has_jobs`. It closes with this."""
        if None not in self._jobs:  # It opens nothing yet, so a thread that is second loses none.
            made = load("stowq.tasks._store.jobs").JobStore(self._root, create=False)
            self._jobs.setdefault(None, made)
        return self._jobs[None]

    def jobs_queue(self, name: str) -> str:
        """What `jobs` calls the queue `name`."""
        return name or os.path.basename(self.location)

    def job_id(self, name: str, record: Record[Any]) -> str | None:
        """The id of a job of the queue `name`, or None for any other message."""
        if not self.has_jobs or self.task_name(record) is None:
            return None
        return self.jobs.id_of(self.jobs_queue(name), record)

    def close(self) -> None:
        for jobs in self._jobs.values():
            jobs.close()
        for name in self._handles.names():
            self.forget(name)


def listed(names: Iterable[object]) -> str:
    """A few of `names`, for an error message."""
    texts = [str(name) for name in names]
    more = len(texts) - _NAMES_IN_AN_ERROR
    text = ", ".join(texts[:_NAMES_IN_AN_ERROR]) or "none"
    return f"{text} and {more:,} more" if more > 0 else text


def short_name(relative: str) -> str:
    return relative.partition("/")[2] if relative.startswith(_FOLDERS) else relative


def _natural_order(name: str) -> tuple[str, int, str]:
    topic, _, partition = name.partition("/")
    return topic, len(partition), partition


def kind_at(location: str) -> Kind | None:
    """What is at `location`, or None if a queue would have to be made there."""
    try:
        with Store(location) as store:
            return store.kind
    except NotFound:
        return None

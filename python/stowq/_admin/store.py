"""Any location, seen as named queues and their groups."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

import stowq
from stowq._admin.directory import Listing, kind_of
from stowq._backend.location import remote, shown
from stowq._backend.marker import Kind
from stowq._backend.queue import Queue
from stowq._errors import Error, NotFound
from stowq._os import descriptors
from stowq._queue.closing import Closing

# A queue's directory, lock and newest section. Each group that is looked at adds its ledger.
_DESCRIPTORS_PER_QUEUE = 3


def descriptor_budget() -> int:
    """How many descriptors a command may keep for its queues. It may not be alone in a process."""
    return descriptors.limit() // 4


class Handles:
    """Keeps open the first queues that fit the budget, and the one that was last asked for.

    Any other closes with its last user, so no thread loses a queue that it is reading. Commands
    go round all queues in order, and keeping the most recently used would then keep none of use.
    """

    def __init__(self, open_queue: Callable[[str], Queue[Any]], *, bounded: bool) -> None:
        self._open_queue = open_queue
        self._bounded = bounded
        self._lock = threading.Lock()
        self._kept: dict[str, Queue[Any]] = {}
        self._costs: dict[str, int] = {}
        self._lent: WeakValueDictionary[str, Queue[Any]] = WeakValueDictionary()
        self._last: Queue[Any] | None = None

    def get(self, name: str) -> Queue[Any]:
        with self._lock:
            for handles in (self._kept, self._lent):
                if (queue := handles.get(name)) is not None:
                    return queue
            queue = self._open_queue(name)
            cost = _DESCRIPTORS_PER_QUEUE + len(queue.groups) if self._bounded else 0
            if sum(self._costs.values()) + cost <= descriptor_budget():
                self._kept[name], self._costs[name] = queue, cost
            else:
                self._lent[name] = self._last = queue
            return queue

    def names(self) -> set[str]:
        with self._lock:
            return {*self._kept, *self._lent}

    def close(self, name: str) -> None:
        with self._lock:
            self._costs.pop(name, None)
            queue = self._kept.pop(name) if name in self._kept else self._lent.pop(name, None)
        if queue is not None:
            queue.close()


DEFAULT_GROUP = "default"
_FOLDERS = ("topics/", "queues/", "streams/")
_NAMES_IN_AN_ERROR = 12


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
    store: Store

    @property
    def queue(self) -> Queue[Any]:
        return self.store.queue(self.queue_name)

    def unless_deleted(self) -> AbstractContextManager[None]:
        """Ends its block quietly if the queue or the group turns out to have been deleted."""
        return self.store.unless_deleted(self.queue_name, self.name)

    @property
    def label(self) -> str:
        return label(self.queue_name, self.name)


def label(name: str, group_name: str | None) -> str:
    """Such as "orders/3, group billing"."""
    return ", ".join(filter(None, [name, group_name and f"group {group_name}"]))


class Store(Closing):
    """A queue, bus, tasks or streams location. It opens queues when asked, and creates nothing."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self.shown = shown(self.location)
        self._remote = remote(self.location)
        self.kind = self._find_kind()
        self.noun = {"bus": "topic", "streams": "stream"}.get(self.kind, "queue")
        if not self._remote:
            self.location = os.path.realpath(self.location)
        self._handles = Handles(self.open, bounded=not self._remote)
        self._places: dict[str, str] = {}
        self._listing: Listing | None = None
        self.refresh()

    def _find_kind(self) -> Kind:
        if not self._remote:
            return kind_of(self.location)
        if kind := self._remote.kind(self.location):
            return kind
        raise NotFound(f"there is no queue, bus or tasks at {self.shown}")

    def refresh(self) -> None:
        """Notice the queues that were made or deleted since the last look."""
        if self.kind == "queue":
            places = {"": self.location}
        elif self._remote:
            places = self._remote.queues(self.location)
        else:
            # One that is promised but missing stays in the list, and fails when it is opened.
            root = Path(self.location)
            before, listing = self._listing, Listing(root, self.kind)
            paths = [*listing.expected, *listing.present]
            places = {path.relative_to(root).as_posix(): str(path) for path in paths}
            for path in before.deleted_since(listing) if before else ():
                self.forget(short_name(path.relative_to(root).as_posix()))
            self._listing = listing
        named = {short_name(relative): place for relative, place in places.items()}
        self._places = {name: named[name] for name in sorted(named, key=_natural_order)}
        for name in self._handles.names() - named.keys():
            self.forget(name)

    @contextmanager
    def unless_deleted(self, name: str, group_name: str | None = None) -> Iterator[None]:
        """Ends its block quietly at an error, if the queue or its `group` has been deleted."""
        listing, place = self._listing, self._places.get(name)
        try:
            yield
        except BrokenPipeError:
            raise
        except (Error, OSError) as error:
            if place is None or (listing and Path(place) in listing.deleted_since()):
                self.forget(name)
            elif (
                not (group_name and isinstance(error, NotFound))
                or group_name in self.queue(name).groups
            ):
                raise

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
        group_names = self.queue(name).groups
        if self.kind in ("bus", "streams"):
            # Private groups, such as that of a consumer with none, end with their process.
            return [group_name for group_name in group_names if not group_name.startswith("_")]
        return group_names or [DEFAULT_GROUP]

    def groups(self, wanted: str | None = None, group_name: str | None = None) -> list[Group]:
        """Every group of every queue, or only those asked for. A mistyped name is an error."""
        groups = []
        for name in self.names(wanted):
            with self.unless_deleted(name):
                groups += [Group(name, each, self) for each in self.group_names(name)]
        if group_name is None:
            return groups
        if chosen := [group for group in groups if group.name == group_name]:
            return chosen
        known = listed(sorted({group.name for group in groups}))
        raise NotFound(f"{self.shown} has no group {group_name!r}; it has {known}")

    def groups_of_one_name(self, wanted: str | None, group_name: str | None) -> list[Group]:
        """The groups of a single group, which must be named if there is a choice."""
        groups = self.groups(wanted, group_name)
        group_names = sorted({group.name for group in groups})
        if len(group_names) != 1:
            raise ValueError(f"choose a group with --group; {self.shown} has {listed(group_names)}")
        return groups

    def one_group(self, wanted: str | None, group_name: str | None) -> Group:
        """One group of one queue, for what is told by position."""
        return self.groups_of_one_name(self.one_name(wanted), group_name)[0]

    def close(self) -> None:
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

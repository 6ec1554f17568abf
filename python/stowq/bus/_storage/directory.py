"""A bus in a directory.

bus.json                 the format version, every topic's settings, and who is being deleted
bus.json.copy            for repair. It may be missing, but is never out of date
reserve                  space for the bus's own files on a full disk
topics/TOPIC/N/          a queue for each partition
topics/.delet*           see `trash`
run/settings.lock        held while bus.json is replaced, or a partition is made
run/control              a shared event, with keys for the settings and each group, and a reserve
run/groups/TOPIC.ID/GROUP/  a lock MEMBER.alive for each member, and N.owner for each partition

A topic is deleted once bus.json has it under "deleted". Whoever next writes that file first moves
the folder to the trash, so a folder with a topic's name is never that of an earlier one.
"""

import errno
import json
import logging
import os
import zlib
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from stowq._backend.bus import BACKSTOP, ID, Deleted, Membership, Settings, unique_name
from stowq._backend.marker import FORMAT, Marker
from stowq._errors import DiskFull, Error, NotFound, Unsupported
from stowq._native import Retry
from stowq._os import files, names
from stowq._os.events import SharedEvent
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex, NamedLock
from stowq._os.threads import Scheduler
from stowq._os.waiting import stall_timeout
from stowq._queue.options import Durability, to_stored
from stowq._queue.queue import Internals, Queue, _directory
from stowq._queue.reader import Reader
from stowq._units import whole_number
from stowq.bus._arguments import checked_name
from stowq.bus._options import from_stored, settings_of_queue
from stowq.bus._storage import trash

T = TypeVar("T")

_FOR_EVER = Retry(attempts=None)
# A group's folder takes a block, so this is for a hundred new groups and a copy of the settings.
_RESERVE_BYTES = 512 * 1024
# On a full btrfs even a write to the event's mapped file can need new space.
_EVENT_RESERVE_BYTES = 128 * 1024
# A death notifies nobody. This leaves over half of the quarter second that a rebalance may take.
_PROBE_EVERY = 0.1
_SETTINGS_KEY = 1
# Each change writes every topic, and `json` takes five times as long when it indents.
_MOST_INDENTED = 200
_REMEDY = (
    "it holds the topics' settings, so run `stowq repair`, or restore it from a backup. The events "
    "are kept apart from it, under topics/"
)


def encoded(topics: dict[str, Settings], deleted: Sequence[str] = ()) -> bytes:
    """The contents of `bus.json`."""
    stored = {"format": FORMAT, "topics": topics} | ({"deleted": deleted} if deleted else {})
    indent = 2 if len(topics) <= _MOST_INDENTED else None
    return f"{json.dumps(stored, indent=indent, sort_keys=True)}\n".encode()


class _Stored(NamedTuple):
    topics: dict[str, Settings]
    deleted: list[str]
    """Topics whose folders may still have their names."""


class Directory:
    """A `BusStorage`."""

    orders_keys = True

    def __init__(self, path: str | os.PathLike[str], durability: Durability, create: bool) -> None:
        self.path = _directory(path)
        self._root = root = Path(self.path)
        self._durability = durability
        self._marker = Marker(root, "bus", _REMEDY)
        self._draft = root / "bus.json.new"
        self._checked: dict[str, Settings] = {}
        self._reserve, self._reserve_lock = files.Reserve(root), Mutex()
        self._event: SharedEvent | None = None
        self._prober = Scheduler("stowq-members")
        self._is_prepared = False
        files.check_file_system(root)
        if not files.is_there(self._marker.path):
            self._create(create)
        topics, deleted = self.read()
        names.check_stored("topic", root / "topics", [*topics, *deleted])
        if create:
            self._prepare()

    def _create(self, allowed: bool) -> None:
        self._marker.refuse_other_kinds()
        if not allowed:
            raise NotFound(f"there is no bus at {self.path!r}")
        files.make_folders(self._root)
        with self._settings_lock():
            if files.is_there(self._marker.path):
                return
            if files.is_there(self._root / "topics"):
                raise self._marker.damage("is missing")
            self._write({})
        # A relative path that is run from elsewhere makes a second bus.
        logging.getLogger("stowq").info("made a new directory for a bus at %s", self._root)

    def _prepare(self) -> None:
        """Bring the bus's own files up to date. Merely listing the topics changes nothing."""
        if self._is_prepared:
            return
        self._is_prepared = True
        own = ("reserve", "topics", "run", "run/settings.lock", "run/groups", "run/reserve")
        for path in (self._marker.path, self._marker.copy, *own):
            files.share(self._root / path)  # 0.1 left their rights to the umask.
        with suppress(OSError, DiskFull):  # One who may only read can still list the topics.
            self._with_reserve(lambda: None)
            # Whoever has the lock is writing the settings, and then their copy.
            if not self._marker.has_copy() and (lock := self._settings_lock()).try_acquire():
                try:
                    self._marker.write_copy(draft=self._draft)
                finally:
                    lock.release()
        self.sweep(wait=False)

    def _with_reserve(self, step: Callable[[], T]) -> T:
        """Run `step`, and if the disk is full once more, with the space that was set aside."""
        with self._reserve_lock:  # Or one thread's refill would take what another has just freed.
            return self._reserve.run(step, _RESERVE_BYTES)

    def _settings_lock(self) -> NamedLock:
        files.make_subfolder(self._root / "run", durable=False)
        files.make_if_missing(path := self._root / "run" / "settings.lock")
        return NamedLock(path)

    def _write(self, topics: dict[str, Settings], deleted: Sequence[str] = ()) -> None:
        content = encoded(topics, deleted)
        self._marker.replace(content, draft=self._draft)
        # Or each new topic would cost the parsing of all. Only what has changed is read back.
        known = self._checked
        stored = {
            name: each if each is known.get(name) else json.loads(json.dumps(each, sort_keys=True))
            for name, each in sorted(topics.items())
        }
        self._marker.remember(content, self._parse({"topics": stored, "deleted": deleted}))
        self._notify()
        self._marker.write_copy(draft=self._draft)

    def topics(self) -> dict[str, Settings]:
        return self.read().topics

    def read(self) -> _Stored:
        topics, deleted = self._marker.read(self._parse, reuse=True)
        return _Stored(topics.copy(), deleted.copy())

    def _parse(self, stored: dict[str, Any]) -> _Stored:
        topics = dict(stored["topics"])
        for name, settings in topics.items():
            if settings != self._checked.get(name):
                whole_number("partitions", from_stored(settings).partitions)
        self._checked = topics
        deleted = [checked_name("topic", name) for name in stored.get("deleted", ())]
        return _Stored(topics, [name for name in deleted if name not in topics])

    def _settled(self, wanted: str | None = None) -> _Stored:
        """Under the lock: move the folders of deleted topics to the trash, unless they are in use.

        It waits a moment for that of the name `wanted`.
        """
        topics, deleted = self.read()
        in_use = []
        if deleted:
            files.sync_path(self.path)  # Whoever wrote that may have died before its sync.
        for topic in deleted:
            put = partial(trash.put, self._root / "topics" / topic, wait=topic == wanted)
            if not self._with_reserve(put):
                in_use.append(topic)
        if in_use != deleted:
            with suppress(DiskFull):  # The next writer drops the note.
                self._with_reserve(partial(self._write, topics, in_use))
        return _Stored(topics, in_use)

    def delete_topic(self, topic: str) -> bool:
        home = self._root / "topics"
        with self._with_reserve(self._settings_lock):
            topics, in_use = self._settled()
            if topic in in_use or (topic not in topics and topic not in files.names_in(home)):
                return False
            others = {name: settings for name, settings in topics.items() if name != topic}
            self._with_reserve(partial(self._write, others, [*in_use, topic]))
            try:
                self._settled()
            except OSError:
                if files.is_there(home / topic):  # It cannot be moved, as a mount point cannot.
                    self._with_reserve(partial(self._write, topics, in_use))
                raise
        return True

    def sweep(self, *, wait: bool) -> None:
        if wait:
            return self._sweep(wait)
        with suppress(Error, OSError), stall_timeout(0):  # One who may only read gets here too.
            self._sweep(wait)

    def _sweep(self, wait: bool) -> None:
        if self.read().deleted:
            with self._with_reserve(self._settings_lock):
                self._settled()
        if not ((folders := trash.contents(self._root / "topics")) or wait):
            return
        for folder in folders:
            trash.remove(folder, wait=wait)
        # Listed first, since a topic is in the settings before it has a group.
        found = files.names_in(groups := self._root / "run" / "groups")
        in_use = {unique_name(name, each.get(ID)) for name, each in self.topics().items()}
        for name in set(found) - in_use:
            try:
                files.remove_tree(groups / name)
            except OSError as error:
                if not files.is_busy(error):  # A member has yet to leave.
                    raise
        self._with_reserve(lambda: None)

    def update_topic(self, topic: str, change: Callable[[Settings | None], Settings]) -> Settings:
        with self._with_reserve(self._settings_lock):
            topics, in_use = self._settled(topic)
            if topic in in_use:
                raise Unsupported(
                    f"the deleted topic {topic!r} is still open in some process, and this system "
                    "keeps its name until then: close the bus there, or use another name"
                )
            if topic not in topics:
                names.check("topic", self._root / "topics" / topic, beside=[*topics, *in_use])
            settings = change(topics.get(topic) or self._unlisted(topic))
            if settings != topics.get(topic):
                self._with_reserve(partial(self._write, topics | {topic: settings}, in_use))
            else:
                files.sync_path(self.path)  # Whoever wrote them may have died before its sync.
            return settings

    def _unlisted(self, topic: str) -> Settings | None:
        """What its partitions tell of a topic that `bus.json` lacks, as one from a backup may."""
        folder = Path(self.path, "topics", topic)
        numbers = [int(name) for name in files.names_in(folder) if name.isdecimal()]
        if not numbers:
            return None
        with Queue[Any](folder / "0", create=False) as first:
            return {"partitions": max(numbers) + 1, **settings_of_queue(first._inner.options())}

    def watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        event = self._event or self._with_reserve(self._prepare_event)
        seen = self._fingerprint()

        def compare() -> None:
            nonlocal seen
            if seen != (seen := self._fingerprint()):
                changed()

        return event.listen(_SETTINGS_KEY, compare, backstop=BACKSTOP)

    def _fingerprint(self) -> object:
        """It differs from any other if the settings cannot be read, so that nothing is missed."""
        with suppress(OSError):
            return hash(self._marker.path.read_bytes())
        return object()

    def _notify(self) -> None:
        """Until somebody has watched or joined there is no event, and nobody to tell."""
        with suppress(OSError, Error):  # The change is stored, and the backstop will find it.
            if self._event or files.is_there(self._root / "run" / "control"):
                self._shared_event().notify([_SETTINGS_KEY])

    def join(self, topic: str, group: str, member: str, changed: Callable[[], None]) -> Membership:
        folder = self._root / "run" / "groups" / topic / names.distinct(group)
        files.share(folder.parent)
        event = self._with_reserve(partial(self._prepare_group, folder))
        return _Membership(folder, member, changed, event, self._prober, self._with_reserve)

    def _prepare_group(self, folder: Path) -> SharedEvent:
        files.make_subfolder(folder, durable=False)
        return self._prepare_event()

    def _prepare_event(self) -> SharedEvent:
        files.make_subfolder(self._root / "run", durable=False)
        event = self._shared_event()
        files.Reserve(self._root / "run").fill(_EVENT_RESERVE_BYTES)
        return event

    def _shared_event(self) -> SharedEvent:
        self._event = event = self._event or SharedEvent(self._root / "run" / "control")
        return event

    def close(self) -> None:
        self._prober.close()
        if self._event:
            self._event.retire()
        self._event = None

    def open_partition(
        self, topic: str, id: str | None, partition: int, *, type: Any, codec: Any, create: bool
    ) -> Queue[Any]:
        self._prepare()
        open_queue = partial(self._open_queue, topic, partition, type, codec)
        manifest = self._root / "topics" / topic / str(partition) / "manifest"
        if create and not files.is_there(manifest):
            # Or it could make a folder for a topic that has just been deleted.
            with self._with_reserve(self._settings_lock):
                self._require(topic, id)
                return open_queue(True)
        try:
            queue = open_queue(False)
        except (Error, OSError):
            self._require(topic, id)
            raise
        self._require(topic, id)  # What it opened may be a later topic's. It closes when dropped.
        return queue

    def _require(self, topic: str, id: str | None) -> None:
        if (settings := self.topics().get(topic)) is None or settings.get(ID) != id:
            raise Deleted.topic(topic) from None

    def _open_queue(
        self, topic: str, partition: int, type: Any, codec: Any, create: bool
    ) -> Queue[Any]:
        path = Path(self.path, "topics", topic, str(partition))
        if partition == 0:
            files.sync_path(self.path)  # Whoever made the topic may have died before its sync.
        for folder in (path,) if partition else (path.parent.parent, path.parent, path):
            (files.make_subfolder if create else files.share)(folder)
        queue = Queue[Any](path, type=type, codec=codec, durability=self._durability, create=create)
        stored = queue._inner.options()
        if stored["_keep_items"] and stored["_floor"] is None:
            # A count frees space only beside a floor, and 0.1 stored none.
            queue._inner.configure({"_floor": 0})
        return queue

    def check_limits(self, limits: Mapping[str, Any]) -> None:
        """A directory keeps them all."""

    # A `BusStorage` is only ever handed the queues that it opened.

    def set_limits(self, queue: Any, limits: Mapping[str, Any]) -> None:
        if "_floor" in limits:
            # Under the old limits: the new ones may give the queue no reason to look.
            queue._inner.configure({"_floor": limits["_floor"]})
            with suppress(DiskFull):
                queue.sync()  # It also prunes.
        queue._inner.configure(to_stored(limits))

    def reader(self, queue: Any, group: str, *, retry: Retry | None, keyed: bool) -> Reader[Any]:
        inner: Internals[Any] = queue._inner
        return inner.reader(group, retry=retry or _FOR_EVER, orders_keys=keyed)


class _Membership:
    """A member is alive while it holds its lock, and owns a partition while it holds that one's.

    So there are no heartbeats. One thread at a time uses it, besides the one that probes.
    """

    def __init__(
        self,
        folder: Path,
        name: str,
        changed: Callable[[], None],
        event: SharedEvent,
        prober: Scheduler,
        with_reserve: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._folder = folder
        self._path = folder / f"{name}.alive"
        self._changed = changed
        self._prober = prober
        self._with_reserve = with_reserve
        key = zlib.crc32(f"{folder.parent.name}/{folder.name}".encode())
        self._notify = partial(event.notify, [key])
        self._owned: dict[int, NamedLock] = {}
        self._others: list[Path] = []
        self._is_probing = False
        self._alive = NamedLock(self._path.with_suffix(".new"))
        after_fork(self._stop_probing)
        self._stop_listening = event.listen(key, changed)
        try:
            with_reserve(self._announce)
            self._notify()
        except BaseException:
            self.leave()
            raise

    def _announce(self) -> None:
        # A file that nobody holds is removed as a dead member's, so it is locked under another
        # name first. If it is removed before that, this starts again.
        while not files.is_there(self._path):
            self._alive.release()
            try:
                if self._alive.try_acquire():
                    files.replace(self._path.with_suffix(".new"), self._path)
            except OSError as error:
                if error.errno != errno.ENOENT or not self._folder.is_dir():
                    raise

    def members(self) -> list[str]:
        others = []
        with files.disk_errors(self._folder):
            paths = list(self._folder.iterdir())
        for path in paths:
            # A name with a leading dot is the draft of a lock that another member is making.
            if path.suffix == ".owner" or path == self._path or path.name.startswith("."):
                continue
            # Any other suffix is that of a FIFO which 0.1 has left.
            if path.suffix not in (".alive", ".new") or NamedLock(path).holder() is None:
                with suppress(FileNotFoundError, PermissionError):
                    files.remove(path)
            elif path.suffix == ".alive":
                others.append(path)
        self._others = others
        self._start_probing()
        return [path.stem for path in (self._path, *others)]

    def _start_probing(self) -> None:
        if self._others and not self._is_probing:
            self._is_probing = True
            self._prober.later(_PROBE_EVERY, self._probe)

    def _stop_probing(self) -> None:
        self._others = []

    def _probe(self) -> None:
        self._is_probing = False
        self._start_probing()
        with suppress(OSError):  # With no descriptor to spare, a later probe finds out.
            if any(NamedLock(path).holder() is None for path in self._others):
                self._changed()

    def claim(self, partitions: Set[int]) -> Set[int]:
        if given_up := self._owned.keys() - partitions:
            for index in given_up:
                self._owned.pop(index).release()
            self._notify()
        for index in partitions - self._owned.keys():
            files.share(path := self._folder / f"{index}.owner")
            if self._with_reserve((lock := NamedLock(path)).try_acquire):
                self._owned[index] = lock
        return set(self._owned)

    def leave(self) -> None:
        self._stop_probing()
        self._stop_listening()
        for lock in (*self._owned.values(), self._alive):
            lock.release()
        self._owned.clear()
        with suppress(OSError, Error):  # The others' probes find the lock free too.
            files.remove(self._path)
            self._notify()

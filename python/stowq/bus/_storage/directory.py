"""A bus in a directory.

bus.json                 the format version, and every topic's settings
bus.json.copy            for repair. It may be missing, but is never out of date
reserve                  space for the bus's own files on a full disk
topics/TOPIC/N/          a queue for each partition
run/groups/TOPIC/GROUP/  the group's live members, and who owns which partition
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stowq._errors import Corrupt, DiskFull, NotFound, Unsupported
from stowq._native import Retry
from stowq._os.files import (
    RESERVE,
    check_file_system,
    make_folders,
    make_subfolder,
    other_kind,
    replace_durably,
    share,
    sync_path,
)
from stowq._os.watcher import Watcher
from stowq._queue.options import to_stored
from stowq._queue.queue import Queue, _directory
from stowq._units import whole_number
from stowq.bus._files import Spare, lock_file, locked
from stowq.bus._limits import settings_of
from stowq.bus._options import from_stored
from stowq.bus._seats import Seat

if TYPE_CHECKING:
    from stowq._backend.bus import Settings
    from stowq._backend.queue import Place
    from stowq._queue.options import Durability
    from stowq._queue.reader import Reader

FORMAT = 1
MARKER = "bus.json"
COPY = f"{MARKER}.copy"
_FOR_EVER = Retry(attempts=None)


class Directory:
    orders_keys = True

    def __init__(self, path: str | os.PathLike[str], durability: Durability, create: bool) -> None:
        self.path = _directory(path)
        self._durability = durability
        self._marker = os.path.join(self.path, MARKER)
        self._copy, self._draft = Path(self.path, COPY), Path(f"{self._marker}.new")
        self._lock_file = os.path.join(self.path, "run", "settings.lock")
        self._checked: dict[str, Settings] = {}
        self._watcher = Watcher()
        self._spare = Spare(self.path)
        check_file_system(self.path)
        if not os.path.exists(self._marker):
            self._create(create)
        self.topics()
        self._is_prepared = False
        if create:
            self._prepare()

    def _prepare(self) -> None:
        """Bring the bus's own files up to date. Merely listing the topics changes nothing."""
        if self._is_prepared:
            return
        self._is_prepared = True
        for name in (MARKER, COPY, RESERVE, "topics", "run", "run/settings.lock", "run/groups"):
            share(os.path.join(self.path, name))  # 0.1 left their rights to the umask.
        with suppress(OSError, DiskFull):  # One who may only read can still list the topics.
            self._spare.refill()
            if not self._has_copy():
                with locked(lock_file(self._lock_file)):
                    self._write_copy(Path(self._marker).read_bytes())

    def _has_copy(self) -> bool:
        return self._copy.exists() and self._copy.read_bytes() == Path(self._marker).read_bytes()

    def _create(self, allowed: bool) -> None:
        if kind := other_kind(Path(self.path), MARKER):
            raise ValueError(f"{self.path!r} holds {kind}: give the bus a directory of its own")
        if not allowed:
            raise NotFound(f"there is no bus at {self.path!r}")
        make_folders(Path(self.path))
        with locked(lock_file(self._lock_file)):
            if os.path.exists(self._marker):
                return
            if os.path.exists(os.path.join(self.path, "topics")):
                raise self._damaged("is missing")
            self._write({})

    def _damaged(self, fault: str) -> Corrupt:
        error = Corrupt(
            f"{self._marker!r}, which holds the topics' settings, {fault}: run `stowq repair`, "
            "or restore it from a backup. The events are kept apart from it, under topics/"
        )
        error.file = self._marker
        return error

    def _write(self, topics: dict[str, Settings]) -> None:
        text = json.dumps({"format": FORMAT, "topics": topics}, indent=2, sort_keys=True)
        content = f"{text}\n".encode()
        with suppress(FileNotFoundError):
            self._copy.unlink()
            sync_path(self.path)
        replace_durably(Path(self._marker), content, draft=self._draft)
        self._write_copy(content)

    def _write_copy(self, content: bytes) -> None:
        with suppress(DiskFull):
            replace_durably(self._copy, content, draft=self._draft)

    def topics(self) -> dict[str, Settings]:
        try:
            with open(self._marker, "rb") as file:
                stored = json.load(file)
            if stored["format"] > FORMAT:
                raise Unsupported(
                    f"the bus at {self.path!r} has format version {stored['format']}, and this "
                    f"stowq reads up to {FORMAT}: upgrade stowq"
                )
            topics = dict(stored["topics"])
            for name, settings in topics.items():
                if settings != self._checked.get(name):
                    whole_number("partitions", from_stored(settings).partitions)
            self._checked = topics
            return topics.copy()
        except FileNotFoundError:
            raise self._damaged("is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"cannot be read ({error})") from None

    def update_topic(self, topic: str, change: Callable[[Settings | None], Settings]) -> Settings:
        with locked(self._spare.run(partial(lock_file, self._lock_file))):
            topics = self.topics()
            settings = change(topics.get(topic) or self._unlisted(topic))
            if settings != topics.get(topic):
                self._spare.run(partial(self._write, topics | {topic: settings}))
            else:
                sync_path(self.path)  # Whoever wrote them may have died before its sync.
            return settings

    def _unlisted(self, topic: str) -> Settings | None:
        """What its partitions tell of a topic that `bus.json` lacks, as one from a backup may."""
        folder = Path(self.path, "topics", topic)
        numbers = [int(each.name) for each in folder.glob("*") if each.name.isdecimal()]
        if not numbers:
            return None
        with Queue[Any](folder / "0", create=False) as first:
            return {"partitions": max(numbers) + 1, **settings_of(first._inner.options())}

    def join(self, topic: str, group: str, member: str, changed: Callable[[], None]) -> Seat:
        folder = os.path.join(self.path, "run", "groups", topic, group)
        share(os.path.dirname(folder))
        return Seat(folder, member, self._watcher, self._spare, changed)

    def close(self) -> None:
        self._watcher.close()

    def open_partition(
        self, topic: str, partition: int, *, type: Any, codec: Any, create: bool
    ) -> Queue[Any]:
        self._prepare()
        path = Path(self.path, "topics", topic, str(partition))
        if partition == 0:
            sync_path(self.path)  # Whoever made the topic may have died before its sync.
        for folder in (path,) if partition else (path.parent.parent, path.parent, path):
            (make_subfolder if create else share)(folder)
        queue = Queue[Any](path, type=type, codec=codec, durability=self._durability, create=create)
        stored = queue._inner.options()
        if stored["_keep_items"] and stored["_floor"] is None:
            # A count frees space only beside a floor, and 0.1 stored none.
            queue._inner.configure({"_floor": 0})
        return queue

    # A `BusStorage` is only ever handed the queues that it opened.

    def set_limits(self, queue: Any, limits: Mapping[str, Any]) -> None:
        if "_floor" in limits:
            # Under the old limits: the new ones may give the queue no reason to look.
            queue._inner.configure({"_floor": limits["_floor"]})
            with suppress(DiskFull):
                queue.sync()  # It also prunes.
        queue._inner.configure(to_stored(limits))

    async def store_async(self, queue: Any, prepared: Any, timeout: float | None) -> Sequence[int]:
        return list(await queue._inner.store_async(prepared, timeout))

    def drop_before(self, queue: Any, group: str, position: int) -> int:
        return int(queue._inner.drop_before(position, group))

    def add_private_group(self, queue: Any, name: str, start: Place) -> None:
        queue._inner.add_private_group(name, start)

    def reader(self, queue: Any, group: str, *, retry: Retry | None, keyed: bool) -> Reader[Any]:
        reader: Reader[Any] = queue._inner.reader(
            group, retry=retry or _FOR_EVER, orders_keys=keyed
        )
        return reader

"""`Queue`, and its back end: the front's calls, carried out on the store."""

import builtins
import os
import re
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from stowq._backend.front import handles
from stowq._backend.front.arguments import Settings, microseconds, now, settings, to_datetime
from stowq._backend.front.messages import DeadLetter
from stowq._errors import Corrupt
from stowq._native import Retry
from stowq._queue.codec import Codec
from stowq._queue.options import Durability, Overflow, default
from stowq._reports import Failure, Stats, TenantStats
from stowq._units import Duration, Place, Size
from stowq.pure import _backlog
from stowq.pure._events import DEAD
from stowq.pure._items import DEDUP_ID, ItemCodec, refuse
from stowq.pure._manifest import OPTION_RANGES
from stowq.pure._reader import ReaderBackend, ReplayBackend, left_out
from stowq.pure._store import Store

T = TypeVar("T")

_GROUP_NAME = re.compile(r"[^/\\\x00-\x1f\x7f-\x9f]+")
_MAX_GROUP_BYTES = 255
_MAX_CONCURRENCY = (1 << 32) - 1
_LIMITS = ("max_items", "max_bytes", "max_age", "overflow", "max_dead")


class Queue(handles.Queue[T]):
    """`stowq.Queue`, with its arguments, for one handle that has the directory to itself.

    Raises:
        Unsupported: Another handle has the directory open, or a limit is given.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        type: builtins.type[T] | Any = Any,
        codec: Literal["msgpack", "json"] | Codec = "msgpack",
        durability: Durability = "disk",
        create: bool = True,
        page_cache: Size = "4MiB",
        write_buffer: Size = "256KiB",
        replay_buffer: Size = "256KiB",
        groups: Iterable[str] = (),
        max_items: int | None = None,
        max_bytes: Size | None = None,
        max_age: Duration | None = None,
        overflow: Overflow = default("block"),
        max_item_bytes: Size = default("64MiB"),
        max_dead: int | None = None,
        keep: Duration = default(0),
        dedup_window: Duration = default(300),
        compression: int | None = None,
        section_bytes: Size = default("64MiB"),
        items_per_section: int | None = None,
    ) -> None:
        self._inner = Backend(path, settings(locals()), durability == "disk")

    enqueue_async = enqueue_many_async = commit_async = sync_async = left_out("asyncio")
    complete_async = left_out("asyncio")
    __reduce__ = left_out("passing a queue to another process")

    def __repr__(self) -> str:
        return f"<stowq.pure.Queue {self.path!r}{' closed' if self.closed else ''}>"


class Backend:
    """The store closes when nothing refers to this any more.

    With no limits and no other process a write never waits, so it ignores `timeout`.
    """

    def __init__(self, path: str | os.PathLike[str], settings: Settings, is_durable: bool) -> None:
        if not os.fspath(path) or "://" in str(path):
            raise ValueError(f"path must name a directory, not {path!r}")
        for name in settings.options.keys() & _LIMITS:
            refuse(f"setting {name}")
        for name, allowed in OPTION_RANGES.items():
            if settings.options.get(name, allowed[0]) not in allowed:
                raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}")
        for name in settings.groups:
            _checked_name(name)
        self._store = Store(Path(path).absolute(), settings, is_durable)
        self.close = self._store.close
        weakref.finalize(self, self.close)
        self.path = str(self._store.path)
        self.encoder = ItemCodec(settings.values, self._store.options)
        self._write_buffer = settings.write_buffer
        self._buffered_bytes = 0
        self._appended = array("Q")  # The positions that the next `commit` gives.

    @property
    def closed(self) -> bool:
        return self._store.closed

    def options(self) -> dict[str, int | None]:
        return self._store.options

    def enqueue(self, prepared: bytes, timeout: float | None) -> int:
        if prepared[0]:
            return self.store([prepared], timeout)[0]
        with self._store.lock:
            position = self._store.write([prepared], False)
            if self._appended:
                del self._appended[:]
        return position

    def store(self, prepared: list[bytes], timeout: float | None) -> Sequence[int]:
        highest_flags = max(prepared, default=b"\0")[0]  # The flags come first in a record.
        with self._store.lock:
            if highest_flags >= DEDUP_ID and any(record[0] & DEDUP_ID for record in prepared):
                positions: Sequence[int] = self._store.write_once(prepared)
            else:
                first = self._store.write(prepared, highest_flags > 0)
                positions = range(first, first + len(prepared))
            del self._appended[:]
        return positions

    def append(self, prepared: bytes, timeout: float | None) -> None:
        store = self._store
        with store.lock:
            store.check_writable()
            size = len(prepared) + (self._buffered_bytes if store.buffer else 0)
            if prepared[0] & DEDUP_ID:
                [position] = store.write_once([prepared])
            elif size > self._write_buffer:
                position = store.write([prepared], confirm=False)
            else:
                position = store.items.end + len(store.buffer)
                store.buffer.append(prepared)
                self._buffered_bytes = size
            self._appended.append(position)

    def commit(self, timeout: float | None) -> Sequence[int]:
        with self._store.lock:
            return self._commit()

    def _commit(self) -> list[int]:
        self._store.write([])
        positions = self._appended.tolist()
        del self._appended[:]
        return positions

    def sync(self, timeout: float | None) -> None:
        with self._store.using():
            self._commit()
            self._store.sync(always_prune=True)

    def set_completed(self, completed: bool) -> None:
        with self._store.using():
            if completed:
                self._commit()
            if completed != bool(self._store.options["_complete"]):
                self._store.catalog.set_option("_complete", 1 if completed else None)
                self._store.wake_readers()

    def is_completed(self) -> bool:
        with self._store.using():
            return bool(self._store.options["_complete"])

    def reader(
        self, group: str, lease: float | None, retry: Retry, holds_key: bool
    ) -> ReaderBackend:
        if lease is not None:
            refuse("leases")
        if self._store.options["max_age"] is not None:
            refuse("receiving from a queue that has max_age")
        with self._store.using():
            joined = self._store.groups.join(_checked_name(group))
            if joined.ledger.state.loans():
                refuse("receiving from a group that has lent messages to workers elsewhere")
            return ReaderBackend(self, self._store, self.encoder, joined, retry, holds_key)

    def replay(self, start: Place, follow: bool) -> ReplayBackend:
        if follow:
            refuse("follow")
        with self._store.using():
            position = max(self._locate(start) or 0, self._store.catalog.head())
        return ReplayBackend(self, self._store, self.encoder, position)

    def groups(self) -> list[str]:
        with self._store.using():
            return sorted(self._store.groups.journals())

    def add_group(self, name: str, start: Place) -> None:
        with self._store.using():
            self._store.groups.add(_checked_name(name), self._locate(start))

    def remove_group(self, name: str) -> None:
        with self._store.using():
            self._store.groups.remove(name)
            self._store.wake_readers()

    def stats(self, group: str) -> Stats:
        store = self._store
        with store.using(), store.catalog.directory.translating():
            state, manifest = store.groups.current_state(group), store.catalog.manifest
            counts = _backlog.count_all(state, store.items, now())
            return Stats(
                ready=counts.ready,
                delayed=counts.delayed,
                in_flight=counts.in_flight,
                dead=sum(entry.standing[0] == DEAD for entry in state.entries.values()),
                dropped=state.totals.dropped,
                oldest_age=counts.oldest_age,
                disk_bytes=sum(file.stat().st_size for file in store.path.iterdir()),
                paused=state.totals.paused,
                enqueued=manifest.pruned + sum(each.count for each in store.items.sections),
                acked=state.totals.acked,
                dead_lettered=state.totals.dead_lettered,
                torn_tails=manifest.torn_tails,
                expired=state.expired,
                floor=_backlog.floor_of(state, store.items),
                next=_backlog.next_of(state, store.items),
                tip=store.items.end,
            )

    def tenants(self, group: str) -> Mapping[str | None, TenantStats]:
        store = self._store
        with store.using():
            return _backlog.count_tenants(store.groups.current_state(group), store.items, now())

    def limit_tenants(
        self, group: str, rate: tuple[int, float] | None, concurrency: int | None
    ) -> None:
        stored_rate = rate and (rate[0], max(round(rate[1] * 1e6), 1))
        groups = self._store.groups
        with self._store.using():
            is_first = group == "default" and not groups.journals()
            found = groups.join(group) if is_first else groups[group]
            found.limit_tenants(stored_rate, concurrency and min(concurrency, _MAX_CONCURRENCY))
            found.ledger.journal.sync()
            self._store.wake_readers()

    def all_dead_letters(self, group: str) -> Iterator[DeadLetter[Any]]:
        with self._store.using():
            entries = self._store.groups.current_state(group).entries.items()
            positions = sorted(at for at, entry in entries if entry.standing[0] == DEAD)
        return filter(None, (self._dead_letter(group, at) for at in positions))

    configure = left_out("configure")
    cancel = set_paused = seek = left_out("cancel, pause, resume and seek")
    retry_dead = drop_dead = replace_dead = left_out("changing dead letters")
    store_async = commit_async = complete_async = sync_async = left_out("asyncio")
    close_async = check_asyncio = left_out("asyncio")

    def _dead_letter(self, name: str, position: int) -> DeadLetter[Any] | None:
        with self._store.using():
            group = self._store.groups[name]
            ledger, entry = group.ledger, group.ledger.state.entries.get(position)
            if entry is None or (found := group.read(position)) is None:
                return None
            damage = found if isinstance(found, Corrupt) else None
            notes = map(ledger.event, ledger.state.notes.get(position, ()))
            return DeadLetter(
                self.encoder,
                position,
                (entry.since, b"\0") if damage else found,
                queue=self.path,
                group=name,
                attempts=entry.attempts,
                failures=[Failure(to_datetime(note[1]), *note[2:]) for note in notes],
                damage=damage,
            )

    def _locate(self, place: Place) -> int | None:
        """None for the earliest."""
        items = self._store.items
        if isinstance(place, datetime):
            time = microseconds(place)
            recent = (section for section in items.sections if section.newest >= time)
            pages = (page for each in recent for page in items.pages(each.first, each.end))
            return next((page.first for page in pages if page.time >= time), items.end)
        if isinstance(place, int):
            return min(place, items.end)
        return items.end if place == "latest" else None


def _checked_name(name: str) -> str:
    well_formed = _GROUP_NAME.fullmatch(name) and name == name.strip() and name not in (".", "..")
    if not well_formed or len(name.encode()) > _MAX_GROUP_BYTES:
        raise ValueError(
            f"a group's name takes 1 to {_MAX_GROUP_BYTES} bytes, with no slash, no control "
            f"character and no space at either end, not {name[:300]!r}"
        )
    return name

"""`Queue`: users' calls, checked and passed to the store."""

from __future__ import annotations

import builtins
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from stowq._errors import TooLarge
from stowq._native import Item, Retry, timeout_seconds
from stowq._queue.codec import Codec, Values
from stowq._queue.options import Durability, Overflow, default, from_stored
from stowq._reports import Stats
from stowq._units import Duration, Size, size_in_bytes
from stowq.pure import _inspection
from stowq.pure._arguments import directory, group_name, stored_options
from stowq.pure._holder import Holder
from stowq.pure._items import DEDUP_ID, DeadLetter, pack_item
from stowq.pure._left_out import BlockingHandle, left_out, refuse
from stowq.pure._reader import Reader
from stowq.pure._replay import Place, Replay, locate
from stowq.pure._store import Store

T = TypeVar("T")


class Queue(BlockingHandle, Generic[T]):
    """`stowq.Queue` for one process that has the directory `path` to itself."""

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
        options = stored_options(
            max_items=max_items,
            max_bytes=max_bytes,
            max_age=max_age,
            overflow=overflow,
            max_item_bytes=max_item_bytes,
            max_dead=max_dead,
            keep=keep,
            dedup_window=dedup_window,
            compression=compression,
            section_bytes=section_bytes,
            items_per_section=items_per_section,
        )
        if durability not in ("disk", "process"):
            raise ValueError(f"durability must be 'disk' or 'process', not {durability!r}")
        if isinstance(groups, str):
            raise TypeError(f"groups must be a list of names, such as [{groups!r}]")
        names = list(map(group_name, groups))
        # Each reader and replay keeps one frame, so these two are only checked.
        size_in_bytes("page_cache", page_cache)
        size_in_bytes("replay_buffer", replay_buffer)
        self._write_buffer = size_in_bytes("write_buffer", write_buffer)
        self._buffered_bytes = 0
        self._values = Values(codec, type)
        self._store = store = Store(self, directory(path), create, options, durability == "disk")
        self._max_item_bytes: int = store.options["max_item_bytes"]
        self._limited = (store.options["max_items"], store.options["max_bytes"]) != (None, None)
        # Up to this length `bytes` need no other check.
        self._longest_plain = -1 if self._values.typed or self._limited else self._max_item_bytes
        try:
            for name in names:
                self.add_group(name)
        except BaseException:
            self.close()
            raise

    @property
    def path(self) -> str:
        return str(self._store.path)

    @property
    def closed(self) -> bool:
        return self._store.closed

    @property
    def options(self) -> dict[str, Any]:
        """The stored options, with durations in seconds and sizes in bytes."""
        return from_stored(self._store.options)

    @property
    def groups(self) -> list[str]:
        with self._store.using():
            return sorted(self._store.groups.journals())

    # Writing. With no limits and no other process it never waits, so `timeout` is only checked.

    def enqueue(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Duration | datetime | None = None,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> int:
        """Store one value and return its position. It is durable when this returns."""
        store = self._store
        if (
            (key is None and headers is None and delay is None)
            and (dedup_id is None and timeout is None)
            and isinstance(value, bytes)
            and len(value) <= self._longest_plain
        ):
            with store.lock:
                return store.write([b"\0" + value], False)
        timeout_seconds(timeout)
        return self._write([self._pack(value, key, headers, delay, dedup_id)])[0]

    def enqueue_many(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]:
        """Store all of `values` or none, and return their positions."""
        timeout_seconds(timeout)
        if isinstance(values, str | bytes | Mapping):
            raise TypeError(f"values must be a list of values, not one {type(values).__name__}")
        longest = self._longest_plain
        return self._write(
            [
                b"\0" + each if type(each) is bytes and len(each) <= longest else self._unwrap(each)
                for each in values
            ]
        )

    def append(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Duration | datetime | None = None,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> None:
        """Buffer one value. The next `commit`, `enqueue` or `close` makes it durable."""
        timeout_seconds(timeout)
        record, store = self._pack(value, key, headers, delay, dedup_id), self._store
        with store.lock:
            store.check_open()
            size = len(record) + (self._buffered_bytes if store.buffer else 0)
            if dedup_id is not None:
                store.write_once([record])
            elif size > self._write_buffer:
                store.write([record], confirm=False)
            else:
                store.buffer.append(record)
                self._buffered_bytes = size

    def commit(self, *, timeout: Duration | None = None) -> None:
        """Make all that was appended durable."""
        self.enqueue_many((), timeout=timeout)

    def sync(self, *, timeout: Duration | None = None) -> None:
        """Commit, put messages and acks on disk whatever the durability, and prune now."""
        self.commit(timeout=timeout)
        with self._store.using():
            self._store.sync(always_prune=True)

    def close(self) -> None:
        """Commit, and close this handle and its readers."""
        self._store.close()

    def _unwrap(self, value: Any) -> bytes:
        if isinstance(value, Item):
            return self._pack(value.value, value.key, value.headers, value.delay, value.dedup_id)
        return self._pack(value, None, None, None, None)

    def _pack(
        self,
        value: object,
        key: str | None,
        headers: Mapping[str, str] | None,
        delay: Duration | datetime | None,
        dedup_id: str | None,
    ) -> bytes:
        if self._limited:
            refuse("writing to a queue that has max_items or max_bytes")
        codec, body = self._values.encode(value)
        if len(body) > self._max_item_bytes:
            raise TooLarge(
                f"the value takes {len(body)} bytes, and max_item_bytes is {self._max_item_bytes}"
            )
        return pack_item(codec, body, key, headers, delay, dedup_id)

    def _write(self, records: list[bytes]) -> Sequence[int]:
        highest_flags = max(records, default=b"\0")[0]
        with self._store.lock:
            if highest_flags & DEDUP_ID:
                return self._store.write_once(records)
            first = self._store.write(records, highest_flags > 0)
        return range(first, first + len(records))

    # Reading

    def reader(
        self,
        group: str = "default",
        *,
        lease: Duration | None = None,
        retry: Retry = Retry(),
        on_dead: Literal["continue", "hold_key"] = "continue",
    ) -> Reader[T]:
        """A reader that shares `group`'s messages with the group's other readers."""
        store = self._store
        if lease is not None:
            refuse("leases")
        if store.options["max_age"] is not None:
            refuse("receiving from a queue that has max_age")
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be a stowq.Retry, not {type(retry).__name__}")
        if on_dead not in ("continue", "hold_key"):
            raise ValueError(f"on_dead must be 'continue' or 'hold_key', not {on_dead!r}")
        with store.using():
            found = store.groups.join(group_name(group))
            return Reader(Holder(self, store, found, retry, on_dead == "hold_key"), self._values)

    def replay(self, start: Place | None = None, *, follow: bool = False) -> Replay[T]:
        """The stored records from `start` on, claiming nothing."""
        if follow:
            refuse("follow")
        with self._store.using():
            position = locate(self._store.items, "earliest" if start is None else start)
            position = max(position or 0, self._store.catalog.head())
        return Replay(self, self._store, self._values, position)

    def stats(self, group: str = "default") -> Stats:
        """Counts by state for `group`, and the queue's size."""
        return _inspection.stats(self._store, group)

    def dead_letters(self, group: str = "default") -> Iterator[DeadLetter[T]]:
        """The dead letters of `group`, by position."""
        positions = _inspection.dead_positions(self._store, group)
        return filter(
            None,
            (_inspection.dead_letter(self._store, group, at, self._values) for at in positions),
        )

    # Groups

    def add_group(self, name: str, *, start: Place = "earliest") -> None:
        """Make a group unless it exists. It gets every stored message from `start` on."""
        with self._store.using():
            self._store.groups.add(group_name(name), locate(self._store.items, start))

    def remove_group(self, name: str) -> None:
        """Delete a group with its progress and dead letters."""
        with self._store.using():
            self._store.groups.remove(name)
            self._store.changed.notify_all()

    configure = left_out("configure")
    cancel = pause = resume = seek = left_out("cancel, pause, resume and seek")
    retry_dead = drop_dead = replace_dead = left_out(
        "retrying, replacing and dropping dead letters"
    )
    enqueue_async = enqueue_many_async = commit_async = sync_async = left_out("asyncio")
    __reduce__ = left_out("passing a queue to another process")

    def __repr__(self) -> str:
        return f"<stowq.pure.Queue {self.path!r}{' closed' if self.closed else ''}>"

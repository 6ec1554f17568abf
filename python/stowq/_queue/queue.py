"""`Queue`: the extension's class, with what is easier to say in Python."""

from __future__ import annotations

import builtins
import os
import sys
from _weakrefset import WeakSet  # `weakref` is slow to import.
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from stowq._native import DeadLetter, Item, Prepared, Retry, timeout_seconds
from stowq._native import Internals as NativeInternals
from stowq._native import Queue as NativeQueue
from stowq._os.fork import at_exit, load
from stowq._queue.closing import Closing
from stowq._queue.codec import Codec, Values
from stowq._queue.options import Durability, Overflow, default, from_stored, given, to_stored
from stowq._queue.reader import Reader, Replay
from stowq._units import Delay, Duration, Place, Size, size_in_bytes

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from stowq._queue.async_writes import Batcher

    T = TypeVar("T", default=Any)

_handles: WeakSet[Queue[Any]] = WeakSet()


class Queue(NativeQueue["T"], Closing):
    """A durable queue in the directory `path`, shared by any number of threads and processes.

    The options up to `groups` belong to this handle. The rest are stored with the queue and
    bind every process: left out, they are as stored, and only `configure` changes one.

    Args:
        path: The queue's directory, on a local disk.
        type: Values are checked against it at enqueue, and come back as it.
        codec: How values other than `bytes` are encoded.
        durability: What a confirmed write outlives: "disk" a power cut, "process" a crash.
        create: Whether to make a missing queue.
        page_cache: Memory for data that was read and verified.
        write_buffer: How much `append` gathers before it writes.
        replay_buffer: How much `replay` reads ahead.
        groups: Groups to make now, if they are missing.
        max_items: The most messages that the slowest group has yet to settle.
        max_bytes: A cap on the directory's size.
        max_age: A message that has waited this long is dropped.
        overflow: What a write does at `max_items` or `max_bytes`.
        max_item_bytes: The largest encoded value.
        max_dead: The most dead letters in a group. Past it the oldest goes.
        keep: How long settled messages stay, for replay and seek.
        dedup_window: How long a `dedup_id` is remembered.
        compression: A zstd level for new messages.
        section_bytes: The size to which a data file grows.
        items_per_section: The most messages in a data file.

    Raises:
        NotFound: There is no queue, and `create` is False.
        ValueError: An option differs from the stored one, or the directory holds other files.
        Unsupported: The file system may not be local, the format is newer, or a process of
            another release has the queue open.
        Corrupt: The manifest is damaged, and needs `stowq repair`.
    """

    _reopen: Callable[[], Queue[T]]

    def __new__(
        cls,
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
    ) -> Self:
        stored = {
            "max_items": max_items,
            "max_bytes": max_bytes,
            "max_age": max_age,
            "overflow": overflow,
            "max_item_bytes": max_item_bytes,
            "max_dead": max_dead,
            "keep": keep,
            "dedup_window": dedup_window,
            "compression": compression,
            "section_bytes": section_bytes,
            "items_per_section": items_per_section,
        }
        if isinstance(groups, str):
            raise TypeError(f"groups must be a list of names, such as [{groups!r}]")
        directory = _directory(path)
        # From another working directory, a relative path makes a second queue. Importing `logging`
        # to say so would slow a script's start, and without it nobody is listening.
        tells = (
            "logging" in sys.modules and not os.path.isabs(path) and not os.path.exists(directory)
        )
        self = super().__new__(
            cls,
            directory,
            Values(codec, type),
            durability,
            create,
            size_in_bytes("page_cache", page_cache),
            size_in_bytes("write_buffer", write_buffer),
            size_in_bytes("replay_buffer", replay_buffer),
            list(groups),
            to_stored(given(stored)),
        )
        if tells:
            load("logging").getLogger("stowq").info(
                "made a new directory for a queue at %s", directory
            )
        self._reopen = partial(
            cls,
            self.path,
            type=type,
            codec=codec,
            durability=durability,
            create=False,
            page_cache=page_cache,
            write_buffer=write_buffer,
            replay_buffer=replay_buffer,
        )
        _handles.add(self)
        return self

    def reader(
        self,
        group: str = "default",
        *,
        lease: Duration | None = None,
        retry: Retry = Retry(),
        on_dead: Literal["continue", "hold_key"] = "continue",
    ) -> Reader[T]:
        """A reader that shares `group`'s messages with the group's other readers.

        Args:
            group: It is made if it is missing, as long as no message has been settled.
            lease: How long a message may be held. By default, as long as the reader is open and
                its process is alive.
            retry: When a failed message comes back, and when it becomes a dead letter.
            on_dead: Whether a dead letter holds up the later messages of its key.

        Raises:
            NotFound: The group is missing, and a new one would have missed messages.
        """
        return Reader(self, group, lease, retry, on_dead, True)

    def replay(self, start: Place | None = None, *, follow: bool = False) -> Replay[T]:
        """Iterate over the stored records, claiming nothing.

        Args:
            start: A position, a time, "earliest" or "latest". By default the earliest.
            follow: Whether to wait for new records at the end.
        """
        return Replay(self, start, follow)

    def dead_letters(self, group: str = "default") -> Iterator[DeadLetter[T]]:
        """The dead letters of `group`, by position."""
        paged: Callable[[Any], Iterator[DeadLetter[T]]] = load("stowq._queue.paging").paged
        return paged(partial(self._inner.dead_letters, group))

    def configure(self, **stored_options: object) -> None:
        """Change stored options, named as in `Queue`, for every process. None lifts a limit.

        A tighter limit may drop messages at once.
        """
        self._inner.configure(to_stored(stored_options))

    @property
    def options(self) -> dict[str, Any]:
        """The stored options, with durations in seconds and sizes in bytes."""
        return from_stored(self._inner.options())

    async def enqueue_async(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        priority: int = 0,
        tenant: str | None = None,
        expires: Delay = None,
        timeout: Duration | None = None,
    ) -> int:
        """`enqueue` without blocking the loop. Concurrent calls share their syncs."""
        batcher: Batcher = load("stowq._queue.async_writes").batcher_of(self)
        # Not through `_inner`, which would cost a tenth of the call.
        prepared = batcher.inner.prepare(
            value, key, headers, delay, dedup_id, priority, tenant, expires
        )
        seconds = None if timeout is None else timeout_seconds(timeout)
        return (await batcher.submit(prepared, seconds))[0]

    async def enqueue_many_async(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]:
        """`enqueue_many` without blocking the loop."""
        inner = Internals(self)
        return await inner.store_async(inner.prepare_many(values, atomic), timeout)

    async def commit_async(self, *, timeout: Duration | None = None) -> Sequence[int]:
        """`commit` without blocking the loop."""
        inner = Internals(self)
        return await inner.store_async(inner.prepare_commit(), timeout)

    async def complete_async(self) -> None:
        """`complete` without blocking the loop."""
        await self.commit_async()
        await load("stowq._os.loops").run(self.complete)

    async def sync_async(self, *, timeout: Duration | None = None) -> None:
        """`sync` without blocking the loop."""
        await self.commit_async(timeout=timeout)
        await load("stowq._os.loops").run_unstalled(self.sync, timeout)

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            if not self.closed:
                await self.commit_async()
        finally:
            await super().__aexit__()

    @property
    def _inner(self) -> Internals[T]:
        # Not kept, since a cycle would delay the close of a queue that is dropped.
        return Internals(self)

    def __reduce__(self) -> tuple[Callable[[], Queue[T]], tuple[()]]:
        """A child process that is handed a queue opens it again by its path."""
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"<stowq.Queue {self.path!r}{' closed' if self.closed else ''}>"


class Internals(NativeInternals["T"]):
    """What stowq's upper layers need of a queue, beyond its public calls."""

    __slots__ = ()

    def reader(
        self,
        group: str,
        *,
        retry: Retry,
        on_dead: Literal["continue", "hold_key"] = "continue",
        orders_keys: bool = True,
        quarantines: bool = True,
        asks: bool = False,
        lease: Duration | None = None,
        lends: bool = False,
    ) -> Reader[T]:
        """`Queue.reader`, which may ignore keys, or hand out a poison message beside others.

        One that `asks` receives through `_take`, in a queue that has the option `_kinds`. What
        one that `lends` receives is held by no process, until `settle_loans` or the lease's end.
        """
        options = orders_keys, quarantines and not lends, asks, lends
        return Reader(self.handle, group, lease, retry, on_dead, *options)

    def store_async(self, prepared: Prepared, timeout: Duration | None) -> Awaitable[Sequence[int]]:
        """`store` without blocking the loop. Concurrent calls share their syncs."""
        batcher: Batcher = load("stowq._queue.async_writes").batcher_of(self.handle)
        return batcher.submit(prepared, timeout_seconds(timeout))


def _directory(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if not isinstance(text, str):
        raise TypeError("path must be text or a Path, not bytes")
    if not text or "\0" in text:
        raise ValueError(f"path must name a directory, not {text!r}")
    if "://" in text:
        raise ValueError("stowq.Queue takes a directory; for a nats:// URL use stowq.nats.Queue")
    if ".." not in text.split(os.sep):
        return os.path.abspath(text)
    # After a symbolic link, ".." is not what tidying the text would make it.
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


@at_exit
def _flush_at_exit() -> None:
    # Not closed: a daemon thread may still be working on a message, and later hooks may enqueue.
    with ExitStack() as flushes:  # One that fails does not keep the others from theirs.
        for queue in list(_handles):
            flushes.callback(queue.close if queue.closed else queue._inner.flush_at_exit)

"""`Queue`, and its back end, which takes each call from the caller's thread over to the loop."""

from __future__ import annotations

import asyncio
import builtins
import os
import ssl
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self
from weakref import WeakSet

from stowq._backend.front.arguments import Settings, attributes, checked_place, settings
from stowq._backend.front.messages import DeadLetter, Record
from stowq._backend.queue import Place, RemoteQueue
from stowq._errors import Closed
from stowq._native import Item, Retry, timeout_seconds
from stowq._os.fork import at_exit
from stowq._queue.codec import Codec, Values
from stowq._queue.options import Durability, Overflow, default
from stowq._queue.paging import paged
from stowq._reports import Holding, Progress, Stats
from stowq._units import Duration, Size
from stowq.nats._client import loop
from stowq.nats._client.address import Address, parse
from stowq.nats._client.connection import RETRY_SECONDS
from stowq.nats._client.loop import PerProcess, Work, spawn
from stowq.nats._client.pulls import Scan
from stowq.nats._queue import admin, inspection
from stowq.nats._queue.fetcher import Fetcher
from stowq.nats._queue.gc import GarbageCollector
from stowq.nats._queue.groups import Groups
from stowq.nats._queue.holds import BusQuarantine
from stowq.nats._queue.reader import ReaderBackend, ReplayBackend
from stowq.nats._queue.storage import Storage, check_group_name, check_options
from stowq.nats._queue.wire import MessageCodec, Outgoing, no_keys, outgoing
from stowq.nats._queue.writer import Writer

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")

R = TypeVar("R")
P = ParamSpec("P")

# About what Python needs to buffer a message, beside its body.
_BYTES_PER_MESSAGE = 128

_sessions: weakref.WeakSet[PerProcess[Session]] = weakref.WeakSet()


class Queue(RemoteQueue[T]):
    """A queue on NATS JetStream.

    It has the calls and options of `stowq.Queue`, and raises `Unsupported` for a promise that
    JetStream cannot keep. Options that tune a directory's files and caches have no effect.

    Args:
        url: The servers and the queue's name, such as "nats://host:4222/jobs".
        replicas: How many servers keep each message. It is fixed when the queue is made, by
            default at as many as the cluster allows, up to three.
        ack_wait: When a silent holder loses its messages. It is fixed too, by default at 15 s.
        user: Signs in with `password`. This and the next five go before the URL's own.
        password: The user's password.
        token: A token to sign in with.
        creds: A credentials file, with a JWT and a seed.
        nkey: A file with a seed.
        tls: The TLS settings, in place of those that the URL gives.

    Raises:
        Unreachable: No server answers.
        Refused: The credentials are wrong, or TLS could not be agreed.
        NotFound: There is no such queue, and `create` is False.
        ValueError: An option differs from the stored one.
    """

    _inner: Backend

    def __init__(
        self,
        url: str,
        *,
        replicas: int | None = None,
        ack_wait: Duration | None = None,
        user: str | None = None,
        password: str | None = None,
        token: str | None = None,
        creds: str | os.PathLike[str] | None = None,
        nkey: str | os.PathLike[str] | None = None,
        tls: ssl.SSLContext | None = None,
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
        checked = settings(locals())
        sign_in = {"user": user, "password": password, "token": token, "creds": creds, "nkey": nkey}
        address = parse(url, replicas=replicas, ack_wait=ack_wait, tls=tls, **sign_in)
        self._inner = Backend(address, checked, takes_keys=False)
        self._arguments = (address, type, codec, checked.write_buffer, False)

    @classmethod
    def _at(
        cls,
        address: Address,
        type: Any = Any,
        codec: Any = "msgpack",
        write_buffer: int = 0,
        takes_keys: bool = False,
        *,
        create: bool = False,
        groups: tuple[str, ...] = (),
    ) -> Self:
        """Open a queue by its parsed address: for the bus, the tasks and unpickling."""
        self = cls.__new__(cls)
        checked = Settings(Values(codec, type), create, write_buffer, groups)
        self._inner = Backend(address, checked, takes_keys)
        self._arguments = (address, type, codec, write_buffer, takes_keys)
        return self

    @property
    def replicas(self) -> int:
        """How many servers keep each message."""
        return self._inner.session.get().storage.bucket.replicas

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        """A child process that is handed a queue connects again, with the same credentials."""
        return self._at, self._arguments

    def __repr__(self) -> str:
        return f"<stowq.nats.Queue {self.path!r}{' closed' if self.closed else ''}>"


class Session:
    """All that one handle on a queue has on the loop. A forked child opens its own."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.groups = Groups(storage)
        self.collector = GarbageCollector(self.groups)
        self.writer = Writer(self.groups, self.collector)
        self.appended: deque[Outgoing] = deque()
        """Callers add to it on their own threads."""
        self._closing: asyncio.Task[None] | None = None
        self._committing = asyncio.Lock()
        self._fetchers: WeakSet[Fetcher] = WeakSet()
        self._private: set[str] = set()
        self._has_read = False
        self._collecting = spawn(self.collector.run())

    @classmethod
    async def open(
        cls,
        address: Address,
        options: Mapping[str, int | None] | None = None,
        create: bool = False,
        groups: Sequence[str] = (),
    ) -> Session:
        session = cls(await Storage.open(address, options or {}, create))
        try:
            for name in groups:
                await session.add_group(name, "earliest")
        except BaseException:
            await session.close()
            raise
        return session

    async def store(self, messages: Sequence[Outgoing], timeout: float | None) -> list[int]:
        """Commit what was appended, and then store `messages`."""
        if self.appended:
            async with self._committing:
                try:
                    await self.writer.store(list(self.appended.copy()), timeout)
                finally:
                    while self.appended and self.appended[0].position:
                        self.appended.popleft()
        await self.writer.store(messages, timeout)
        return [message.position for message in messages]

    async def sync(self, timeout: float | None) -> None:
        await self.store((), timeout)
        await self.collector.collect()

    async def stats(self, group: str) -> Stats:
        await self.storage.refresh_if_stale()
        await self.collector.expire()
        return await inspection.stats(self.groups, group)

    async def group_names(self) -> list[str]:
        await self.collector.remove_orphans()
        return sorted(self.storage.manifest.groups)

    async def configure(self, options: Mapping[str, int | None]) -> None:
        check_options(options)
        # What the old limits have dropped must not come back with the new ones.
        await self.storage.refresh()
        await self.collector.expire()
        await self.collector.forget_dropped()
        await self.storage.configure(options)
        for ledger in await self.groups.all():
            await ledger.enforce_max_dead()

    async def locate(self, start: Place) -> int:
        await self.collector.forget_dropped()
        return await self.storage.locate(start)

    async def add_group(self, name: str, start: Place) -> None:
        check_group_name(name)
        if name not in (await self.storage.refresh()).groups:
            await self.collector.forget_dropped()
        await self.groups.add(name, start)

    async def seek(self, group: str, to: Place) -> None:
        await self.collector.forget_dropped()
        await self.groups.seek(group, to)

    async def add_private_group(self, name: str, start: Place) -> None:
        await self.collector.owners.acquire(name)
        self._private.add(name)
        await self.groups.add(name, start, private=True)

    async def remove_group(self, name: str) -> None:
        await self.groups.remove(name)
        if name in self._private:
            self._private.remove(name)
            await self.collector.owners.release(name)

    async def drop_before(self, position: int, group: str = "default") -> int:
        """Make `group` skip what waits below `position`. Returns how many that was."""
        counts = await self.groups.stats_of(group)
        count = max(position - 1 - counts.consumer.cursor, 0)
        count += sum(at < position and at <= counts.consumer.cursor for at in counts.waiting)
        return await self.collector.drop(counts.ledger, count, position)

    async def purge_below(self, floor: int) -> None:
        """Purge what is settled below `floor`, whatever would keep it."""
        if (count := floor - (await self.storage.stream.span()).first) > 0:
            await self.collector.prune(at_least=count)

    async def open_fetcher(
        self,
        name: str,
        retry: Retry,
        lease: float | None = None,
        ordered: bool = False,
        quarantine: BusQuarantine | None = None,
    ) -> Fetcher:
        ledger = await self.groups.for_reader(name)
        fetcher = Fetcher(self.groups, ledger, lease, retry, ordered, quarantine)
        if self._closing:
            raise Closed(f"the queue {self.storage.address} is closed")
        await fetcher.open()
        self._fetchers.add(fetcher)
        self._has_read = True
        return fetcher

    async def open_scan(self) -> Scan:
        return Scan(self.storage.stream, self.storage.subjects, 1)

    async def close(self) -> None:
        """Every call has the outcome of the first, so that none returns over a lost write."""
        self._closing = self._closing or spawn(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        self.writer.closing = True
        self.storage.changed.notify()
        self._collecting.cancel()
        async with AsyncExitStack() as steps:
            steps.push_async_callback(self.storage.close)
            steps.callback(self.collector.owners.stop)
            if self._has_read or self.storage.limits.drops_oldest:
                steps.push_async_callback(self.collector.before_closing)
            for fetcher in list(self._fetchers):
                steps.push_async_callback(fetcher.close)
            while self.appended:
                await self.store((), RETRY_SECONDS)


def _on_loop(
    method: Callable[Concatenate[Session, P], Work[R]],
) -> Callable[Concatenate[Backend, P], R]:
    """A method of `Backend` that waits for `method` of this process's session."""

    def call(self: Backend, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return loop.run(method(self.session.get(), *arguments, **keywords))

    return call


class Backend:
    """The front's `QueueBackend`, and the upper layers' `Internals`."""

    def __init__(self, address: Address, settings: Settings, takes_keys: bool) -> None:
        check_options(settings.options)
        for name in settings.groups:
            check_group_name(name)
        self.path = str(address)
        self.encoder = MessageCodec(settings.values, takes_keys)
        self.session = PerProcess(f"the queue {address}", partial(Session.open, address))
        self.session.get(
            partial(Session.open, address, settings.options, settings.create, settings.groups)
        )
        self._call = self.session.call
        self._write_buffer = settings.write_buffer
        self._appended_bytes = 0
        _sessions.add(self.session)

    @property
    def closed(self) -> bool:
        return self.session.closed

    def close(self) -> None:
        self.session.close()

    async def close_async(self) -> None:
        await self.session.close_async()

    def check_asyncio(self) -> None:
        pass

    # Writing

    def prepare_many(self, values: Iterable[object], atomic: bool) -> list[Outgoing]:
        return self.encoder.prepare_many(values, atomic)

    def prepare_raw(self, items: Iterable[tuple[str, Item[bytes]]]) -> list[Outgoing]:
        prepared = []
        for codec, item in items:
            checked = attributes(item.key, item.headers, item.delay, item.dedup_id)
            prepared.append(outgoing(codec, item.value, checked))
            self.session.get().writer.check_size(prepared[-1])
        return prepared

    def enqueue(self, prepared: Outgoing, timeout: float | None) -> int:
        return self.store([prepared], timeout)[0]

    def store(self, prepared: Sequence[Outgoing], timeout: Duration | None) -> list[int]:
        session = self.session.get()
        is_simple = len(prepared) == 1 and timeout is None and not session.appended
        if is_simple and session.writer.try_from_thread(prepared[0]):
            return [prepared[0].position]
        return loop.run(session.store(prepared, timeout_seconds(timeout)))

    async def store_async(
        self, prepared: Sequence[Outgoing], timeout: Duration | None
    ) -> list[int]:
        wait = timeout_seconds(timeout)
        return await loop.run_async(self.session.get().store(prepared, wait))

    def append(self, prepared: Outgoing, timeout: float | None) -> None:
        session = self.session.get()
        session.writer.check_size(prepared)
        if session.appended and self._appended_bytes >= self._write_buffer:
            self.store((), timeout)
        if not session.appended:
            self._appended_bytes = 0
        self._appended_bytes += len(prepared.body) + _BYTES_PER_MESSAGE
        session.appended.append(prepared)
        self.session.get()  # Raises if another thread's `close` has committed just before.

    sync = _on_loop(Session.sync)

    async def sync_async(self, timeout: float | None) -> None:
        await loop.run_async(self.session.get().sync(timeout))

    # Reading

    def reader(
        self, group: str, lease: float | None, retry: Retry, holds_key: bool
    ) -> ReaderBackend:
        check_group_name(group)
        if holds_key:
            raise no_keys("on_dead='hold_key'")
        open = partial(Session.open_fetcher, name=group, lease=lease, retry=retry)
        return ReaderBackend(self.session, self.encoder, open)

    def ordered_reader(
        self, group: str, retry: Retry, quarantine: BusQuarantine | None
    ) -> ReaderBackend:
        """For a partition's owner, which is its group's only reader."""
        open = partial(
            Session.open_fetcher, name=group, retry=retry, ordered=True, quarantine=quarantine
        )
        return ReaderBackend(self.session, self.encoder, open)

    def replay(self, start: Place, follow: bool) -> ReplayBackend:
        position = self._call(lambda session: session.locate(start))
        return ReplayBackend(self.session, self.encoder, Session.open_scan, position, follow)

    # Groups and options

    groups = _on_loop(Session.group_names)
    add_group = _on_loop(Session.add_group)
    add_private_group = _on_loop(Session.add_private_group)
    remove_group = _on_loop(Session.remove_group)
    seek = _on_loop(Session.seek)
    drop_before = _on_loop(Session.drop_before)
    purge_below = _on_loop(Session.purge_below)
    configure = _on_loop(Session.configure)

    def options(self) -> dict[str, int | None]:
        return self._call(lambda session: session.storage.refresh()).stored_options()

    def set_paused(self, group: str, paused: bool) -> None:
        self._call(lambda session: session.groups.set_paused(group, paused))

    # Single messages

    def cancel(self, group: str, position: int) -> bool:
        return self._call(lambda session: admin.cancel(session.groups, group, position))

    def retry_dead(self, group: str, positions: set[int] | None) -> int:
        return self._call(lambda s: admin.retry_dead(s.groups, s.writer, group, positions))

    def drop_dead(self, group: str, positions: set[int] | None) -> int:
        return self._call(lambda s: admin.drop_dead(s.groups, group, positions))

    def replace_dead(self, group: str, position: int, codec: str, body: bytes) -> None:
        self._call(lambda s: admin.replace_dead(s.groups, s.writer, group, position, codec, body))

    # Looking

    stats = _on_loop(Session.stats)

    def all_dead_letters(self, group: str) -> Iterator[DeadLetter[Any]]:
        return paged(partial(self.dead_letters, group))

    def dead_letters(self, group: str, start: int, limit: int) -> list[DeadLetter[Any]]:
        page = self._call(lambda s: inspection.dead_letters(s.groups, group, start, limit))
        return [
            DeadLetter(
                self.encoder,
                found.position,
                found,
                queue=self.path,
                group=group,
                attempts=entry.meta.attempts if entry.meta else 0,
                failures=inspection.failures(entry.detail.failures),
            )
            for found, entry in page
        ]

    def record(self, position: int, group: str | None = None) -> Record[Any] | None:
        found = self._call(lambda s: inspection.record(s.groups, position, group))
        return Record(self.encoder, position, found) if found else None

    def pending(
        self, state: Literal["ready", "delayed"], start: int, limit: int, group: str = "default"
    ) -> list[Record[Any]]:
        page = self._call(lambda s: inspection.pending(s.groups, group, state, start, limit))
        return [Record(self.encoder, found.position, found) for found in page]

    def progress(self, position: int, group: str = "default") -> Progress | None:
        return self._call(lambda s: inspection.progress(s.groups, group, position))

    def holdings(self, limit: int, group: str = "default") -> list[Holding]:
        return self._call(lambda s: inspection.holdings(s.groups, group, limit))

    def backlog(self, group: str = "default") -> tuple[int, int]:
        return self._call(lambda s: inspection.backlog(s.groups, group))

    def locate(self, to: Place) -> int:
        place = checked_place(to)
        position = self._call(lambda session: session.locate(place))
        # A purge stops at the first unsettled event, so a topic may store some below its floor.
        return max(position, self.session.get().storage.manifest.options.get("_floor") or 0)

    def locate_last(self, count: int) -> int:
        return self._call(lambda s: inspection.locate_last(s.storage, count))

    def count(self, start: int, end: int) -> int:
        return self._call(lambda s: inspection.count(s.storage, start, end))


@at_exit
def _commit_at_exit() -> None:
    with ExitStack() as commits:  # One that fails does not keep the others from theirs.
        for each in list(_sessions):
            if (session := each.peek()) and session.appended and not each.closed:
                commits.callback(each.call, lambda session: session.store((), RETRY_SECONDS))

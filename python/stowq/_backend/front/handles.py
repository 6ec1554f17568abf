"""`Queue`, `Reader` and `Replay`: users' calls, checked and passed to a back end."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar

from stowq._backend.front.arguments import group_name, lease_seconds
from stowq._backend.front.backend import Handle, QueueBackend, ReaderBackend, ReplayBackend
from stowq._backend.front.messages import Batch, DeadLetter, Message, Record
from stowq._errors import Closed, Unsupported
from stowq._native import Item, Retry, seconds, timeout_seconds
from stowq._os.fork import load
from stowq._queue.closing import Closing
from stowq._queue.options import from_stored, to_stored
from stowq._reports import Stats, TenantStats
from stowq._units import Delay, Duration, Place, Size, checked_place, size_in_bytes, whole_number
from stowq._units import rate as parse_rate

T = TypeVar("T")


class _Closing(Closing):
    """`close`, `with` and `async with`, which the three classes share."""

    _inner: Handle

    def close(self) -> None:
        """Close it. A queue commits and closes its readers, and a reader releases what it holds.

        Other threads' waits on it end. A second call does nothing. A signal handler may call it.
        """
        self._inner.close()

    @property
    def closed(self) -> bool:
        """Whether it, or the queue that it came from, has been closed."""
        return self._inner.closed

    def __aenter__(self) -> Coroutine[Any, Any, Self]:
        async def entered() -> Self:
            return self

        self._inner.check_asyncio()
        return entered()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._inner.close_async()


class Reader(_Closing, Generic[T]):
    """Receives one group's messages, by its calls or by iteration. Made by `Queue.reader`."""

    _inner: ReaderBackend

    def __init__(self, backend: ReaderBackend, group: str) -> None:
        self._inner = backend
        self.group = group
        """The name of the group that it reads for."""

    def recv(self, timeout: Duration | None = None) -> Message[T] | None:
        """Wait for a message and hold it, or give None at `timeout`: see `stowq.Reader.recv`."""
        wait = None if timeout is None else timeout_seconds(timeout)
        return self._inner.receive(1, None, 0, wait).first()

    def try_recv(self) -> Message[T] | None:
        """A message if one is ready, or else None."""
        return self.recv(0)

    def recv_many(
        self,
        max_items: int,
        *,
        max_bytes: Size | None = None,
        linger: Duration = 0,
        timeout: Duration | None = None,
    ) -> Batch[T]:
        """Wait for a message, and take others that are ready too: see `stowq.Reader.recv_many`."""
        return Batch(self._inner.receive(*_limits(max_items, max_bytes, linger, timeout)))

    async def recv_async(self, timeout: Duration | None = None) -> Message[T] | None:
        """`recv` without blocking the loop. If it is cancelled it has taken nothing."""
        return (await self._inner.receive_async(1, None, 0, timeout_seconds(timeout))).first()

    async def recv_many_async(
        self,
        max_items: int,
        *,
        max_bytes: Size | None = None,
        linger: Duration = 0,
        timeout: Duration | None = None,
    ) -> Batch[T]:
        """`recv_many` without blocking the loop. If it is cancelled it has taken nothing."""
        limits = _limits(max_items, max_bytes, linger, timeout)
        return Batch(await self._inner.receive_async(*limits))

    def ack(self, position: int) -> None:
        """Ack the message at `position`. Raises `LeaseLost` unless this reader holds it."""
        self._inner.ack(whole_number("position", position))

    def ack_up_to(self, position: int) -> None:
        """Ack all that this reader holds below `position`."""
        self._inner.ack_up_to(whole_number("position", position))

    def consume(self, handler: Callable[[Message[T]], object]) -> None:
        """Call `handler` with each message until the reader is closed.

        A return acks. An exception is logged and nacks, and the loop goes on.
        """
        load("stowq._queue.consume").consume(self, handler)

    async def consume_async(self, handler: Callable[[Message[T]], Awaitable[object]]) -> None:
        """`consume` for an `async def` handler."""
        await load("stowq._queue.consume").consume_async(self, handler)

    def fileno(self) -> int:
        """A descriptor that turns readable when `try_recv` is worth calling. Never read it."""
        return self._inner.fileno()

    def _poll(self, max_items: int, max_bytes: Size | None = None) -> Batch[T]:
        return Batch(self._inner.poll(*_limits(max_items, max_bytes, 0, 0)[:2]))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message[T]:
        try:
            message = self.recv()
        except Closed:
            raise StopIteration from None
        assert message is not None
        return message

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[T]:
        try:
            return (await self.recv_many_async(1))[0]
        except Closed:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<stowq Reader of group {self.group!r}{' closed' if self.closed else ''}>"


class Replay(_Closing, Generic[T]):
    """An iterator of stored records, plain or `async`. Made by `Queue.replay`."""

    _inner: ReplayBackend

    def __init__(self, backend: ReplayBackend) -> None:
        self._inner = backend

    def fileno(self) -> int:
        """Raises `Unsupported`: only a replay of `stowq.Queue` has a descriptor to wait on."""
        raise Unsupported("this replay has no fileno: iterate over it, or use stowq.Queue")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record[T]:
        if (record := self._inner.next()) is None:
            raise StopIteration
        return record

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record[T]:
        if (record := await self._inner.next_async()) is None:
            raise StopAsyncIteration
        return record


class Queue(_Closing, Generic[T]):
    """The calls of `stowq.Queue`. A subclass takes the arguments, and opens the back end."""

    _inner: QueueBackend

    def enqueue(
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
        """Store one value, have it confirmed, and return its position: see `stowq.Queue.enqueue`.

        On NATS `timeout` also bounds the wait for a server that is away.
        """
        encoder = self._inner.encoder
        prepared = encoder.prepare(value, key, headers, delay, dedup_id, priority, tenant, expires)
        return self._inner.enqueue(prepared, None if timeout is None else timeout_seconds(timeout))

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
        """`enqueue` without blocking the loop."""
        encoder = self._inner.encoder
        prepared = encoder.prepare(value, key, headers, delay, dedup_id, priority, tenant, expires)
        return (await self._inner.store_async([prepared], timeout_seconds(timeout)))[0]

    def enqueue_many(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]:
        """Store several values, and return their positions: see `stowq.Queue.enqueue_many`.

        On NATS more than one value needs `atomic=False`.
        """
        prepared = self._inner.encoder.prepare_many(values, atomic)
        return self._inner.store(prepared, timeout_seconds(timeout))

    async def enqueue_many_async(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]:
        """`enqueue_many` without blocking the loop."""
        prepared = self._inner.encoder.prepare_many(values, atomic)
        return await self._inner.store_async(prepared, timeout_seconds(timeout))

    def append(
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
    ) -> None:
        """`enqueue` into a buffer. The next `commit`, `enqueue` or `close` has it confirmed."""
        encoder = self._inner.encoder
        prepared = encoder.prepare(value, key, headers, delay, dedup_id, priority, tenant, expires)
        self._inner.append(prepared, timeout_seconds(timeout))

    def commit(self, *, timeout: Duration | None = None) -> Sequence[int]:
        """Have all that was appended confirmed. `timeout` is as for `enqueue`.

        Returns:
            The positions of what was appended since this handle's last commit, enqueue or sync.
        """
        return self._inner.commit(timeout_seconds(timeout))

    async def commit_async(self, *, timeout: Duration | None = None) -> Sequence[int]:
        """`commit` without blocking the loop."""
        return await self._inner.commit_async(timeout_seconds(timeout))

    def sync(self, *, timeout: Duration | None = None) -> None:
        """Commit, and prune now. A directory is synced too, while a server syncs by its rules."""
        self._inner.sync(timeout_seconds(timeout))

    async def sync_async(self, *, timeout: Duration | None = None) -> None:
        """`sync` without blocking the loop."""
        await self._inner.sync_async(timeout_seconds(timeout))

    def reader(
        self,
        group: str = "default",
        *,
        lease: Duration | None = None,
        retry: Retry = Retry(),
        on_dead: Literal["continue", "hold_key"] = "continue",
    ) -> Reader[T]:
        """A reader that shares `group`'s messages with its others: see `stowq.Queue.reader`."""
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be a stowq.Retry, not {type(retry).__name__}")
        if on_dead not in ("continue", "hold_key"):
            raise ValueError(f"on_dead must be 'continue' or 'hold_key', not {on_dead!r}")
        length = None if lease is None else lease_seconds(lease)
        backend = self._inner.reader(group_name(group), length, retry, on_dead == "hold_key")
        return Reader(backend, group)

    def replay(self, start: Place | None = None, *, follow: bool = False) -> Replay[T]:
        """The stored records from `start` on, claiming nothing: see `stowq.Queue.replay`."""
        place = "earliest" if start is None else checked_place("start", start)
        return Replay(self._inner.replay(place, follow))

    def stats(self, group: str = "default") -> Stats:
        """Counts by state for `group`, and the queue's size."""
        return self._inner.stats(group)

    def tenants(self, group: str = "default") -> Mapping[str | None, TenantStats]:
        """What each tenant has unsettled in `group`: see `stowq.Queue.tenants`."""
        return self._inner.tenants(group)

    def limit_tenants(
        self, rate: str | None = None, concurrency: int | None = None, group: str = "default"
    ) -> None:
        """Store limits that bind each tenant of `group`: see `stowq.Queue.limit_tenants`."""
        if concurrency is not None and not whole_number("concurrency", concurrency):
            raise ValueError("concurrency must be at least 1, or None for no limit")
        starts = None if rate is None else parse_rate("rate", rate)
        self._inner.limit_tenants(group_name(group), starts, concurrency)

    def complete(self) -> None:
        """Commit, and end the stream for every process: see `stowq.Queue.complete`."""
        self._inner.set_completed(True)

    async def complete_async(self) -> None:
        """`complete` without blocking the loop."""
        await self._inner.complete_async()

    def reopen(self) -> None:
        """Undo `complete`."""
        self._inner.set_completed(False)

    @property
    def completed(self) -> bool:
        """Whether `complete` was called, by any process, and not undone."""
        return self._inner.is_completed()

    def dead_letters(self, group: str = "default") -> Iterator[DeadLetter[T]]:
        """The dead letters of `group`, by position."""
        return self._inner.all_dead_letters(group)

    def retry_dead(self, positions: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Deliver the dead letters at `positions`, or all, to `group` again. Returns how many."""
        return self._inner.retry_dead(group, _positions(positions))

    def drop_dead(self, positions: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Delete the dead letters at `positions`, or by default all. Returns how many."""
        return self._inner.drop_dead(group, _positions(positions))

    def replace_dead(self, position: int, value: T, *, group: str = "default") -> None:
        """`retry_dead` for one dead letter, with a new value. A missing one is `NotFound`."""
        whole_number("position", position)
        self._inner.replace_dead(group, position, *self._inner.encoder.values.encode(value))

    def cancel(self, position: int, *, group: str = "default") -> bool:
        """Settle a waiting message undelivered. False if it is held, dead, settled or unknown."""
        return self._inner.cancel(group, whole_number("position", position))

    def pause(self, group: str = "default") -> None:
        """Stop deliveries to `group` in every process. Held messages can still be settled."""
        self._inner.set_paused(group, True)

    def resume(self, group: str = "default") -> None:
        """Undo `pause`."""
        self._inner.set_paused(group, False)

    def seek(self, to: Place, *, group: str = "default") -> None:
        """Make `group` go on from a position, an aware datetime, "earliest" or "latest".

        On NATS it is `Unsupported` while readers of the group hold messages.
        """
        self._inner.seek(group, checked_place("to", to))

    def add_group(self, name: str, *, start: Place = "earliest") -> None:
        """Make a group unless it exists. It gets every stored message from `start` on."""
        self._inner.add_group(group_name(name), checked_place("start", start))

    def remove_group(self, name: str) -> None:
        """Delete a group with its progress and dead letters. A missing one is `NotFound`."""
        self._inner.remove_group(name)

    def configure(self, **stored_options: object) -> None:
        """Change stored options, such as `max_items`, for every process. None lifts a limit."""
        self._inner.configure(to_stored(stored_options))

    @property
    def groups(self) -> list[str]:
        """The groups' names, sorted."""
        return self._inner.groups()

    @property
    def options(self) -> dict[str, Any]:
        """The stored options, with durations in seconds and sizes in bytes."""
        return from_stored(self._inner.options())

    @property
    def path(self) -> str:
        """The directory, or the URL without its credentials and options."""
        return self._inner.path


def _limits(
    max_items: int, max_bytes: Size | None, linger: Duration | None, timeout: Duration | None
) -> tuple[int, int | None, float, float | None]:
    if not whole_number("max_items", max_items):
        raise ValueError("max_items must be at least 1")
    size = None if max_bytes is None else size_in_bytes("max_bytes", max_bytes)
    return max_items, size, seconds("linger", linger or 0), timeout_seconds(timeout)


def _positions(positions: Iterable[int] | None) -> set[int] | None:
    return None if positions is None else {whole_number("a position", at) for at in positions}

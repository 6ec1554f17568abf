"""`Queue`, and its back end, which takes each call from the caller's thread over to the loop."""

from __future__ import annotations

import builtins
import os
import ssl
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    NoReturn,
    ParamSpec,
    Self,
    TypeVar,
    cast,
)
from weakref import WeakSet

from stowq._backend.front.arguments import Settings, attributes, options_of, settings
from stowq._backend.front.messages import DeadLetter, Message, Record
from stowq._backend.queue import RemoteQueue
from stowq._native import Item, Retry, timeout_seconds
from stowq._os.fork import at_exit
from stowq._queue.codec import Codec, Values
from stowq._queue.options import Durability, Overflow, default
from stowq._queue.paging import paged
from stowq._units import Duration, Place, Size, checked_place
from stowq.nats._client import loop
from stowq.nats._client.address import Address, parse
from stowq.nats._client.connection import RETRY_SECONDS
from stowq.nats._client.loop import PerProcess, Work
from stowq.nats._queue import admin, inspection
from stowq.nats._queue.deliveries import Delivery
from stowq.nats._queue.fetcher import ReaderOptions
from stowq.nats._queue.reader import ReaderBackend, ReplayBackend
from stowq.nats._queue.session import Session
from stowq.nats._queue.storage import check_group_name, check_options
from stowq.nats._queue.wire import MessageCodec, Outgoing, no_keys, no_tenants, outgoing

if TYPE_CHECKING:
    from stowq._queue.queue import T  # It has a default, which Python 3.11 cannot give.
else:
    T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# About what Python needs to buffer a message, beside its body.
_BYTES_PER_MESSAGE = 128

_handles: WeakSet[Backend] = WeakSet()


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
        return self._inner.get().storage.bucket.replicas

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        """A child process that is handed a queue connects again, with the same credentials."""
        return self._at, self._arguments

    def __repr__(self) -> str:
        return f"<stowq.nats.Queue {self.path!r}{' closed' if self.closed else ''}>"


def _on_loop(
    method: Callable[Concatenate[Session, P], Work[R]],
) -> Callable[Concatenate[Backend, P], R]:
    """A method of `Backend` that waits for `method` of this process's session."""

    def call(self: Backend, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return loop.run(method(self.get(), *arguments, **keywords))

    return call


class Backend(PerProcess[Session]):
    """The front's `QueueBackend`, and the upper layers' `Internals`."""

    def __init__(self, address: Address, settings: Settings, takes_keys: bool) -> None:
        check_options(settings.options)
        for name in settings.groups:
            check_group_name(name)
        self.path = str(address)
        self.encoder = MessageCodec(settings.values, takes_keys)
        self.prepare_many = self.encoder.prepare_many
        self._write_buffer = settings.write_buffer
        self._appended_bytes = 0
        super().__init__(f"the queue {address}", partial(Session.open, address, {}))
        self.get(partial(Session.open, address, settings.options, settings.create, settings.groups))
        _handles.add(self)

    # Writing

    def prepare_raw(self, items: Iterable[tuple[str, Item[bytes]]]) -> list[Outgoing]:
        prepared, holds_jobs = [], self.get().storage.holds_jobs
        for codec, item in items:
            # An imported message keeps its key as a label. A job's would be refused at its relay.
            if item.key is not None and holds_jobs:
                raise no_keys("key=")
            if item.tenant is not None:
                raise no_tenants("tenant=")
            prepared.append(outgoing(codec, item.value, attributes(*options_of(item))))
            self.get().writer.check_size(prepared[-1])
        return prepared

    def enqueue(self, prepared: Outgoing, timeout: float | None) -> int:
        return self.store([prepared], timeout)[0]

    def store(self, prepared: Sequence[Outgoing], timeout: Duration | None) -> list[int]:
        session = self.get()
        is_simple = len(prepared) == 1 and timeout is None and not session.has_uncommitted
        if is_simple and session.writer.try_from_thread(prepared[0]):
            return [prepared[0].position]
        return loop.run(session.store(prepared, timeout_seconds(timeout)))

    async def store_async(
        self, prepared: Sequence[Outgoing], timeout: Duration | None
    ) -> list[int]:
        return await loop.run_async(self.get().store(prepared, timeout_seconds(timeout)))

    def append(self, prepared: Outgoing, timeout: float | None) -> None:
        session = self.get()
        session.writer.check_size(prepared)
        if session.storage.may_be_completed:
            loop.run(session.storage.check_takes_writes())
        if session.appended and self._appended_bytes >= self._write_buffer:
            loop.run(session.flush(timeout))
        if not session.appended:
            self._appended_bytes = 0
        self._appended_bytes += len(prepared.body) + _BYTES_PER_MESSAGE
        session.appended.append(prepared)
        self.get()  # Raises if another thread's `close` has committed just before.

    commit = _on_loop(Session.commit)
    sync = _on_loop(Session.sync)

    async def commit_async(self, timeout: float | None) -> Sequence[int]:
        return await loop.run_async(self.get().commit(timeout))

    async def sync_async(self, timeout: float | None) -> None:
        await loop.run_async(self.get().sync(timeout))

    # Reading

    def reader(
        self, group: str, lease: float | None, retry: Retry, holds_key: bool
    ) -> ReaderBackend:
        check_group_name(group)
        if holds_key:
            raise no_keys("on_dead='hold_key'")
        return ReaderBackend(self, self.encoder, group, ReaderOptions(retry, lease))

    def replay(self, start: Place, follow: bool) -> ReplayBackend:
        position = self.call(lambda session: session.locate(start))
        return ReplayBackend(self, self.encoder, position, follow)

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
        return self.call(lambda session: session.storage.refresh()).stored_options()

    def set_paused(self, group: str, paused: bool) -> None:
        self.call(lambda session: session.groups.set_paused(group, paused))

    def limit_tenants(
        self, group: str, rate: tuple[int, float] | None, concurrency: int | None
    ) -> None:
        raise no_tenants("limit_tenants")

    def tenants(self, group: str) -> NoReturn:
        raise no_tenants("tenants()")

    set_completed = _on_loop(Session.set_completed)

    async def complete_async(self) -> None:
        await loop.run_async(self.get().set_completed(True))

    def is_completed(self) -> bool:
        return self.call(lambda session: session.storage.is_completed())

    # Single messages

    cancel = _on_loop(admin.cancel)
    expire = _on_loop(admin.expire)
    retry_dead = _on_loop(admin.retry_dead)
    drop_dead = _on_loop(admin.drop_dead)
    replace_dead = _on_loop(admin.replace_dead)

    # Looking

    stats = _on_loop(inspection.stats)
    progress = _on_loop(inspection.progress)
    holdings = _on_loop(inspection.holdings)
    backlog = _on_loop(inspection.backlog)

    def all_dead_letters(self, group: str) -> Iterator[DeadLetter[Any]]:
        return paged(partial(self.dead_letters, group))

    def dead_letters(self, group: str, start: int, limit: int) -> list[DeadLetter[Any]]:
        page = self.call(lambda s: inspection.dead_letters(s.groups, group, start, limit))
        return [
            DeadLetter(
                self.encoder,
                found.seq,
                found,
                queue=self.path,
                group=group,
                attempts=entry.meta.attempts if entry.meta else 0,
                failures=inspection.failures(entry.detail.failures),
            )
            for found, entry in page
        ]

    def record(self, position: int, group: str | None = None) -> Record[Any] | None:
        found = self.call(lambda s: inspection.record(s.groups, position, group))
        return Record(self.encoder, position, found) if found else None

    def is_expired(self, message: Message[Any]) -> bool:
        """Whether a job that was just received is too late to start: settle it with `expire`."""
        return cast(Delivery, message._stored).is_expired

    def expired(self, limit: int, group: str = "default") -> list[Record[Any]]:
        return self.pending("expired", 0, limit, group)

    def pending(
        self,
        state: Literal["ready", "delayed", "expired"],
        start: int,
        limit: int,
        group: str = "default",
    ) -> list[Record[Any]]:
        page = self.call(lambda s: inspection.pending(s.groups, group, state, start, limit))
        return [Record(self.encoder, found.seq, found) for found in page]

    def locate(self, to: Place) -> int:
        place = checked_place("to", to)
        position = self.call(lambda session: session.locate(place))
        # A purge stops at the first unsettled event, so a topic may store some below its floor.
        return max(position, self.get().storage.manifest.options.get("_floor") or 0)

    def locate_last(self, count: int) -> int:
        return self.call(lambda s: s.storage.locate_last(count))

    def count(self, start: int, end: int) -> int:
        return self.call(lambda s: s.storage.count(start, end))


@at_exit
def _commit_at_exit() -> None:
    with ExitStack() as commits:  # One that fails does not keep the others from theirs.
        for each in list(_handles):
            if (session := each.peek()) and session.appended and not each.closed:
                commits.callback(each.call, lambda session: session.store((), RETRY_SECONDS))

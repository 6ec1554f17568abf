"""`Queue`: the calls of `stowq.Queue`, checked by the caller and carried out on the loop."""

from __future__ import annotations

import builtins
import os
import ssl
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from stowq._backend.queue import Place
from stowq._native import Retry
from stowq._queue.codec import Codec
from stowq._queue.options import Durability, Overflow, default, from_stored, given, to_stored
from stowq._queue.paging import paged
from stowq._reports import Holding, Progress, Stats
from stowq._units import Duration, Size, size_in_bytes, whole_number
from stowq.nats import _inspection, _steering
from stowq.nats._address import parse
from stowq.nats._manifest import STORED_OPTIONS, check_group_name, check_options
from stowq.nats._messages import DeadLetter, Record
from stowq.nats._outgoing import lease_seconds, start_of
from stowq.nats._producer import Producer, no_keys
from stowq.nats._reader import Reader
from stowq.nats._replay import Replay
from stowq.nats._session import Session

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")


class Queue(Producer[T]):
    """A queue on NATS JetStream, named by a URL such as "nats://host:4222/jobs".

    It has the calls and options of `stowq.Queue`, and raises `Unsupported` for a promise that
    JetStream cannot keep. Options that tune a directory's files and caches have no effect.

    `replicas` and `ack_wait` are fixed when the queue is made. By default it has as many replicas
    as the cluster allows, up to three, and a silent holder loses its messages after 15 seconds.
    """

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
        arguments = locals()
        options = to_stored(given({name: arguments[name] for name in STORED_OPTIONS}))
        check_options(options)
        check_durability(durability)
        if isinstance(groups, str):
            raise TypeError(f"groups must be a list of names, such as [{groups!r}]")
        for name in (names := list(groups)):
            check_group_name(name)
        size_in_bytes("page_cache", page_cache)
        size_in_bytes("replay_buffer", replay_buffer)
        sign_in = {"user": user, "password": password, "token": token, "creds": creds, "nkey": nkey}
        address = parse(url, replicas=replicas, ack_wait=ack_wait, tls=tls, **sign_in)
        self._prepare_handle(address, type, codec, size_in_bytes("write_buffer", write_buffer))
        self._session.get(partial(self._open, options=options, create=create, groups=names))

    def reader(
        self,
        group: str = "default",
        *,
        lease: Duration | None = None,
        retry: Retry = Retry(),
        on_dead: Literal["continue", "hold_key"] = "continue",
    ) -> Reader[T]:
        """A reader that shares `group`'s messages with the group's other readers.

        It holds a message while it is open and its process renews the hold, and at most `lease`.
        """
        check_group_name(group)
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be a stowq.Retry, not {type(retry).__name__}")
        if on_dead not in ("continue", "hold_key"):
            raise ValueError(f"on_dead must be 'continue' or 'hold_key', not {on_dead!r}")
        if on_dead == "hold_key":
            raise no_keys("on_dead='hold_key'")
        return Reader(self, group, None if lease is None else lease_seconds(lease), retry, False)

    def replay(self, start: Place | None = None, *, follow: bool = False) -> Replay[T]:
        """The stored records from `start` on, claiming nothing. `follow` waits for new ones."""
        return Replay(self, start_of("earliest" if start is None else start), follow)

    def stats(self, group: str = "default") -> Stats:
        """Counts by state for `group`, and the queue's size."""
        return self._call(lambda session: session.stats(group))

    def dead_letters(self, group: str = "default") -> Iterator[DeadLetter[T]]:
        """The dead letters of `group`, by position."""
        return paged(partial(self._dead_letters, group))

    def retry_dead(self, positions: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Deliver dead letters again with fresh attempts, to `group` only. Returns how many."""
        wanted = _positions(positions)
        return self._call(lambda s: _steering.retry_dead(s.groups, s.writer, group, wanted))

    def drop_dead(self, positions: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Delete dead letters, all of them by default. Returns how many."""
        wanted = _positions(positions)
        return self._call(lambda session: _steering.drop_dead(session.groups, group, wanted))

    def replace_dead(self, position: int, value: T, *, group: str = "default") -> None:
        """Give a dead letter a new value, and deliver it again to `group` only."""
        at, (codec, body) = whole_number("position", position), self._values.encode(value)
        self._call(lambda s: _steering.replace_dead(s.groups, s.writer, group, at, codec, body))

    def cancel(self, position: int, *, group: str = "default") -> bool:
        """Settle a waiting message undelivered. False if it is held, dead, settled or unknown."""
        whole_number("position", position)
        return self._call(lambda session: _steering.cancel(session.groups, group, position))

    def pause(self, group: str = "default") -> None:
        """Stop deliveries to `group` in every process. Held messages can still be settled."""
        self._call(lambda session: session.groups.set_paused(group, True))

    def resume(self, group: str = "default") -> None:
        """Undo `pause`."""
        self._call(lambda session: session.groups.set_paused(group, False))

    def seek(self, to: Place, *, group: str = "default") -> None:
        """Make `group` go on from `to`. It is `Unsupported` while the group holds messages."""
        start = start_of(to)
        self._call(lambda session: session.seek(group, start))

    def add_group(self, name: str, *, start: Place = "earliest") -> None:
        """Make a group unless it exists. It gets every stored message from `start` on."""
        check_group_name(name)
        first = start_of(start)
        self._call(lambda session: session.add_group(name, first))

    def remove_group(self, name: str) -> None:
        """Delete a group with its progress and dead letters."""
        self._call(lambda session: session.remove_group(name))

    def configure(self, **stored_options: object) -> None:
        """Change stored options for every process. None lifts a limit."""
        check_options(options := to_stored(stored_options))
        self._call(lambda session: session.configure(options))

    @property
    def groups(self) -> list[str]:
        """The groups' names, sorted."""
        return self._call(Session.group_names)

    @property
    def options(self) -> dict[str, Any]:
        """The stored options, with durations in seconds and sizes in bytes."""
        return from_stored(self._options())

    @property
    def replicas(self) -> int:
        """How many servers keep each message."""
        return self._live()[1].site.bucket.replicas

    # For stowq's own upper layers, as in `_seam.queue`.

    @property
    def _inner(self) -> Any:
        return _Inner(self)

    def _options(self) -> dict[str, int | None]:
        return self._call(lambda session: session.site.refresh()).stored_options()

    def _dead_letters(self, group: str, start: int, limit: int) -> Sequence[DeadLetter[T]]:
        letters = self._call(lambda s: _inspection.dead_letters(s.groups, group, start, limit))
        return [DeadLetter(each, self._values, entry, self.path, group) for each, entry in letters]

    def _record(self, position: int, group: str | None = None) -> Record[T] | None:
        found = self._call(lambda session: _inspection.record(session.groups, position, group))
        return Record(found, self._values) if found else None

    def _progress(self, position: int, group: str = "default") -> Progress | None:
        return self._call(lambda session: _inspection.progress(session.groups, group, position))

    def _pending(
        self, state: Literal["ready", "delayed"], start: int, limit: int, group: str = "default"
    ) -> Sequence[Record[T]]:
        found = self._call(lambda s: _inspection.pending(s.groups, group, state, start, limit))
        return [Record(each, self._values) for each in found]

    def _holdings(self, limit: int, group: str = "default") -> list[Holding]:
        return self._call(lambda session: _inspection.holdings(session.groups, group, limit))

    def _backlog(self, group: str = "default") -> tuple[int, int]:
        return self._call(lambda session: _inspection.backlog(session.groups, group))

    def _locate(self, to: Place) -> int:
        start = start_of(to)
        return self._call(lambda session: session.locate(start))

    def _locate_last(self, count: int) -> int:
        return self._call(lambda session: _inspection.locate_last(session.site, count))

    def _count(self, start: int, end: int) -> int:
        return self._call(lambda session: _inspection.count(session.site, start, end))


def check_durability(durability: object) -> None:
    if durability not in ("disk", "process"):
        raise ValueError(f"durability must be 'disk' or 'process', not {durability!r}")


def _positions(positions: Iterable[int] | None) -> set[int] | None:
    return None if positions is None else {whole_number("a position", at) for at in positions}


class _Inner:
    def __init__(self, queue: object) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, f"_{name}")

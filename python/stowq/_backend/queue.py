"""A queue as upper layers see it. `stowq.Queue` and the Python front both fit as they are.

Each class has just those two implementations. Handles are protocols all the same, since mypy loses
a union in `ExitStack.enter_context`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, Self, TypeAlias, TypeVar

from stowq import _native
from stowq._backend.front import messages
from stowq._backend.front.arguments import Delay as Delay
from stowq._backend.front.arguments import Place as Place
from stowq._native import Item, Retry
from stowq._reports import Holding, Progress, Stats
from stowq._units import Duration, Size

T = TypeVar("T")

Record: TypeAlias = _native.Record[T] | messages.Record[T]
DeadLetter: TypeAlias = _native.DeadLetter[T] | messages.DeadLetter[T]
Message: TypeAlias = _native.Message[T] | messages.Message[T]
Batch: TypeAlias = _native.Batch[T] | messages.Batch[T]


class Reader(Protocol[T]):
    def recv(self, timeout: Duration | None = None) -> Message[T] | None: ...
    def try_recv(self) -> Message[T] | None: ...
    def recv_many(
        self,
        max_items: int,
        *,
        max_bytes: Size | None = None,
        linger: Duration = ...,
        timeout: Duration | None = None,
    ) -> Batch[T]: ...
    async def recv_async(self, timeout: Duration | None = None) -> Message[T] | None: ...
    def ack(self, position: int) -> None: ...
    def ack_up_to(self, position: int) -> None: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...
    @property
    def group(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    def __iter__(self) -> Iterator[Message[T]]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def _poll(self, max_items: int, max_bytes: Size | None = None) -> Batch[T]:
        """What is at hand, with no wait. `fileno` turns readable when it is worth calling again."""


class Replay(Protocol[T]):
    def __iter__(self) -> Self: ...
    def __next__(self) -> Record[T]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...


class Queue(Protocol[T]):
    """Seats are left out: they exist on one machine only."""

    def enqueue(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> int: ...
    async def enqueue_async(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> int: ...
    def enqueue_many(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]: ...
    async def enqueue_many_async(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]: ...
    def sync(self, *, timeout: Duration | None = None) -> None: ...
    def reader(
        self,
        group: str = "default",
        *,
        lease: Duration | None = None,
        retry: Retry = ...,
        on_dead: Literal["continue", "hold_key"] = "continue",
    ) -> Reader[T]: ...
    def replay(self, start: Place | None = None, *, follow: bool = False) -> Replay[T]: ...
    def stats(self, group: str = "default") -> Stats: ...
    def dead_letters(self, group: str = "default") -> Iterator[DeadLetter[T]]: ...
    def retry_dead(
        self, positions: Iterable[int] | None = None, *, group: str = "default"
    ) -> int: ...
    def drop_dead(
        self, positions: Iterable[int] | None = None, *, group: str = "default"
    ) -> int: ...
    def replace_dead(self, position: int, value: T, *, group: str = "default") -> None: ...
    def cancel(self, position: int, *, group: str = "default") -> bool: ...
    def pause(self, group: str = "default") -> None: ...
    def resume(self, group: str = "default") -> None: ...
    def seek(self, to: Place, *, group: str = "default") -> None: ...
    def add_group(self, name: str, *, start: Place = ...) -> None: ...
    def remove_group(self, name: str) -> None: ...
    def configure(self, **stored_options: object) -> None: ...
    def close(self) -> None: ...
    @property
    def groups(self) -> list[str]: ...
    @property
    def options(self) -> dict[str, Any]: ...
    @property
    def path(self) -> str:
        """The directory, or the URL without its credentials."""

    @property
    def closed(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...

    @property
    def _inner(self) -> Internals[T]: ...


class Internals(Protocol[T]):
    """What upper layers need of a queue, beyond its public calls."""

    def options(self) -> dict[str, int | None]:
        """The stored options, in the units of `to_stored`."""

    def prepare_many(self, values: Iterable[T | Item[T]], atomic: bool) -> Any:
        """Check and encode a batch for `store`, storing nothing."""

    def prepare_raw(self, items: Iterable[tuple[str, Item[bytes]]]) -> Any:
        """`prepare_many` for items that are already encoded, each with its codec's name."""

    def store(self, prepared: Any, timeout: Duration | None) -> Sequence[int]: ...
    def store_async(self, prepared: Any, timeout: Duration | None) -> Awaitable[Sequence[int]]: ...
    def dead_letters(self, group: str, start: int, limit: int) -> Sequence[DeadLetter[T]]:
        """Up to `limit` dead letters, from position `start` on."""

    def record(self, position: int, group: str | None = None) -> Record[T] | None:
        """As it was enqueued, or with a `group` as that gets it after `replace_dead`."""

    def progress(self, position: int, group: str = "default") -> Progress | None:
        """None for a position that was never issued."""

    def pending(
        self, state: Literal["ready", "delayed"], start: int, limit: int, group: str = "default"
    ) -> Sequence[Record[T]]:
        """Up to `limit` of the group's messages in `state`, from position `start` on."""

    def holdings(self, limit: int, group: str = "default") -> list[Holding]: ...
    def backlog(self, group: str = "default") -> tuple[int, int]:
        """The group's lowest unsettled position, or the end, and how many are unsettled."""

    def locate(self, to: Place) -> int:
        """The first stored position from `to` on, or the next one to be issued."""

    def locate_last(self, count: int) -> int:
        """Where the newest `count` stored messages start."""

    def count(self, start: int, end: int) -> int:
        """How many messages are stored from `start` to just before `end`."""

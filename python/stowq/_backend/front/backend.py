"""What a back end provides. Its arguments are checked already, and its durations are seconds.

It raises `Unsupported` from any call that it cannot keep the promise of.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from stowq._backend.front.arguments import Attributes, attributes, options_of
from stowq._backend.front.messages import Claim, DeadLetter, Record
from stowq._native import Item, Retry
from stowq._queue.codec import Values
from stowq._reports import Stats, TenantStats
from stowq._units import Delay, Place


class Handle(Protocol):
    @property
    def closed(self) -> bool: ...
    def close(self) -> None: ...
    def close_async(self) -> Awaitable[None]: ...
    def check_asyncio(self) -> None:
        """Raise `Unsupported` if the back end has no asyncio calls."""


class ReaderBackend(Handle, Protocol):
    def receive(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> Claim: ...
    def receive_async(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> Awaitable[Claim]: ...
    def poll(self, max_items: int, max_bytes: int | None) -> Claim: ...
    def ack(self, position: int) -> None: ...
    def ack_up_to(self, position: int) -> None: ...
    def fileno(self) -> int: ...


class ReplayBackend(Handle, Protocol):
    def next(self) -> Record[Any] | None:
        """None at the end."""

    def next_async(self) -> Awaitable[Record[Any] | None]: ...


class QueueBackend(Handle, Protocol):
    """It is the queue's `_inner`. "Prepared" messages are whatever its `Encoder.pack` returns."""

    @property
    def path(self) -> str: ...
    @property
    def encoder(self) -> Encoder: ...
    def enqueue(self, prepared: Any, timeout: float | None) -> int:
        """`store` for one message, which is the call that must be quickest."""

    def store(self, prepared: list[Any], timeout: float | None) -> Sequence[int]:
        """Commit what was appended, and store these after it."""

    def store_async(
        self, prepared: list[Any], timeout: float | None
    ) -> Awaitable[Sequence[int]]: ...
    def append(self, prepared: Any, timeout: float | None) -> None: ...
    def commit(self, timeout: float | None) -> Sequence[int]:
        """Returns the positions of what was appended since the last commit or `store`."""

    def commit_async(self, timeout: float | None) -> Awaitable[Sequence[int]]: ...
    def sync(self, timeout: float | None) -> None: ...
    def sync_async(self, timeout: float | None) -> Awaitable[None]: ...
    def reader(
        self, group: str, lease: float | None, retry: Retry, holds_key: bool
    ) -> ReaderBackend: ...
    def replay(self, start: Place, follow: bool) -> ReplayBackend: ...
    def stats(self, group: str) -> Stats: ...
    def tenants(self, group: str) -> Mapping[str | None, TenantStats]: ...
    def limit_tenants(
        self, group: str, rate: tuple[int, float] | None, concurrency: int | None
    ) -> None:
        """`rate` is a number of starts, and the seconds in which they may fall."""

    def set_completed(self, completed: bool) -> None:
        """Completing commits first."""

    def complete_async(self) -> Awaitable[None]: ...
    def is_completed(self) -> bool: ...
    def all_dead_letters(self, group: str) -> Iterator[DeadLetter[Any]]: ...
    def retry_dead(self, group: str, positions: set[int] | None) -> int: ...
    def drop_dead(self, group: str, positions: set[int] | None) -> int: ...
    def replace_dead(self, group: str, position: int, codec: str, body: bytes) -> None: ...
    def cancel(self, group: str, position: int) -> bool: ...
    def set_paused(self, group: str, paused: bool) -> None: ...
    def seek(self, group: str, to: Place) -> None: ...
    def add_group(self, name: str, start: Place) -> None: ...
    def remove_group(self, name: str) -> None: ...
    def groups(self) -> list[str]: ...
    def configure(self, options: Mapping[str, int | None]) -> None: ...
    def options(self) -> dict[str, int | None]:
        """The stored options, in the units of `to_stored`."""


class Encoder(ABC):
    """Checks and encodes messages on the caller's thread. A back end adds its own form of one."""

    def __init__(self, values: Values) -> None:
        self.values = values

    @abstractmethod
    def pack(self, codec: str, body: bytes, attributes: Attributes | None) -> Any: ...

    def prepare(
        self,
        value: object,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        priority: int = 0,
        tenant: str | None = None,
        expires: Delay = None,
    ) -> Any:
        checked = attributes(key, headers, delay, dedup_id, priority, tenant, expires)
        return self.pack(*self.values.encode(value), checked)

    def prepare_item(self, item: object) -> Any:
        if isinstance(item, Item):
            return self.prepare(item.value, *options_of(item))
        return self.pack(*self.values.encode(item), None)

    def prepare_many(self, values: Iterable[object], atomic: bool) -> list[Any]:
        if isinstance(values, str | bytes | Mapping):
            raise TypeError(f"values must be a list of values, not one {type(values).__name__}")
        return self.prepare_items(values, atomic)

    @abstractmethod
    def prepare_items(self, items: Iterable[object], atomic: bool) -> list[Any]:
        """`prepare_item` of each, by the quickest way that the back end has."""

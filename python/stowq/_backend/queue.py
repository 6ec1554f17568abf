"""A queue as upper layers see it: a `stowq.Queue`, or a remote one behind the Python front."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from stowq import _native
from stowq._backend.front import backend, handles, messages
from stowq._queue import queue, reader
from stowq._reports import Holding, Progress
from stowq._units import Place

T = TypeVar("T")

Record: TypeAlias = _native.Record[T] | messages.Record[T]
DeadLetter: TypeAlias = _native.DeadLetter[T] | messages.DeadLetter[T]
Message: TypeAlias = _native.Message[T] | messages.Message[T]
Batch: TypeAlias = _native.Batch[T] | messages.Batch[T]
Reader: TypeAlias = reader.Reader[T] | handles.Reader[T]


class Internals(backend.QueueBackend, Protocol):
    """What upper layers need of a remote queue. `_native.Internals` describes each call."""

    def prepare_many(self, values: Iterable[object], atomic: bool) -> Any: ...
    def prepare_raw(self, items: Iterable[tuple[str, _native.Item[bytes]]]) -> Any: ...
    def dead_letters(self, group: str, start: int, limit: int) -> Sequence[DeadLetter[Any]]: ...
    def record(self, position: int, group: str | None = None) -> Record[Any] | None: ...
    def progress(self, position: int, group: str = "default") -> Progress | None: ...
    def pending(
        self, state: Literal["ready", "delayed"], start: int, limit: int, group: str = "default"
    ) -> Sequence[Record[Any]]: ...
    def holdings(self, limit: int, group: str = "default") -> list[Holding]: ...
    def backlog(self, group: str = "default") -> tuple[int, int]: ...
    def locate(self, to: Place) -> int: ...
    def locate_last(self, count: int) -> int: ...
    def count(self, start: int, end: int) -> int: ...
    def drop_before(self, position: int, group: str = "default") -> int: ...
    def add_private_group(self, name: str, start: Place, /) -> None: ...


class RemoteQueue(handles.Queue[T]):
    _inner: Internals


Queue: TypeAlias = queue.Queue[T] | RemoteQueue[T]

"""The jobs in `RunningJob.after`. A join reads all their results, so those are read in pages."""

from collections.abc import Sequence
from typing import Any

from stowq._backend.tasks import NOWHERE
from stowq._units import Duration
from stowq.tasks._job import FindTask, Job, value_of
from stowq.tasks._store import ids
from stowq.tasks._store.flows.conditions import SUCCEEDED
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.layout import KEPT, decode_outcome
from stowq.tasks._store.status import Status, ended

_PAGE = 200
# A larger result is read by itself, so that a page's size has a bound.
_SMALL_BYTES = 16 * 1024


def awaited(store: JobStore, keys: Sequence[str], find_task: FindTask) -> list[Job[Any]]:
    copies = _Copies(store, keys)
    return [_Awaited(store, key, find_task, copies, number) for number, key in enumerate(keys)]


class _Copies:
    """The page of small results that was last asked for. A success never changes."""

    def __init__(self, store: JobStore, keys: Sequence[str]) -> None:
        self._store, self._keys = store, keys
        self._page: tuple[int, list[bytes]] = -1, []
        self._last = -1

    def success(self, number: int) -> bytes | None:
        (page, bodies), wanted = self._page, number // _PAGE
        is_in_order, self._last = abs(number - self._last) <= 1, number
        if page != wanted:
            if not is_in_order:
                return None
            keys = [(KEPT, key, "") for key in self._keys[wanted * _PAGE : (wanted + 1) * _PAGE]]
            entries = self._store.backend.records.read(keys, head=_SMALL_BYTES)
            bodies = [e.body if e and len(e.body) < _SMALL_BYTES else b"" for e in entries]
            self._page = wanted, bodies
        body = bodies[number % _PAGE]
        return body[1:] if body.startswith(SUCCEEDED) else None


class _Awaited(Job[Any]):
    __slots__ = ("_copies", "_number")

    def __init__(
        self, store: JobStore, key: str, find_task: FindTask, copies: _Copies, number: int
    ) -> None:
        super().__init__(store, *ids.from_key(key), find_task)
        self._copies, self._number = copies, number

    @property
    def after(self) -> Sequence[Job[Any]]:
        return Job[Any](self._store, self.queue, self._ref, self._find_task).after

    def result(self, timeout: Duration | None = None) -> Any:
        if (status := self._copied()) is None:
            return super().result(timeout)
        return value_of(self, status, self._find_task)

    def _status(self) -> Status:
        return self._copied() or super()._status()

    def _copied(self) -> Status | None:
        body = self._copies.success(self._number)
        return ended(self.queue, self._ref, NOWHERE, decode_outcome(body), 0) if body else None

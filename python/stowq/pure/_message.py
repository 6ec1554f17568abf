"""The messages and batches that a reader hands out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Self, TypeAlias, TypeVar, overload

from stowq._errors import Closed, LeaseLost
from stowq._queue.codec import Values
from stowq._reports import describe
from stowq._units import Duration
from stowq.pure._delivery import Run
from stowq.pure._events import HELD
from stowq.pure._holder import Holder
from stowq.pure._items import Record, due_time, value_of
from stowq.pure._journal import now
from stowq.pure._left_out import left_out

T = TypeVar("T")
# What a holder is to do with the positions that it holds.
_Verdict: TypeAlias = Callable[[Holder, list[int]], None]


class _Settling(ABC):
    """What a message and a batch share."""

    __slots__ = ()

    @abstractmethod
    def ack(self) -> None: ...

    @abstractmethod
    def _settle(self, verdict: _Verdict) -> None: ...

    @abstractmethod
    def _is_open(self) -> bool: ...

    def nack(
        self, error: BaseException | str | None = None, *, delay: Duration | datetime | None = None
    ) -> None:
        """Spend an attempt. It comes back after `delay` or the policy's wait, or is dead."""
        cause, due = describe(error), None if delay is None else due_time(delay)
        self._settle(lambda holder, held: holder.fail(held, cause, due, fatal=False))

    def release(self, *, delay: Duration | datetime | None = 0) -> None:
        """Give it back without spending an attempt."""
        due = due_time(0 if delay is None else delay)
        self._settle(lambda holder, held: holder.release(held, due if due > now() else None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        if not self._is_open():
            return
        if error is None:
            self.ack()
            return
        try:
            self.nack(error) if isinstance(error, Exception) else self.release()
        except (Closed, LeaseLost):
            return  # It was given back already, and the handler's own error matters more.

    __aenter__ = __aexit__ = left_out("asyncio")


class Message(Record[T], _Settling):
    """A record that a reader holds until it is settled."""

    __slots__ = ("_acked", "_holder", "_settled", "_token", "attempt")

    def __init__(
        self,
        holder: Holder,
        values: Values,
        token: int,
        position: int,
        time: int,
        attempt: int,
        record: bytes,
    ) -> None:
        self.position = position
        self.attempt = attempt
        self._time = time
        self._record = record
        self._values = values
        self._holder = holder
        self._token = token
        self._settled = self._acked = False

    def ack(self) -> None:
        """Settle it for good. A second ack does nothing."""
        if not self._acked:
            self._settle(Holder.ack)
            self._acked = True

    def reject(self, error: BaseException | str | None = None) -> None:
        """Make it a dead letter at once."""
        cause = describe(error)
        self._settle(lambda holder, held: holder.fail(held, cause, None, fatal=True))

    extend = left_out("leases")

    def _is_open(self) -> bool:
        return not self._settled

    def _settle(self, verdict: _Verdict) -> None:
        holder = self._holder
        with holder.store.lock:
            holder.begin()
            entry = holder.ledger.state.entries.get(self.position)
            if entry and entry.standing == (HELD, self._token, None):
                verdict(holder, [self.position])
            elif entry or verdict is not Holder.ack:
                raise LeaseLost(f"message {self.position} is no longer held: it was given back")
            self._settled = True


class Batch(Sequence[Message[T]], _Settling):
    """Messages received together. Its calls, and `with`, settle whatever is not yet settled."""

    def __init__(self, holder: Holder, values: Values, token: int, runs: list[Run]) -> None:
        self._holder = holder
        self._token = token
        self._values = values
        self._runs = runs
        self._made: list[Message[T]] = []
        self._settled = not runs
        self.positions: list[int] = []
        for first, _, _, records in runs:
            self.positions += range(first, first + len(records))

    @property
    def values(self) -> list[T]:
        """Every decoded value, without making the messages."""
        values = self._values
        return [
            value_of(record, values) if record[0] else record[1:]  # type: ignore[misc]
            for run in self._runs
            for record in run[3]
        ]

    def ack(self) -> None:
        self._settle(lambda holder, held: holder.ack(sorted(held)))

    def __len__(self) -> int:
        return len(self.positions)

    @overload
    def __getitem__(self, index: int) -> Message[T]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message[T]]: ...
    def __getitem__(self, index: int | slice) -> Message[T] | list[Message[T]]:
        return self._messages()[index]

    def __iter__(self) -> Iterator[Message[T]]:
        return iter(self._messages())

    def _messages(self) -> list[Message[T]]:
        if not self._made:
            self._made = [
                Message(self._holder, self._values, self._token, position, stored, attempt, record)
                for first, stored, attempt, records in self._runs
                for position, record in enumerate(records, first)
            ]
        return self._made

    def _is_open(self) -> bool:
        return not self._settled and not (self._made and all(m._settled for m in self._made))

    def _settle(self, verdict: _Verdict) -> None:
        if not self._is_open():
            return
        holder = self._holder
        with holder.store.lock:
            holder.begin()
            if held := holder.held(self.positions, self._token):
                verdict(holder, held)
            self._settled = True
            for message in self._made:
                message._settled = True

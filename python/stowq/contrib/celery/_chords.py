"""Counting the parts of a chord as they end."""

import json
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from stowq.contrib._broker.values import Transaction, Values

T = TypeVar("T")

# For how long a part that is delivered again is known as a repeat, once its chord has ended.
_REMEMBER_SECONDS = 86_400


class _Count(msgspec.Struct):
    renewed: float
    """When the parts' lives were last extended."""
    size: int | None = None
    added: int = 0
    ended: int = 0
    last_part: str | None = None
    is_finished: bool = False


class Chord:
    """It is forgotten once nothing has happened to it for `ttl` seconds."""

    def __init__(self, values: Values, group_id: object, ttl: float | None) -> None:
        self._values, self._ttl = values, ttl
        self._key = f"chord:{json.dumps(str(group_id))}"
        self._parts = f"{self._key}:"

    def set_size(self, size: int) -> None:
        def change(_: Transaction, count: _Count) -> None:
            count.size, count.is_finished = size, False

        self._change(change)

    def grow(self) -> None:
        def change(_: Transaction, count: _Count) -> None:
            count.added += 1

        self._change(change)

    def end_part(self, index: int | None, task_id: object, outcome: bytes) -> list[bytes] | None:
        """Store a part's outcome, once. The last part gets them all, in order.

        So does its repeat, until `finish`, since its worker may have died before the body was sent.
        """
        part = f"{self._parts}{'~' if index is None else format(index, '012')}:{task_id}"
        # Twice as long as the count, so that they need renewing only now and then.
        ttl = self._ttl and 2 * self._ttl

        def change(transaction: Transaction, count: _Count) -> list[bytes] | None:
            if count.is_finished:
                return None
            if self._ttl and time.time() > count.renewed + self._ttl:
                count.renewed = time.time()
                for key, value in transaction.under(self._parts).items():
                    transaction.set(key, value, ttl)
            if transaction.get(part) is None:
                transaction.set(part, outcome, ttl)
                count.ended += 1
                if count.size is not None and count.ended == count.size + count.added:
                    count.last_part = part
            if count.last_part != part:
                return None
            return [value for _, value in sorted(transaction.under(self._parts).items())]

        return self._change(change)

    def finish(self) -> None:
        def change(transaction: Transaction) -> None:
            for key in transaction.under(self._parts):
                transaction.delete(key)
            finished = msgspec.json.encode(_Count(time.time(), is_finished=True))
            transaction.set(self._key, finished, self._ttl or _REMEMBER_SECONDS)

        self._values.change(change)

    def _change(self, function: Callable[[Transaction, _Count], T]) -> T:
        def change(transaction: Transaction) -> T:
            stored = transaction.get(self._key)
            count = msgspec.json.decode(stored, type=_Count) if stored else _Count(time.time())
            outcome = function(transaction, count)
            if not count.is_finished:
                transaction.set(self._key, msgspec.json.encode(count), self._ttl)
            return outcome

        return self._values.change(change)

"""One call's wish for messages."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from time import monotonic

from stowq.nats._deliveries import Delivery


class Want:
    """Made by the caller, filled on the loop, and read by the caller once `done` was called."""

    def __init__(
        self,
        max_items: int,
        max_bytes: int | None = None,
        linger: float = 0,
        timeout: float | None = None,
    ) -> None:
        self.got: list[Delivery] = []
        self.error: Exception | None = None
        self.finished = False
        self.deadline = inf if timeout is None else monotonic() + timeout
        self.lingered = linger > 0
        self.done: Callable[[], object] = lambda: None
        self._max_items = max_items
        self._max_bytes = max_bytes
        self._linger = linger
        self._linger_end = inf
        self._bytes = 0

    def until(self) -> float:
        """When it is answered with what it has."""
        return self._linger_end if self.got else self.deadline

    def missing(self) -> int:
        """How many to ask for. Sizes are guessed from those so far, so that little goes back."""
        count = self._max_items - len(self.got)
        if self._max_bytes is None:
            return count
        fitting = (self._max_bytes - self._bytes) * len(self.got) // max(self._bytes, 1)
        return min(count, fitting, 4 * len(self.got)) if self.got else 1

    def accept(self, delivery: Delivery) -> bool:
        """False if it is too large, which makes this full."""
        if not self.got:
            self._linger_end = monotonic() + self._linger
        self._bytes += len(delivery.body)
        if self.got and self._max_bytes is not None and self._bytes > self._max_bytes:
            self.close()
            return False
        self.got.append(delivery)
        return True

    def close(self) -> None:
        self._max_items = len(self.got)

    def is_full(self) -> bool:
        return self.missing() <= 0

    def result(self) -> list[Delivery]:
        if self.error:
            raise self.error
        return self.got

    def finish(self) -> None:
        self.finished = True
        self.done()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish()

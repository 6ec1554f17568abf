"""`RateLimiterBackend`: counters among the directory's values."""

import os
from collections.abc import Callable, Iterable

from dramatiq import rate_limits

from stowq import Durability
from stowq.contrib._broker.directory import BrokerDirectory
from stowq.contrib._broker.values import Transaction
from stowq.contrib.dramatiq._aftermath import noting_failure

# Users choose the keys, which must not meet a result's.
_COUNTER, _EVENT = "counter:", "event:"


class RateLimiterBackend(rate_limits.RateLimiterBackend):
    """Counters for Dramatiq's rate limiters, barriers and group callbacks. Times are in ms.

    Args:
        path: The broker's directory, or one of its own. It raises what `Broker` does.
        durability: What a count outlives: "disk" a power cut, "process" a crash.
    """

    def __init__(self, path: str | os.PathLike[str], *, durability: Durability = "disk") -> None:
        self._directory = BrokerDirectory(path, "dramatiq", durability=durability)
        self._values = self._directory.values
        self._values.prepare()

    def add(self, key: str, value: int, ttl: int) -> bool:
        """Make a counter, unless it exists. Returns whether it did."""
        return self._update(
            key, ttl, lambda stored: value if stored.get(_COUNTER + key) is None else None
        )

    def incr(self, key: str, amount: int, maximum: int, ttl: int) -> bool:
        """Add `amount`, unless that would pass `maximum`. Returns whether it did."""
        return self.incr_and_sum(key, [], amount, maximum, ttl)

    def decr(self, key: str, amount: int, minimum: int, ttl: int) -> bool:
        """Subtract `amount`, unless that would pass `minimum`. Returns whether it did."""

        def lowered(stored: Transaction) -> int | None:
            count = _count(stored, key) - amount
            return count if count >= minimum else None

        return self._update(key, ttl, lowered)

    def incr_and_sum(
        self,
        key: str,
        keys: Callable[[], Iterable[str]] | Iterable[str],
        amount: int,
        maximum: int,
        ttl: int,
    ) -> bool:
        """`incr`, unless the sum of `keys` would pass `maximum` too."""

        def raised(stored: Transaction) -> int | None:
            # A window's keys follow the clock, so they are listed only now, under the lock.
            total = sum(_count(stored, each) for each in (keys() if callable(keys) else keys))
            count = _count(stored, key) + amount
            return count if max(count, total + amount) <= maximum else None

        return self._update(key, ttl, raised)

    def wait(self, key: str, timeout: int | None) -> bool:
        """Whether `wait_notify` was called for `key` before the timeout."""
        return bool(self._values.wait([_EVENT + key], None if timeout is None else timeout / 1000))

    def wait_notify(self, key: str, ttl: int) -> None:
        """End every `wait` for `key`, now and for `ttl`."""
        with noting_failure():
            self._values.set(_EVENT + key, b"1", ttl / 1000)

    def close(self) -> None:
        """Close the files. A later call opens them again."""
        self._directory.close()

    def _update(self, key: str, ttl: int, new: Callable[[Transaction], int | None]) -> bool:
        def update(stored: Transaction) -> bool:
            if (count := new(stored)) is not None:
                stored.set(_COUNTER + key, b"%d" % count, ttl / 1000)
            return count is not None

        with noting_failure():
            return self._values.change(update)


def _count(stored: Transaction, key: str) -> int:
    return int(stored.get(_COUNTER + key) or 0)

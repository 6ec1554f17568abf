"""What a ledger knows of tenants: their limits, what counts towards those, and their tickets."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from typing import TypeAlias

from stowq.pure._events import BEGIN, COUNT, LIMIT, TURN, Choice

Rate: TypeAlias = tuple[int, int]
"""A count, and a period in microseconds."""
Ticket: TypeAlias = tuple[int, int]
"""Its `end` and its `order`."""


class Tenants:
    """A tenant is the hash of its name. An event that does not fit raises `ValueError`."""

    def __init__(self) -> None:
        self.rate: Rate | None = None
        self.concurrency: int | None = None
        self.counted: dict[int, int] = {}
        """The tenant of each held message that counts towards `concurrency`."""
        self.tickets: dict[tuple[int, int], Ticket] = {}
        """By priority and tenant."""
        self.last_order = 0
        self._running: Counter[int] = Counter()
        self._starts: deque[tuple[int, int]] = deque()
        self._starts_of: dict[int, deque[int]] = {}

    def limited_until(self, tenant: int, moment: int) -> float:
        """When the tenant may start a message: infinity if it has to settle one first."""
        if self.concurrency and self._running[tenant] >= self.concurrency:
            return math.inf
        if self.rate:
            count, period = self.rate
            self._forget_starts(moment, period)
            if len(starts := self._starts_of.get(tenant, ())) >= count:
                return starts[-count] + period
        return moment

    def snapshot(self, floor: int) -> Iterator[Choice]:
        """It forgets the tickets that every message from `floor` on ranks behind anyway."""
        self.tickets = {lane: ticket for lane, ticket in self.tickets.items() if ticket[0] > floor}
        yield LIMIT, self.rate, self.concurrency
        yield from ((COUNT, *pair) for pair in self.counted.items())
        yield from ((BEGIN, *start) for start in self._starts)
        yield from ((TURN, *lane, ticket) for lane, ticket in self.tickets.items())

    def limit(self, rate: Rate | None, concurrency: int | None) -> None:
        if concurrency == 0 or (rate and min(rate) <= 0):
            raise ValueError("a limit must be above zero")
        self.rate, self.concurrency = rate, concurrency
        if rate is None:
            self._starts, self._starts_of = deque(), {}
        if concurrency is None:
            self.counted, self._running = {}, Counter()

    def count(self, position: int, tenant: int) -> None:
        if self.concurrency is None or position in self.counted:
            raise ValueError(f"message {position} cannot be counted")
        self.counted[position] = tenant
        self._running[tenant] += 1

    def uncount(self, position: int) -> None:
        if (tenant := self.counted.pop(position, None)) is not None:
            self._running[tenant] -= 1
            if not self._running[tenant]:
                del self._running[tenant]

    def begin(self, tenant: int, time: int) -> None:
        if self.rate is None:
            raise ValueError("there is no rate")
        self._forget_starts(time, self.rate[1])
        self._starts.append((tenant, time))
        self._starts_of.setdefault(tenant, deque()).append(time)

    def turn(self, priority: int, tenant: int, ticket: Ticket | None) -> None:
        if ticket is None:
            self.tickets.pop((priority, tenant), None)
        else:
            self.tickets[priority, tenant] = ticket
            self.last_order = max(self.last_order, ticket[1])

    def _forget_starts(self, moment: int, period: int) -> None:
        if self._starts and self._starts[-1][1] > moment:  # The clock was set back.
            self._starts = deque((tenant, min(time, moment)) for tenant, time in self._starts)
            for tenant, times in self._starts_of.items():
                self._starts_of[tenant] = deque(min(time, moment) for time in times)
        while self._starts and self._starts[0][1] <= moment - period:
            tenant, _ = self._starts.popleft()
            self._starts_of[tenant].popleft()
            if not self._starts_of[tenant]:
                del self._starts_of[tenant]

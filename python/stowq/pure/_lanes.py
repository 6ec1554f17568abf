"""A group's backlog by priority, tenant and key, and whose turn it is."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple, TypeAlias

from stowq.pure._events import POISON_DEATHS, TURN, Choice
from stowq.pure._items import KEY, LANE, hash_name, unpack_item
from stowq.pure._journal import Journal
from stowq.pure._ledger import State

Lane: TypeAlias = tuple[int, int]
"""A priority, and the hash of a tenant."""
CanTake: TypeAlias = Callable[[int], bool]


def lane_of(record: bytes) -> Lane:
    if not record[0] & LANE:
        return 0, 0
    fields = unpack_item(record)
    return fields.priority, hash_name(fields.tenant)


class _Candidates(NamedTuple):
    """Hints: either may list a position that has been dealt with since."""

    untouched: deque[int]
    entries: list[int]


class Lanes:
    """It reads the whole backlog once, and takes over the hints in `state.claimable`."""

    def __init__(self, state: State, items: Journal, lane_at: Callable[[int], Lane]) -> None:
        self.state = state
        self.limits_end: list[int] = []
        """When each rate that the last choice ran into lets its tenant go on."""
        self._items = items
        self._lane_at = lane_at
        self._read_to = 0
        self._by_priority: dict[int, dict[int, _Candidates]] = defaultdict(dict)
        # For each key its untouched messages: their positions, and when they were stored and due.
        self._by_key: dict[int | None, deque[tuple[int, int, int]]] = defaultdict(deque)
        self._most_keys = 0

    def read_new_messages(self) -> None:
        state, start = self.state, max(self._read_to, self.state.totals.cursor)
        for page in self._items.pages(start, self._items.end):
            first = max(start, page.first)
            if page.damage:  # It counts as plain, so that a reader comes to report it.
                positions = range(first, min(page.end, first + page.section.count))
                self._candidates((0, 0)).untouched.extend(positions)
            for position, record in enumerate(page.records[first - page.first :], first):
                if state.is_untouched(position):
                    self._candidates(lane_of(record)).untouched.append(position)
                    if record[0] & KEY:
                        fields = unpack_item(record)
                        times = page.time, fields.since(page.time)
                        self._by_key[fields.key_hash].append((position, *times))
            self._read_to = page.end
        if len(self._by_key) > self._most_keys:  # Forget the keys that are done with.
            self._most_keys = 2 * sum(bool(self.first_of_key(key)) for key in list(self._by_key))

    def first_of_key(self, key: int | None) -> tuple[int, int, int] | None:
        """The key's first untouched message, and when that was stored and is due."""
        while messages := self._by_key.get(key):
            if self.state.is_untouched(messages[0][0]):
                return messages[0]
            messages.popleft()
        self._by_key.pop(key, None)
        return None

    def choose(self, can_take: CanTake, moment: int) -> tuple[Lane, int] | None:
        """The lane that is next, and its head."""
        tenants, self.limits_end = self.state.tenants, []
        self._take_entries()
        for priority in sorted(self._by_priority, reverse=True):
            ranked = []
            for tenant, head in self._heads(priority, can_take):
                until = tenants.limited_until(tenant, moment)
                if until <= moment:
                    ticket = tenants.tickets.get((priority, tenant), (0, 0))
                    ranked.append((max((head, math.inf), ticket), head, tenant))
                elif until < math.inf:
                    self.limits_end.append(int(until))
            if ranked:
                _, head, tenant = min(ranked)
                return (priority, tenant), head
        return None

    def end_turn(self, lane: Lane, had_entry: bool, can_take: CanTake) -> Choice | None:
        """The event, if any, that follows a claim from `lane`."""
        tenants, (priority, tenant) = self.state.tenants, lane
        self._take_entries()
        waiting = {each for each, _ in self._heads(priority, can_take)}
        if not had_entry and tenant not in waiting:
            return (TURN, *lane, None) if lane in tenants.tickets else None
        ticket = self._items.end, tenants.last_order + 1
        return (TURN, *lane, ticket) if waiting - {tenant} else None

    def give_back_entries(self) -> None:
        for lanes in self._by_priority.values():
            for candidates in lanes.values():
                for position in candidates.entries:
                    heappush(self.state.claimable, position)

    def _take_entries(self) -> None:
        hints = self.state.claimable
        while hints:
            if (position := hints.pop()) in self.state.entries:
                heappush(self._candidates(self._lane_at(position)).entries, position)

    def _candidates(self, lane: Lane) -> _Candidates:
        lanes, tenant = self._by_priority[lane[0]], lane[1]
        if tenant not in lanes:
            lanes[tenant] = _Candidates(deque(), [])
        return lanes[tenant]

    def _heads(self, priority: int, can_take: CanTake) -> Iterator[tuple[int, int]]:
        """Each tenant that has a candidate at this priority, and the lowest of those."""
        state, lanes = self.state, self._by_priority[priority]
        for tenant, (untouched, entries) in list(lanes.items()):
            while untouched and not state.is_untouched(untouched[0]):
                untouched.popleft()
            while entries and not (
                can_take(entries[0]) and state.entries[entries[0]].deaths < POISON_DEATHS
            ):
                heappop(entries)
            if firsts := [each[0] for each in (untouched, entries) if each]:
                yield tenant, min(firsts)
            else:
                del lanes[tenant]

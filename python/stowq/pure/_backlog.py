"""Looking through a group's unsettled messages, to count them and to find the expired."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from stowq._reports import TenantStats
from stowq.pure._events import DEAD, HELD, QUEUED, Entry
from stowq.pure._frames import HAS_DUE, HAS_EXPIRY
from stowq.pure._items import EXPIRES, unpack_item
from stowq.pure._journal import Journal
from stowq.pure._ledger import State
from stowq.pure._manifest import Section

# A stage, a number of messages that are in it, and since when the first has waited.
_Part: TypeAlias = tuple[Literal["ready", "delayed", "in_flight"], int, int]


def has_expired(entry: Entry | None, stored: int, record: bytes, moment: int) -> bool:
    """For a message that is not held or dead. `entry` is None if it is untouched."""
    if not record[0] & EXPIRES:
        return False
    fields = unpack_item(record)
    is_new = entry is None or (not entry.attempts and entry.since <= fields.since(stored))
    return is_new and fields.expires is not None and fields.expires <= moment


def expired(state: State, items: Journal, moment: int) -> list[int]:
    tagged = [section for section in items.sections if section.tags & HAS_EXPIRY]
    return [
        position
        for position, entry, stored, record in _unsettled(state, items, tagged)
        if not (entry and entry.standing[0] == HELD) and has_expired(entry, stored, record, moment)
    ]


def floor_of(state: State, items: Journal) -> int:
    """The lowest message that is neither settled nor dead, or else the next position."""
    alive = [at for at, entry in state.entries.items() if entry.standing[0] != DEAD]
    return min([_first_untouched(state, items), *alive])


def next_of(state: State, items: Journal) -> int:
    """The lowest message that waits for its first attempt, or else the next position."""
    entries = state.entries.items()
    new = [at for at, entry in entries if not entry.attempts and entry.standing[0] != DEAD]
    return min([_first_untouched(state, items), *new])


def count_all(state: State, items: Journal, moment: int) -> TenantStats:
    alive = (entry for entry in state.entries.values() if entry.standing[0] != DEAD)
    parts = [_part_of_entry(entry, moment) for entry in alive]
    for section in items.sections:
        start = max(state.totals.cursor, section.first)
        if section.count == section.end - section.first and not section.tags & HAS_DUE:
            # Subtraction counts these, and only the first is read, for its time.
            first = next(filter(state.is_untouched, range(start, section.end)), section.end)
            if first < section.end and (page := items.page(first)):
                parts.append(("ready", _count_untouched(state, first, section.end), page.time))
            continue
        for page in items.pages(start, section.end):
            first = max(start, page.first)
            if page.damage:
                parts.append(("ready", _count_untouched(state, first, page.end), page.time))
            for position, record in enumerate(page.records, page.first):
                if state.is_untouched(position):
                    parts.append(_part_of_untouched(page.time, record, moment))
    return _sum(parts, moment)


def count_tenants(state: State, items: Journal, moment: int) -> dict[str | None, TenantStats]:
    parts = defaultdict(list)
    for _, entry, stored, record in _unsettled(state, items, items.sections):
        part = (
            _part_of_entry(entry, moment) if entry else _part_of_untouched(stored, record, moment)
        )
        parts[unpack_item(record).tenant].append(part)
    return {tenant: _sum(each, moment) for tenant, each in parts.items()}


def _unsettled(
    state: State, items: Journal, sections: list[Section]
) -> Iterator[tuple[int, Entry | None, int, bytes]]:
    """Each readable message that is neither settled nor dead, with its entry and its time."""
    floor = state.floor() if sections else 0
    for section in sections:
        for page in items.pages(max(floor, section.first), section.end):
            for position, record in enumerate(page.records, page.first):
                entry = state.entries.get(position)
                if entry.standing[0] != DEAD if entry else state.is_untouched(position):
                    yield position, entry, page.time, record


def _first_untouched(state: State, items: Journal) -> int:
    for page in items.pages(state.totals.cursor, items.end):
        for position in filter(state.is_untouched, range(page.first, page.end)):
            return position
    return items.end


def _count_untouched(state: State, start: int, end: int) -> int:
    return end - start - state.ahead.range_cardinality(start, end)


def _part_of_entry(entry: Entry, moment: int) -> _Part:
    if entry.standing[0] == HELD:
        return "in_flight", 1, entry.since
    is_ready = entry.standing[0] == QUEUED or entry.ready_at <= moment
    return "ready" if is_ready else "delayed", 1, entry.since


def _part_of_untouched(stored: int, record: bytes, moment: int) -> _Part:
    since = unpack_item(record).since(stored) if record[0] else stored
    return "delayed" if since > max(moment, stored) else "ready", 1, since


def _sum(parts: Iterable[_Part], moment: int) -> TenantStats:
    counts, oldest = {"ready": 0, "delayed": 0, "in_flight": 0}, moment
    for stage, count, since in parts:
        counts[stage] += count
        if stage == "ready" and count:
            oldest = min(oldest, since)
    return TenantStats(**counts, oldest_age=(moment - oldest) / 1e6 if counts["ready"] else None)

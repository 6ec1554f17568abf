"""Looking at a group without changing it: its counts and its dead letters."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from stowq._errors import Corrupt
from stowq._queue.codec import Values
from stowq._reports import Failure, Stats
from stowq.pure._events import DEAD, HELD, QUEUED
from stowq.pure._frames import HAS_DUE
from stowq.pure._items import DUE, DeadLetter, to_datetime, unpack_item
from stowq.pure._journal import Journal, now
from stowq.pure._state import State
from stowq.pure._store import Store


def _state_of(store: Store, group: str) -> State:
    """The default group is seen even before it is made."""
    if group == "default" and group not in store.groups.journals():
        return store.groups.standby()
    return store.groups[group].ledger.state


def stats(store: Store, group: str) -> Stats:
    with store.using(), store.catalog.directory.translating():
        state, manifest, moment = _state_of(store, group), store.catalog.manifest, now()
        counts, oldest = Counter[str](), None
        for name, count, since in _tallies(state, store.items, moment):
            counts[name] += count
            if name == "ready" and count and (oldest is None or since < oldest):
                oldest = since
        return Stats(
            ready=counts["ready"],
            delayed=counts["delayed"],
            in_flight=counts["in_flight"],
            dead=counts["dead"],
            dropped=state.totals.dropped,
            oldest_age=None if oldest is None else max(moment - oldest, 0) / 1e6,
            disk_bytes=sum(file.stat().st_size for file in store.path.iterdir()),
            paused=state.totals.paused,
            enqueued=manifest.pruned + sum(each.count for each in store.items.sections),
            acked=state.totals.acked,
            dead_lettered=state.totals.dead_lettered,
            torn_tails=manifest.torn_tails,
        )


def dead_positions(store: Store, group: str) -> list[int]:
    with store.using():
        entries = _state_of(store, group).entries.items()
        return sorted(position for position, entry in entries if entry.standing[0] == DEAD)


def dead_letter(store: Store, name: str, position: int, values: Values) -> DeadLetter[Any] | None:
    with store.using():
        group = store.groups[name]
        ledger, entry = group.ledger, group.ledger.state.entries.get(position)
        if entry is None or (found := group.read(position)) is None:
            return None
        stored, record = (entry.since, b"\0") if isinstance(found, Corrupt) else found
        letter = DeadLetter[Any](position, stored, record, values)
        letter._damage = found if isinstance(found, Corrupt) else None
        letter.queue, letter.group, letter.attempts = str(store.path), name, entry.attempts
        notes = map(ledger.event, ledger.state.notes.get(position, ()))
        letter.failures = [Failure(to_datetime(note[1]), *note[2:]) for note in notes]
        return letter


def _tallies(state: State, items: Journal, moment: int) -> Iterator[tuple[str, int, int]]:
    """A state, a number of messages that are in it, and since when the first has waited."""
    for entry in state.entries.values():
        kind = entry.standing[0]
        waiting = "ready" if kind == QUEUED or entry.ready_at <= moment else "delayed"
        yield {HELD: "in_flight", DEAD: "dead"}.get(kind, waiting), 1, entry.since
    for section in items.sections:
        start = max(state.totals.cursor, section.first)
        # Where subtraction can count the messages, only the first is read, for its time.
        countable = section.count == section.end - section.first and not section.tags & HAS_DUE
        for page in items.pages(start, section.end):
            if countable or page.damage:
                span = range(max(start, page.first), section.end if countable else page.end)
                yield "ready", len(span) - sum(at in span for at in state.ahead), page.time
                if countable:
                    break
            for position, record in enumerate(page.records, page.first):
                if position >= start and position not in state.ahead:
                    due = unpack_item(record).due if record[0] & DUE else None
                    delayed = due is not None and due > max(moment, page.time)
                    yield "delayed" if delayed else "ready", 1, max(page.time, due or 0)

"""One group's ledger: the state that its events fold into, kept in step with its journal."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from heapq import heappush
from itertools import groupby, islice, takewhile
from typing import Any

from pyroaring import BitMap, BitMap64

from stowq._backend.front.arguments import now
from stowq.pure import _events as ev
from stowq.pure._directory import corrupt
from stowq.pure._encoding import varint, zigzag
from stowq.pure._events import DEAD, DELAYED, HELD, QUEUED, RETRYING, Choice, Entry, Hold, Totals
from stowq.pure._journal import Journal
from stowq.pure._tenants import Rate, Tenants, Ticket

_EVENT_NAMES = list(ev.FIELDS)
_MAX_NOTES = 100
_MAX_FORGIVEN = 256
_BITMAP_SPAN = 1 << 22
_ROLL_BYTES = 1 << 20
_MAX_ERROR_BYTES = 4 << 10
_MAX_TRACEBACK_BYTES = 32 << 10


class State:
    """It reads no file or clock. An event that does not fit raises `LookupError` or `ValueError`.

    The names here and in `_events` are those of docs/format.md.
    """

    def __init__(self, cursor: int = 0) -> None:
        self.start("", Totals(cursor))

    def start(self, group: str, totals: Totals) -> None:
        self.totals = totals
        self.expired = 0
        self.epoch = 0
        self.ahead = BitMap64()
        self.tenants = Tenants()
        self.entries: dict[int, Entry] = {}
        self.claims: dict[int, Hold] = {}
        self.lines: dict[int | None, deque[int]] = {}
        self.notes: dict[int, list[int]] = {}
        self.replacements: dict[int, int] = {}
        self.forgiven: deque[int] = deque(maxlen=_MAX_FORGIVEN)
        self._claim_sizes: dict[int, int] = {}
        # Heaps of hints: whoever takes one checks it against `entries`.
        self.claimable: list[int] = []
        self.poison: list[int] = []
        self.retries: list[tuple[int, int]] = []
        self.delays: list[tuple[int, int]] = []

    def apply(self, event: Choice, position: int) -> None:
        """Call the method of the event's name. `position` is the event's own, in the ledger."""
        if event[0] == ev.REPLACE:
            self.replaced(event[1], position)
        elif event[0] != ev.NOTE:
            getattr(self, _EVENT_NAMES[event[0]])(*event[1:])

    def heap_for(self, entry: Entry) -> list[int]:
        """A poison message may be what kills its holders, and so is claimed alone."""
        return self.poison if entry.deaths >= ev.POISON_DEATHS else self.claimable

    def loans(self) -> set[int]:
        """The claims that only their leases end."""
        return {token for token, hold in self.claims.items() if hold.seat == ev.NOBODY}

    def is_untouched(self, position: int) -> bool:
        return position >= self.totals.cursor and position not in self.ahead

    def floor(self) -> int:
        """No message below this is held or waiting."""
        alive = (at for at, entry in self.entries.items() if entry.standing[0] != DEAD)
        return min(self.totals.cursor, min(alive, default=self.totals.cursor))

    def in_order(self) -> Iterator[tuple[int, Entry]]:
        """Every entry, with those of one line in its order."""
        yield from (pair for pair in self.entries.items() if not pair[1].in_line)
        for line in self.lines.values():
            yield from ((position, self.entries[position]) for position in line)

    def held_behind(self, position: int) -> list[int]:
        """The held messages after the held `position` in its line."""
        if (key := self.entries[position].key) is None:
            return []
        behind = islice(self.lines[key], self.lines[key].index(position) + 1, None)
        return list(takewhile(self._is_held, behind))

    def snapshot(self, group: str) -> list[bytes]:
        """The events that make this state, packed."""
        events: list[Choice] = [(ev.START, group, self.totals)]
        for first, positions in groupby(self.ahead, lambda at: at - at % _BITMAP_SPAN):
            events.append((ev.AHEAD, first, BitMap(at - first for at in positions).serialize()))
        if self.epoch:
            events.append((ev.EPOCH, self.epoch))
        events.append((ev.EXPIRED, self.expired))
        events += ((ev.FORGIVE, seat) for seat in self.forgiven)
        events += ((ev.OPEN, *claim) for claim in self.claims.items())
        events += ((ev.RESTORE, *pair) for pair in self.in_order())
        events += ((ev.NOTED, at, note) for at, notes in self.notes.items() for note in notes)
        events += ((ev.REPLACED, *pair) for pair in self.replacements.items())
        events += self.tenants.snapshot(self.floor())
        return list(map(ev.EVENT.pack, events))

    # The events

    def open(self, token: int, hold: Hold) -> None:
        self.claims[token] = hold
        self._claim_sizes[token] = 0
        if token >= self.totals.next_token:
            self.totals.next_token = token + 1

    def take(self, token: int, first: int, count: int, since: int) -> None:
        if first < self.totals.cursor:
            raise ValueError(f"message {first} is not untouched")
        self.run(token, first, count, since)
        self._move_cursor(first + count)

    def run(self, token: int, first: int, count: int, since: int) -> None:
        self._claim_sizes[token] += count
        entry = Entry(None, since, 1, 0, (HELD, token, None))
        if count == 1:
            self.entries[first] = entry
        else:
            self.entries.update(dict.fromkeys(range(first, first + count), entry))

    def admit(self, position: int, key: int | None, since: int, delayed: bool) -> None:
        self._add_entry(position, key, since, delayed)
        self._move_cursor(position + 1)

    def claim(self, token: int, position: int, lease_end: int | None) -> None:
        attempts = self._entry(position, QUEUED).attempts + 1
        self._change(position, (HELD, token, lease_end), attempts=attempts)

    def ack(self, first: int, count: int) -> None:
        entries, position, end = self.entries, first, first + count
        while position < end:
            entry, start = self._entry(position, HELD), position
            if entry.key is not None or self.notes or self.replacements or self.tenants.counted:
                self._forget(position)
                position += 1
                continue
            while position < end and entries.get(position) is entry:
                del entries[position]
                position += 1
            self._shrink_claim(entry.standing[1], position - start)
        self.totals.acked += count
        self.totals.has_settled = True

    def cancel(self, position: int) -> None:
        if position in self.entries:
            self._entry(position, QUEUED, RETRYING, DELAYED, DEAD)
            self._forget(position)
        else:
            self._check_untouched(position)
            self.pass_over(position, 1)
        self.totals.has_settled = True

    def drop(self, position: int) -> None:
        self.cancel(position)
        self.totals.dropped += 1

    def skip(self, to: int, dropped: int) -> None:
        self._move_cursor(max(to, self.totals.cursor))
        self.totals.dropped += dropped
        self.totals.has_settled |= dropped > 0

    def release(self, position: int, due: int | None) -> None:
        attempts = self._entry(position, HELD).attempts - 1
        self._release_behind(position)
        self._change(position, (QUEUED,) if due is None else (RETRYING, due), attempts=attempts)

    def fail(self, position: int, note: int, fate: Choice) -> None:
        self._entry(position, HELD)
        kind, detail = fate
        if kind != ev.FATE_DEAD or detail:
            self._release_behind(position)
        if kind == ev.FATE_RETRY:
            self._change(position, (RETRYING, detail))
        elif kind == ev.FATE_ORPHANED:
            self._change(position, (QUEUED,), deaths=detail)
        else:
            self._dead_letter(position, holds_key=detail)
        self.noted(position, note)

    def wake(self, position: int) -> None:
        self._entry(position, DELAYED, RETRYING)
        self._change(position, (QUEUED,))

    def extend(self, position: int, token: int, lease_end: int | None) -> None:
        self._entry(position, HELD)
        self._change(position, (HELD, token, lease_end))

    def pause(self, paused: bool) -> None:
        self.totals.paused = paused

    def seek(self, to: int) -> None:
        for position, entry in list(self.in_order()):
            kind = entry.standing[0]
            if kind != HELD and (kind != DEAD or position >= to):
                self._forget(position)
        self.totals.has_settled |= to > self.totals.cursor
        self.epoch = 0
        self.ahead = BitMap64(position for position in self.entries if position >= to)
        self._move_cursor(to)

    def revive(self, position: int, time: int) -> None:
        entry = self._entry(position, DEAD)
        self.notes.pop(position, None)
        self._change(position, (QUEUED,), since=time, attempts=0, deaths=0)
        if entry.key is not None and not entry.in_line:
            line = self.lines[entry.key]
            line.pop()
            held = len(list(takewhile(self._is_held, line)))
            line.insert(max(bisect_left(line, position), held), position)
            self._offer(line[0])

    def forgive(self, seat: int) -> None:
        self.forgiven.append(seat)

    def damaged(self, position: int, note: int, time: int) -> None:
        if position not in self.entries:
            self.admit(position, None, time, False)
        self._entry(position, QUEUED)
        self._dead_letter(position, holds_key=False)
        self.noted(position, note)

    def restore(self, position: int, entry: Entry) -> None:
        old = self.entries.get(position)
        self.entries[position] = entry
        kind = entry.standing[0]
        if kind == HELD:
            self._claim_sizes[entry.standing[1]] += 1
        if entry.in_line and not (old and old.in_line):
            self.lines.setdefault(entry.key, deque()).append(position)
        if old:
            self._leave(position, old, entry.in_line)
        if kind != HELD:
            self.tenants.uncount(position)
        if kind == RETRYING:
            heappush(self.retries, (entry.standing[1], position))
        elif kind == DELAYED:
            heappush(self.delays, (entry.since, position))
        elif entry.key is None or (entry.in_line and self.lines[entry.key][0] == position):
            self._offer(position)

    def noted(self, position: int, note: int) -> None:
        notes = self.notes.setdefault(position, [])
        notes.append(note)
        if len(notes) > _MAX_NOTES:
            del notes[1]

    def replaced(self, position: int, event: int) -> None:
        self.replacements[position] = event

    def pick(self, token: int, position: int, since: int) -> None:
        self._check_untouched(position)
        self.run(token, position, 1, since)
        self.pass_over(position, 1)

    def enter(self, position: int, key: int | None, since: int, delayed: bool) -> None:
        self._add_entry(position, key, since, delayed)
        self.pass_over(position, 1)

    def pass_over(self, first: int, count: int) -> None:
        self.ahead.add_range(first, first + count)
        self._move_cursor(self.totals.cursor)

    def expire(self, position: int) -> None:
        self.cancel(position)
        self.expired += 1

    def limit(self, rate: Rate | None, concurrency: int | None) -> None:
        self.tenants.limit(rate, concurrency)

    def count(self, position: int, tenant: int) -> None:
        self._entry(position, HELD)
        self.tenants.count(position, tenant)

    def begin(self, tenant: int, time: int) -> None:
        self.tenants.begin(tenant, time)

    def turn(self, priority: int, tenant: int, ticket: Ticket | None) -> None:
        self.tenants.turn(priority, tenant, ticket)

    def add_ahead(self, first: int, bitmap: bytes) -> None:
        self.ahead.update(first + offset for offset in BitMap.deserialize(bitmap))

    def set_expired(self, count: int) -> None:
        self.expired = count

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    # What the events share

    def _check_untouched(self, position: int) -> None:
        if not self.is_untouched(position):
            raise ValueError(f"message {position} is not untouched")

    def _add_entry(self, position: int, key: int | None, since: int, delayed: bool) -> None:
        self._check_untouched(position)
        self.restore(position, Entry(key, since, 0, 0, (DELAYED if delayed else QUEUED,)))

    def _entry(self, position: int, *kinds: int) -> Entry:
        entry = self.entries[position]
        if entry.standing[0] not in kinds:
            raise ValueError(f"message {position} has the standing {entry.standing}")
        return entry

    def _is_held(self, position: int) -> bool:
        return bool(self.entries[position].standing[0] == HELD)

    def _change(self, position: int, standing: Choice, **changes: Any) -> None:
        self.restore(position, replace(self.entries[position], standing=standing, **changes))

    def _dead_letter(self, position: int, holds_key: bool) -> None:
        self.totals.dead_lettered += 1
        self.totals.has_settled = True
        self._change(position, (DEAD, self.totals.dead_lettered, holds_key))

    def _release_behind(self, position: int) -> None:
        for other in self.held_behind(position):
            self._change(other, (QUEUED,), attempts=self.entries[other].attempts - 1)

    def _forget(self, position: int) -> None:
        self.notes.pop(position, None)
        self.replacements.pop(position, None)
        self.tenants.uncount(position)
        self._leave(position, self.entries.pop(position), False)

    def _leave(self, position: int, old: Entry, stays_in_line: bool) -> None:
        if old.standing[0] == HELD:
            self._shrink_claim(old.standing[1], 1)
        if old.in_line and not stays_in_line:
            line = self.lines[old.key]
            line.remove(position)
            if line:
                self._offer(line[0])
            else:
                del self.lines[old.key]

    def _shrink_claim(self, token: int, count: int) -> None:
        self._claim_sizes[token] -= count
        if not self._claim_sizes[token]:
            del self._claim_sizes[token], self.claims[token]

    def _offer(self, position: int) -> None:
        if (entry := self.entries[position]).standing[0] == QUEUED:
            heappush(self.heap_for(entry), position)

    def _move_cursor(self, to: int) -> None:
        if ahead := self.ahead:
            while to in ahead:
                to += 1
            ahead.remove_range(0, to)
        self.totals.cursor = to


class Ledger:
    """Events are recorded inside `with ledger`: applied at once, and written as one batch."""

    def __init__(self, journal: Journal, group: str, max_dead: int | None) -> None:
        self.journal = journal
        self.group = group
        self._max_dead = max_dead
        self._batch: list[bytes] = []
        self._roll_at = _ROLL_BYTES
        self.state = self._fold()

    def _fold(self) -> State:
        state, section = State(), self.journal.sections[-1]
        for page in self.journal.pages(section.first, section.end):
            if page.damage:
                raise page.damage
            for position, record in enumerate(page.records, page.first):
                try:
                    state.apply(ev.EVENT.unpack(record), position)
                except (LookupError, ValueError) as error:
                    problem = f"has an event at {position} that does not fit ({error!r})"
                    raise corrupt(problem, self.journal.file(section)) from None
        return state

    def event(self, position: int) -> Choice:
        page = self.journal.page(position)
        if page and page.damage:
            raise page.damage
        if not page or page.first > position:
            newest = self.journal.file(self.journal.sections[-1])
            raise corrupt(f"refers to the event at {position}, which is gone", newest)
        event: Choice = ev.EVENT.unpack(page.records[position - page.first])
        return event

    def __enter__(self) -> None:
        if self.journal.sections[-1].length > self._roll_at:
            self.journal.roll(self.journal.end, self.state.snapshot(self.group))
            self._roll_at = _ROLL_BYTES + 2 * self.journal.sections[-1].length

    def __exit__(self, kind: object, error: object, tb: object) -> None:
        batch, self._batch = self._batch, []
        written = False
        try:
            if batch and kind is None:
                self.journal.append(batch)
            written = kind is None
        finally:
            if not written:
                self.state = self._fold()

    def record(self, *event: object) -> int:
        """Returns the event's position."""
        position = self.journal.end + len(self._batch)
        self._batch.append(ev.EVENT.pack(event))
        self.state.apply(event, position)
        return position

    # Nearly all events are these three, so they are packed by hand.

    def open(self, token: int, hold: Hold) -> None:
        limit = b"\0" if hold.max_attempts is None else b"\1" + varint(hold.max_attempts)
        self._batch.append(
            b"%c%b%b%b%b%b%c%c%c"
            % (
                ev.OPEN, varint(token), varint(hold.seat), varint(hold.reader), zigzag(hold.since),
                limit, hold.holds_key, hold.counts_deaths, hold.alone,
            )
        )  # fmt: skip
        self.state.open(token, hold)

    def take(self, token: int, first: int, count: int, since: int) -> None:
        fields = ev.TAKE, varint(token), varint(first), varint(count), zigzag(since)
        self._batch.append(b"%c%b%b%b%b" % fields)
        self.state.take(token, first, count, since)

    def ack(self, first: int, count: int) -> None:
        self._batch.append(b"%c%b%b" % (ev.ACK, varint(first), varint(count)))
        self.state.ack(first, count)

    def note(self, error: str, traceback: str | None = None) -> int:
        traceback = traceback and _cut(traceback, _MAX_TRACEBACK_BYTES)
        return self.record(ev.NOTE, now(), _cut(error, _MAX_ERROR_BYTES), traceback)

    def limit_dead_letters(self) -> None:
        if self._max_dead is not None:
            standings = ((entry.standing, at) for at, entry in self.state.entries.items())
            dead = sorted((pair for pair in standings if pair[0][0] == ev.DEAD), reverse=True)
            for _, position in dead[self._max_dead :]:
                self.record(ev.DROP, position)

    def held(self, tokens: Iterable[int]) -> list[int]:
        """What these claims hold, last first: giving one back then disturbs none of the rest."""
        wanted = {(ev.HELD, token) for token in tokens}
        return [at for at, entry in self.state.in_order() if entry.standing[:2] in wanted][::-1]

    def release_claims(self, tokens: Iterable[int]) -> None:
        with self:
            for position in self.held(tokens):
                self.record(ev.RELEASE, position, None)

    def end_claims(self) -> None:
        """End the claims that the ledger was found with, but for loans: their seats are dead."""
        claims = self.state.claims
        for seat in {hold.seat for hold in claims.values()} - {ev.NOBODY}:
            held = self.held(token for token, hold in claims.items() if hold.seat == seat)
            if seat in self.state.forgiven:
                for position in held:
                    self.record(ev.RELEASE, position, None)
                continue
            note = self.note(f"its holder, process {seat % (1 << ev.PID_BITS)}, died")
            poison = [at for at in held if self.state.entries[at].deaths >= ev.POISON_DEATHS]
            for position in sorted(held, reverse=True):
                entry = self.state.entries[position]
                if entry.standing[0] != ev.HELD:
                    continue
                hold = claims[entry.standing[1]]
                deaths = min(entry.deaths + hold.counts_deaths, 255)
                fate = ev.FATE_ORPHANED, deaths
                if hold.max_attempts is not None and entry.attempts >= hold.max_attempts:
                    fate = ev.FATE_ORPHANED, max(deaths, ev.POISON_DEATHS)
                    is_spent = entry.attempts >= hold.max_attempts + ev.EXTRA_ATTEMPTS
                    if len(held) == 1 or (is_spent and poison == [position]):
                        fate = ev.FATE_DEAD, hold.holds_key
                self.record(ev.FAIL, position, note, fate)
            self.limit_dead_letters()


def _cut(text: str, limit: int) -> str:
    return text.encode(errors="replace")[:limit].decode(errors="ignore")

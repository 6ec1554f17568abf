"""A queue's groups, and choosing the messages that each hands out next."""

import math
from heapq import heappop, heappush
from time import monotonic
from typing import TypeAlias

from pyroaring import BitMap64

from stowq._backend.front.arguments import now
from stowq._errors import Corrupt, NotFound
from stowq.pure import _events as ev
from stowq.pure._backlog import expired, has_expired
from stowq.pure._catalog import Catalog
from stowq.pure._directory import log
from stowq.pure._events import HELD, POISON_DEATHS, Hold
from stowq.pure._frames import HAS_LANE
from stowq.pure._items import DUE, EXPIRES, KEY, unpack_item
from stowq.pure._journal import Journal, Page
from stowq.pure._lanes import Lanes, lane_of
from stowq.pure._ledger import Ledger, State
from stowq.pure._manifest import GROUP, STANDBY
from stowq.pure._tenants import Rate

# Neighbours in one frame: the first position, the time stored, the attempt, and the records.
Run: TypeAlias = tuple[int, int, int, list[bytes]]

_LONGEST_PASS = (1 << 32) - 1
_QUARANTINE_SECONDS = 4.5
# A message with one of these flags gets an entry, and is never part of a `Take`.
_NOT_PLAIN = KEY | DUE | EXPIRES


class Selection:
    """The messages that have been chosen for a claim so far, and the room that it has left."""

    __slots__ = ("bytes_left", "damage", "hold", "items_left", "runs", "taken_by_key", "token")

    def __init__(self, token: int, hold: Hold, max_items: int, max_bytes: int | None) -> None:
        self.token = token
        self.hold = hold
        self.items_left = max_items
        self.bytes_left = max_bytes
        self.runs: list[Run] = []
        self.taken_by_key: dict[int | None, int] = {}
        self.damage: Corrupt | None = None

    def fitting(self, records: list[bytes]) -> list[bytes]:
        """Count `records` against the bytes left. A claim's first message always fits."""
        if self.bytes_left is not None:
            for count, record in enumerate(records):
                self.bytes_left -= len(unpack_item(record).body)
                if self.bytes_left < 0 and (self.runs or count):
                    return records[:count]
        return records

    def can_take(self, state: State, position: int) -> bool:
        """Whether it is `Queued`, with nothing before it in its line but what this claim holds."""
        entry = state.entries.get(position)
        if not entry or entry.standing[0] != ev.QUEUED:
            return False
        key = entry.key
        return key is None or state.lines[key][self.taken_by_key.get(key, 0)] == position


class Group:
    def __init__(self, ledger: Ledger, items: Journal) -> None:
        self.ledger = ledger
        self.removed = False
        self._items = items
        self._cursor_page: Page | None = None
        self._entry_page: Page | None = None
        self._lanes: Lanes | None = None
        with ledger:
            ledger.end_claims()
            for position in list(ledger.state.entries):
                section = items.section_from(position)
                is_stored = section is not None and position >= section.first
                if not is_stored and position not in ledger.state.replacements:
                    ledger.record(ev.CANCEL, position)

    def read(self, position: int) -> tuple[int, bytes] | Corrupt | None:
        """When a message was stored, and its record as this group gets it."""
        page = self._cursor_page
        if not page or not page.first <= position < page.end:
            page = self._entry_page = self._items.page(position, self._entry_page)
        if page and page.first > position:
            page = None
        # A replacement stands even if a repair has since removed the original.
        if (event := self.ledger.state.replacements.get(position)) is not None:
            stored = page.time if page else self.ledger.state.entries[position].since
            return stored, self.ledger.event(event)[2]
        if not page:
            return None
        return page.damage or (page.time, page.records[position - page.first])

    def fill(self, claim: Selection, takes_poison: bool) -> None:
        """Give `claim` what is ready at the time of its hold. A poison message comes by itself."""
        state = self.ledger.state
        if state.totals.paused:
            return
        with self.ledger:
            if state.retries:
                self._wake(state.retries, ev.RETRYING, claim.hold.since)
            if state.ahead:
                self._skip_gaps()
            lanes, limited = self._lanes_if_choosing(), list[int]()
            while claim.items_left:
                if state.poison and takes_poison and not claim.runs:
                    if self._is_limited(state.poison[0], claim.hold.since):
                        limited.append(heappop(state.poison))
                    else:
                        self._claim_first(claim, state.poison)
                elif lanes:
                    self._choose(claim, lanes)
                elif state.claimable:
                    self._claim_first(claim, state.claimable)
                else:
                    self._advance(claim)
            for position in limited:
                heappush(state.poison, position)
        if claim.damage:
            raise claim.damage

    def limit_tenants(self, rate: Rate | None, concurrency: int | None) -> None:
        ledger, state = self.ledger, self.ledger.state
        with ledger:
            uncounted = ledger.held(state.claims) if state.tenants.concurrency is None else []
            ledger.record(ev.LIMIT, rate, concurrency)
            for position in uncounted if concurrency else ():
                ledger.record(ev.COUNT, position, self._lane_at(position)[1])

    def next_due(self) -> int | None:
        """When a retry or a delay next falls due, or a rate lets a tenant go on."""
        state = self.ledger.state
        if state.totals.paused:
            return None
        times = [heap[0][0] for heap in (state.retries, state.delays) if heap]
        return min(times + (self._lanes.limits_end if self._lanes else []), default=None)

    # Claiming an entry

    def _claim_first(self, claim: Selection, heap: list[int]) -> None:
        state, position = self.ledger.state, heappop(heap)
        if claim.can_take(state, position) and heap is state.heap_for(state.entries[position]):
            self._claim(claim, position)

    def _claim(self, claim: Selection, position: int) -> None:
        ledger, state = self.ledger, self.ledger.state
        entry, found, moment = state.entries[position], self.read(position), claim.hold.since
        if found is None:
            ledger.record(ev.CANCEL, position)
        elif isinstance(found, Corrupt) and not claim.runs:
            self._dead_letter(claim, found, [position])
        elif not isinstance(found, Corrupt) and has_expired(entry, *found, moment):
            ledger.record(ev.EXPIRE, position)
            self._offer_next(claim, entry.key)
        elif isinstance(found, Corrupt) or not claim.fitting([found[1]]):
            heappush(state.heap_for(entry), position)
            claim.items_left = 0
        else:
            if not claim.runs:
                claim.hold.alone = entry.deaths >= POISON_DEATHS
                ledger.open(claim.token, claim.hold)
            ledger.record(ev.CLAIM, claim.token, position, None)
            if state.tenants.concurrency:
                ledger.record(ev.COUNT, position, lane_of(found[1])[1])
            if state.tenants.rate:
                ledger.record(ev.BEGIN, lane_of(found[1])[1], moment)
            claim.runs.append((position, found[0], entry.attempts + 1, [found[1]]))
            claim.items_left = 0 if claim.hold.alone else claim.items_left - 1
            if entry.key is not None:
                claim.taken_by_key[entry.key] = claim.taken_by_key.get(entry.key, 0) + 1
                self._offer_next(claim, entry.key)

    def _offer_next(self, claim: Selection, key: int | None) -> None:
        """A claim that holds the front of a line may have the entry behind it too."""
        if claim.items_left and (place := claim.taken_by_key.get(key)):
            line = self.ledger.state.lines[key]
            if place < len(line):
                heappush(self.ledger.state.claimable, line[place])

    # Choosing by lane

    def _lanes_if_choosing(self) -> Lanes | None:
        state, lanes_end = self.ledger.state, 0
        for section in self._items.sections:
            if section.tags & HAS_LANE:
                lanes_end = section.end
        if self._lanes and self._lanes.state is not state:
            self._lanes = None  # A write failed, and the ledger was folded again.
        is_limited = state.tenants.rate or state.tenants.concurrency
        if (
            is_limited
            or lanes_end > state.totals.cursor
            or (lanes_end and lanes_end > state.floor())
        ):
            self._lanes = self._lanes or Lanes(state, self._items, self._lane_at)
        elif self._lanes:
            self._lanes.give_back_entries()
            self._lanes = None
        return self._lanes

    def _lane_at(self, position: int) -> tuple[int, int]:
        found = self.read(position)
        return lane_of(found[1]) if isinstance(found, tuple) else (0, 0)

    def _is_limited(self, position: int, moment: int) -> bool:
        tenants = self.ledger.state.tenants
        return tenants.limited_until(self._lane_at(position)[1], moment) > moment

    def _choose(self, claim: Selection, lanes: Lanes) -> None:
        """Take one step towards claiming the message that is next."""
        ledger, state, moment = self.ledger, self.ledger.state, claim.hold.since
        lanes.read_new_messages()
        if state.delays and state.delays[0][0] <= moment:
            due, position = state.delays[0]
            entry = state.entries.get(position)
            if not entry or (entry.standing[0], entry.since) != (ev.DELAYED, due):
                heappop(state.delays)
            elif not self._enter_earlier(lanes, entry.key, self._items.end, stored_before=due):
                ledger.record(ev.WAKE, position)
            return

        def can_take(position: int) -> bool:
            return claim.can_take(state, position)

        if (chosen := lanes.choose(can_take, moment)) is None:
            claim.items_left = 0
            return
        lane, position = chosen
        had_entry, claimed = position in state.entries, len(claim.runs)
        if not had_entry:
            self._touch(claim, lanes, position)
        if can_take(position):
            self._claim(claim, position)
        if len(claim.runs) > claimed and (turn := lanes.end_turn(lane, had_entry, can_take)):
            ledger.record(*turn)

    def _touch(self, claim: Selection, lanes: Lanes, position: int) -> None:
        """Give an untouched message its entry, unless an earlier one of its key needs one first."""
        page = self._entry_page = self._items.page(position, self._entry_page)
        if page is None or page.first > position:
            self.ledger.record(ev.PASS, position, 1)
        elif page.damage and claim.runs:
            claim.items_left = 0
        elif page.damage:
            self._dead_letter_page(claim, page, page.damage)
        elif has_expired(None, page.time, page.records[position - page.first], claim.hold.since):
            self.ledger.record(ev.EXPIRE, position)
        else:
            fields = unpack_item(page.records[position - page.first])
            key, since = fields.key_hash, fields.since(page.time)
            # With no key it has no line to join, and so need not be woken.
            delayed = since > page.time and (key is not None or since > claim.hold.since)
            if delayed or not self._enter_earlier(lanes, key, position, math.inf):
                self.ledger.record(ev.ENTER, position, key, since, delayed)

    def _enter_earlier(self, lanes: Lanes, key: int | None, end: int, stored_before: float) -> bool:
        """Give an entry to the first untouched message of `key`, if it is within both bounds."""
        if first := lanes.first_of_key(key):
            position, stored, since = first
            if position < end and stored < stored_before:
                self.ledger.record(ev.ENTER, position, key, since, since > stored)
                return True
        return False

    def _skip_gaps(self) -> None:
        """Take the cursor over positions that hold nothing, to those that are ahead beyond them."""
        while True:
            cursor = self.ledger.state.totals.cursor
            page = self._cursor_page = self._items.page(cursor, self._cursor_page)
            if (to := page.first if page else self._items.end) <= cursor:
                return
            self.ledger.record(ev.SKIP, to, 0)

    # Going in order

    def _advance(self, claim: Selection) -> None:
        """Wake the delays that come before the message at the cursor, or else touch that."""
        ledger, state = self.ledger, self.ledger.state
        page = self._cursor_page = self._items.page(state.totals.cursor, self._cursor_page)
        if state.delays:
            horizon = min(claim.hold.since, page.time) if page else claim.hold.since
            # One beyond the cursor seems due before the page only if the clock was set back.
            end = state.totals.cursor if page else math.inf
            if woken := self._wake(state.delays, ev.DELAYED, horizon, end):
                for key in woken:
                    self._offer_next(claim, key)
                return
        if page is None or (page.damage and claim.runs):
            claim.items_left = 0
            return
        position = max(state.totals.cursor, page.first)
        start = position - page.first
        if position in state.ahead:
            ledger.record(ev.SKIP, position + 1, 0)
        elif page.damage:
            self._dead_letter_page(claim, page, page.damage)
        elif page.records[start][0] & _NOT_PLAIN:
            fields = unpack_item(page.records[start])
            key, since = fields.key_hash, fields.since(page.time)
            ledger.record(ev.ADMIT, position, key, since, since > page.time)
            self._offer_next(claim, key)
        else:
            records = page.records[start : start + claim.items_left]
            if len(records) > 1:
                del records[_plain_count(records, position, state.ahead) :]
            if claim.bytes_left is not None and not (records := claim.fitting(records)):
                claim.items_left = 0
                return
            if not claim.runs:
                ledger.open(claim.token, claim.hold)
            ledger.take(claim.token, position, len(records), page.time)
            claim.runs.append((position, page.time, 1, records))
            claim.items_left -= len(records)

    def _wake(
        self, timers: list[tuple[int, int]], kind: int, horizon: int, end: float = math.inf
    ) -> set[int | None]:
        """Wake those below the position `end`. Returns their keys."""
        keys, beyond = set(), []
        while timers and timers[0][0] <= horizon:
            due, position = timer = heappop(timers)
            entry = self.ledger.state.entries.get(position)
            if position >= end:
                beyond.append(timer)
            elif entry and entry.standing[0] == kind and entry.ready_at == due:
                self.ledger.record(ev.WAKE, position)
                keys.add(entry.key)
        for timer in beyond:
            heappush(timers, timer)
        return keys

    # Messages that cannot be read

    def _dead_letter_page(self, claim: Selection, page: Page, damage: Corrupt) -> None:
        state = self.ledger.state
        start = max(page.first, state.totals.cursor)
        # In a section with gaps, nobody knows which of these positions were in use.
        end = min(page.end, start + page.section.count)
        lost = list(filter(state.is_untouched, range(start, end)))
        for position in lost:
            self.ledger.record(ev.ENTER, position, None, claim.hold.since, False)
        self._dead_letter(claim, damage, lost)
        for first in range(end, page.end, _LONGEST_PASS):
            self.ledger.record(ev.PASS, first, min(page.end - first, _LONGEST_PASS))

    def _dead_letter(self, claim: Selection, damage: Corrupt, positions: list[int]) -> None:
        note = self.ledger.note(f"Corrupt: {damage}")
        for position in positions:
            self.ledger.record(ev.DAMAGED, position, note, claim.hold.since)
        self.ledger.limit_dead_letters()
        claim.damage, claim.items_left = damage, 0


def _plain_count(records: list[bytes], first: int, ahead: BitMap64) -> int:
    """How many of `records` one `Take` can cover."""
    if ahead or max(records)[0] >= KEY:
        for count, record in enumerate(records):
            if record[0] & _NOT_PLAIN or first + count in ahead:
                return count
    return len(records)


class Groups:
    def __init__(self, catalog: Catalog) -> None:
        self.loaded: dict[str, Group] = {}
        self._catalog = catalog
        self._path = catalog.directory.path
        self._quarantine_end: float | None = None
        for name, journal in self.journals().items():
            _, _, owner = journal.listing.role
            if owner is not None:
                self.remove(name)

    def journals(self) -> dict[str, Journal]:
        return {journal.listing.role[1]: journal for journal in self._catalog.with_role(GROUP)}

    def __getitem__(self, name: str) -> Group:
        """Its ledger is folded when it is first asked for."""
        if name not in self.loaded:
            if (journal := self.journals().get(name)) is None:
                raise NotFound(f"the queue {self._path} has no group {name!r}")
            ledger = Ledger(journal, name, self._catalog.options["max_dead"])
            self.loaded[name] = Group(ledger, self._catalog.items)
        return self.loaded[name]

    def standby(self) -> State:
        """The state that a first group takes over."""
        for journal in self._catalog.with_role(STANDBY):
            return Ledger(journal, "", None).state
        return State(max(self._catalog.items.sections[0].first, self._catalog.head()))

    def current_state(self, name: str) -> State:
        """With what has expired settled. The default group can be seen before it is made."""
        is_made = name != "default" or name in self.journals()
        state = self[name].ledger.state if is_made else self.standby()
        if self._catalog.options["_kinds"]:
            return state
        positions = expired(state, self._catalog.items, now())
        if not is_made:
            for position in positions:
                state.expire(position)
        elif positions:
            ledger = self[name].ledger
            with ledger:
                for position in positions:
                    ledger.record(ev.EXPIRE, position)
        return state

    def join(self, name: str) -> Group:
        """The group, made now if it is missing and cannot have missed anything."""
        if name not in self.journals():
            settled = (self[each].ledger.state.totals.has_settled for each in self.journals())
            if self._catalog.manifest.settled or any(settled):
                raise NotFound(
                    f"the queue {self._path} has no group {name!r}, and a new "
                    "one may have missed messages: name it in groups=, or call add_group"
                )
            self.add(name, None)
        return self[name]

    def add(self, name: str, start: int | None) -> None:
        """Make it unless it exists. A `start` of None is the earliest message."""
        if name not in self.journals():
            head = self._catalog.head()
            state = self.standby() if start is None else State(max(start, head))
            standbys = self._catalog.with_role(STANDBY)
            self._catalog.add((GROUP, name, None), state.snapshot(name), in_place_of=standbys)

    def remove(self, name: str) -> None:
        try:
            self._catalog.manifest.settled |= self[name].ledger.state.totals.has_settled
        except Corrupt:
            self._catalog.manifest.settled = True
        self._catalog.remove(self.journals()[name])
        if group := self.loaded.pop(name, None):
            group.removed = True

    def quarantine_left(self) -> float:
        """The seconds until `quarantine_rule` changes by itself."""
        left = 0 if self._quarantine_end is None else self._quarantine_end - monotonic()
        return left if left > 0 else math.inf

    def quarantine_rule(self) -> tuple[bool, bool]:
        """Whether the process may claim anything now, and whether that may be a poison message.

        Those go out alone, for a limited time. Only a holder's death makes one, so a handle's are
        all there from its opening.
        """
        states = [group.ledger.state for group in self.loaded.values()]
        if self._quarantine_end is None:
            if not any(state.poison for state in states):
                return True, False
            self._quarantine_end = monotonic() + _QUARANTINE_SECONDS
            log.warning("the queue %s hands out its poison messages alone", self._path)
        holds = [hold for state in states for hold in state.claims.values()]
        if monotonic() < self._quarantine_end:
            return not any(hold.alone for hold in holds), not holds
        # While a poison message that is out of attempts is held, no other is, so that the next
        # death shows the culprit.
        return True, not any(
            entry.attempts > (state.claims[entry.standing[1]].max_attempts or math.inf)
            for state in states
            if state.poison
            for entry in state.entries.values()
            if entry.standing[0] == HELD and entry.deaths >= POISON_DEATHS
        )

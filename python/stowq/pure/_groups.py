"""A queue's groups, and choosing the messages that each hands out next."""

import math
from heapq import heappop, heappush
from time import monotonic
from typing import TypeAlias

from stowq._errors import Corrupt, NotFound
from stowq.pure import _events as ev
from stowq.pure._catalog import Catalog
from stowq.pure._directory import log
from stowq.pure._events import HELD, POISON_DEATHS, Hold
from stowq.pure._items import DUE, KEY, hash_key, unpack_item
from stowq.pure._journal import Journal, Page
from stowq.pure._ledger import Ledger, State
from stowq.pure._manifest import GROUP, STANDBY

# Neighbours in one frame: the first position, the time stored, the attempt, and the records.
Run: TypeAlias = tuple[int, int, int, list[bytes]]

_QUARANTINE_SECONDS = 4.5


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


class Group:
    def __init__(self, ledger: Ledger, items: Journal) -> None:
        self.ledger = ledger
        self.removed = False
        self._items = items
        self._cursor_page: Page | None = None
        self._entry_page: Page | None = None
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
            while claim.items_left:
                if state.poison and takes_poison and not claim.runs:
                    self._claim_entry(claim, state.poison)
                elif state.claimable:
                    self._claim_entry(claim, state.claimable)
                else:
                    self._advance(claim)
        if claim.damage:
            raise claim.damage

    def _claim_entry(self, claim: Selection, heap: list[int]) -> None:
        ledger, state = self.ledger, self.ledger.state
        position = heappop(heap)
        entry = state.entries.get(position)
        if not entry or entry.standing[0] != ev.QUEUED or heap is not state.heap_for(entry):
            return
        place = claim.taken_by_key.get(entry.key, 0)
        if entry.key is not None and state.lines[entry.key][place] != position:
            return
        found = self.read(position)
        if found is None:
            ledger.record(ev.CANCEL, position)
        elif isinstance(found, Corrupt) and not claim.runs:
            self._dead_letter(claim, found, [position])
        elif isinstance(found, Corrupt) or not claim.fitting([found[1]]):
            heappush(heap, position)
            claim.items_left = 0
        else:
            if not claim.runs:
                claim.hold.alone = heap is state.poison
                ledger.open(claim.token, claim.hold)
            ledger.record(ev.CLAIM, claim.token, position, None)
            claim.runs.append((position, found[0], entry.attempts + 1, [found[1]]))
            claim.items_left = 0 if claim.hold.alone else claim.items_left - 1
            if entry.key is not None:
                claim.taken_by_key[entry.key] = place + 1
                self._offer_next(claim, entry.key)

    def _offer_next(self, claim: Selection, key: int | None) -> None:
        """A claim that holds the front of a line may have the entry behind it too."""
        if place := claim.taken_by_key.get(key):
            line = self.ledger.state.lines[key]
            if place < len(line):
                heappush(self.ledger.state.claimable, line[place])

    def _advance(self, claim: Selection) -> None:
        """Wake the delays that come before the message at the cursor, or else touch that."""
        ledger, state = self.ledger, self.ledger.state
        page = self._cursor_page = self._items.page(state.totals.cursor, self._cursor_page)
        if state.delays:
            horizon = min(claim.hold.since, page.time) if page else claim.hold.since
            if woken := self._wake(state.delays, ev.DELAYED, horizon):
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
            # In a section with gaps, nobody knows which of these positions were in use.
            end = min(page.end, position + page.section.count)
            lost = [at for at in range(position, end) if at not in state.ahead]
            self._dead_letter(claim, page.damage, lost)
            if state.totals.cursor < page.end:
                ledger.record(ev.SKIP, page.end, 0)
        elif page.records[start][0] & (KEY | DUE):
            fields = unpack_item(page.records[start])
            key = None if fields.key is None else hash_key(fields.key)
            since = page.time if fields.due is None else max(page.time, fields.due)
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

    def _wake(self, timers: list[tuple[int, int]], kind: int, horizon: int) -> set[int | None]:
        """Returns the keys of the woken."""
        keys = set()
        while timers and timers[0][0] <= horizon:
            due, position = heappop(timers)
            entry = self.ledger.state.entries.get(position)
            if entry and entry.standing[0] == kind and entry.ready_at == due:
                self.ledger.record(ev.WAKE, position)
                keys.add(entry.key)
        return keys

    def _dead_letter(self, claim: Selection, damage: Corrupt, positions: list[int]) -> None:
        note = self.ledger.note(f"Corrupt: {damage}")
        for position in positions:
            self.ledger.record(ev.DAMAGED, position, note, claim.hold.since)
        self.ledger.limit_dead_letters()
        claim.damage, claim.items_left = damage, 0

    def next_due(self) -> int | None:
        state = self.ledger.state
        timers = () if state.totals.paused else (state.retries, state.delays)
        return min((heap[0][0] for heap in timers if heap), default=None)


def _plain_count(records: list[bytes], first: int, ahead: set[int]) -> int:
    """How many of `records` one `Take` can cover."""
    if ahead or max(records)[0] >= KEY:
        for count, record in enumerate(records):
            if record[0] & (KEY | DUE) or first + count in ahead:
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

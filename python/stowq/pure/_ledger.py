"""One group's ledger: its state, kept in step with its journal."""

from collections.abc import Iterable
from itertools import chain
from types import TracebackType

from stowq._backend.front.arguments import now
from stowq.pure import _events as ev
from stowq.pure._directory import corrupt
from stowq.pure._encoding import varint, zigzag
from stowq.pure._events import EVENT, Choice, Hold
from stowq.pure._journal import Journal
from stowq.pure._state import State

_ROLL_BYTES = 1 << 20
_MAX_ERROR_BYTES = 4 << 10
_MAX_TRACEBACK_BYTES = 32 << 10


def snapshot(state: State, group: str) -> list[bytes]:
    return list(map(EVENT.pack, state.snapshot(group)))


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
                    state.apply(EVENT.unpack(record), position)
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
        event: Choice = EVENT.unpack(page.records[position - page.first])
        return event

    def __enter__(self) -> None:
        if self.journal.sections[-1].length > self._roll_at:
            self.journal.roll(self.journal.end, snapshot(self.state, self.group))
            self._roll_at = _ROLL_BYTES + 2 * self.journal.sections[-1].length

    def __exit__(
        self, kind: type[BaseException] | None, error: object, tb: TracebackType | None
    ) -> None:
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
        self._batch.append(EVENT.pack(event))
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
        """End the claims that the ledger was found with: all their seats are dead."""
        claims = self.state.claims
        for seat in {hold.seat for hold in claims.values()}:
            held = self.held(token for token, hold in claims.items() if hold.seat == seat)
            if seat in self.state.forgiven:
                for position in held:
                    self.record(ev.RELEASE, position, None)
                continue
            note = self.note(f"its holder, process {seat % (1 << ev.PID_BITS)}, died")
            suspects = [at for at in held if self.state.entries[at].deaths >= ev.DEATHS_TO_GO_ALONE]
            for position in sorted(held, reverse=True):
                entry = self.state.entries[position]
                if entry.standing[0] != ev.HELD:
                    continue
                hold = claims[entry.standing[1]]
                deaths = min(entry.deaths + hold.counts_deaths, 255)
                fate = ev.FATE_ORPHANED, deaths
                if hold.max_attempts is not None and entry.attempts >= hold.max_attempts:
                    fate = ev.FATE_ORPHANED, max(deaths, ev.DEATHS_TO_GO_ALONE)
                    is_spent = entry.attempts >= hold.max_attempts + ev.EXTRA_ATTEMPTS
                    if len(held) == 1 or (is_spent and suspects == [position]):
                        fate = ev.FATE_DEAD, hold.holds_key
                self.record(ev.FAIL, position, note, fate)
            self.limit_dead_letters()

    def events_in_use(self) -> Iterable[int]:
        return chain(self.state.replacements.values(), *self.state.notes.values())


def _cut(text: str, limit: int) -> str:
    return text.encode(errors="replace")[:limit].decode(errors="ignore")

"""The back ends of a reader and of a replay, and settling what a reader has claimed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import Any, NoReturn

from stowq._backend.front.arguments import due_time, now
from stowq._backend.front.messages import ACK, Message, Outcome, Record
from stowq._errors import Closed, LeaseLost, NotFound
from stowq._native import Retry
from stowq._os.locks import run_unlocked
from stowq._os.waiting import Flag
from stowq.pure._backlog import floor_of
from stowq.pure._events import FAIL, FATE_DEAD, FATE_RETRY, HELD, RELEASE, Hold
from stowq.pure._groups import Group, Run, Selection
from stowq.pure._items import ItemCodec, refuse
from stowq.pure._journal import Page
from stowq.pure._store import Store

# The wall clock may be set while a reader sleeps towards a due time.
_LONGEST_SLEEP = 1.0


def left_out(feature: str) -> Callable[..., NoReturn]:
    """A method that raises `Unsupported`."""
    return lambda *args, **options: refuse(feature)


@dataclass(eq=False)
class ReaderBackend:
    """It refers to `_owner` to keep the queue open. Its lower half needs the store's lock held."""

    _owner: object
    store: Store
    codec: ItemCodec
    _group: Group
    _retry: Retry
    _holds_key: bool
    _number: int = field(default_factory=count(1).__next__)
    _closed: bool = False

    def __post_init__(self) -> None:
        self.ledger = self._group.ledger
        self._max_attempts = self._retry.attempts

    @property
    def closed(self) -> bool:
        return self._closed or self.store.closed

    def receive(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> "Claim":
        if linger:
            refuse("linger")
        store = self.store
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            with store.lock:
                self.begin()
                may_claim, takes_poison = store.groups.quarantine_rule()
                if may_claim:
                    hold = Hold(
                        store.seat, self._number, now(), self._max_attempts, self._holds_key,
                        True, False,
                    )  # fmt: skip
                    token = self.ledger.state.totals.next_token
                    selection = Selection(token, hold, max_items, max_bytes)
                    self._group.fill(selection, takes_poison)
                    if selection.runs:
                        return Claim(self, token, selection.runs)
                if store.options["_complete"] and self._is_drained():
                    raise Closed(f"the queue {store.path} is complete, and nothing is left")
                wait = min(_LONGEST_SLEEP, store.groups.quarantine_left())
                if deadline is not None and (wait := min(wait, deadline - monotonic())) <= 0:
                    return Claim(self, 0, [])
                if may_claim and (due := self._group.next_due()) is not None:
                    wait = min(wait, max(due - now(), 0) / 1e6)
                changed = store.changed = store.changed or Flag()
            changed.wait(wait)

    def ack(self, position: int) -> None:
        """Of a message that is settled already it does nothing."""
        with self.store.lock:
            self.begin()
            state = self.ledger.state
            if any(self.held([position], token) for token in self._tokens()):
                self.settle([position], ACK)
            elif position in state.entries or state.is_untouched(position):
                raise LeaseLost(f"this reader does not hold message {position}")

    def ack_up_to(self, position: int) -> None:
        with self.store.lock:
            self.begin()
            self.settle([at for at in self.ledger.held(self._tokens()) if at < position], ACK)

    def close(self) -> None:
        run_unlocked(self._close)

    def _close(self) -> None:
        with self.store.lock:
            if not self.closed:
                self._closed = True
                self.store.wake_readers()
                if not self._group.removed:
                    self.ledger.release_claims(self._tokens())

    poll = fileno = left_out("fileno")
    receive_async = close_async = check_asyncio = left_out("asyncio")

    # With the store's lock held

    def begin(self) -> None:
        """The start of each call."""
        if not self.store.is_sync_planned:
            self.store.plan_sync()
        if self._closed:
            raise Closed("the reader is closed")
        if self._group.removed:
            raise NotFound(f"the group {self.ledger.group!r} was removed")

    def held(self, positions: Sequence[int], token: int) -> list[int]:
        entries, standing = self.ledger.state.entries, (HELD, token, None)
        return [at for at in positions if at in entries and entries[at].standing == standing]

    def settle(self, positions: list[int], outcome: Outcome) -> None:
        """A release or a failure goes from the last message back to the first.

        Otherwise a key's first message would give back those behind it, with no outcome recorded.
        """
        with self.ledger:
            if outcome is ACK:
                positions.sort()
                if positions and positions[-1] - positions[0] < len(positions):
                    self.ledger.ack(positions[0], len(positions))
                else:
                    for position in positions:
                        self.ledger.ack(position, 1)
            elif outcome.kind == "release":
                due = outcome.due if outcome.due and outcome.due > now() else None
                for position in reversed(positions):
                    self.ledger.record(RELEASE, position, due)
            else:
                self._fail(positions, outcome)
        if self.store.changed:
            self.store.wake_readers()

    def _fail(self, positions: list[int], outcome: Outcome) -> None:
        ledger = self.ledger
        note = ledger.note(*outcome.error)
        for position in reversed(positions):
            wait = self._retry.wait_after(ledger.state.entries[position].attempts)
            fate: tuple[int, int] = FATE_DEAD, self._holds_key
            if outcome.kind == "nack" and wait is not None:
                fate = FATE_RETRY, outcome.due or due_time(wait) or now()
            elif outcome.kind == "nack":
                # The caller cannot tell that this was the last attempt, so as after any nack the
                # later messages of the key are given back.
                for follower in reversed(ledger.state.held_behind(position)):
                    ledger.record(RELEASE, follower, None)
            ledger.record(FAIL, position, note, fate)
        ledger.limit_dead_letters()

    def _is_drained(self) -> bool:
        state = self.store.groups.current_state(self.ledger.group)
        return floor_of(state, self.store.items) == self.store.items.end

    def _tokens(self) -> list[int]:
        claims = self.ledger.state.claims
        return [token for token, hold in claims.items() if hold.reader == self._number]


class Claim:
    """The messages that the ledger knows by one `token`."""

    __slots__ = ("_is_done", "_outcomes", "_reader", "_runs", "_token", "decoder", "positions")
    ignored_errors = (Closed, LeaseLost)  # After these the message has been given back already.

    def __init__(self, reader: ReaderBackend, token: int, runs: list[Run]) -> None:
        self.decoder = reader.codec
        self.positions: list[int] = []
        for first, _, _, records in runs:
            self.positions += (first,) if len(records) == 1 else range(first, first + len(records))
        self._reader = reader
        self._token = token
        self._runs = runs
        self._outcomes: dict[int, Outcome] = {}
        self._is_done = False

    def values(self) -> list[Any]:
        value = self.decoder.value
        return [
            value((time, record)) if record[0] else record[1:]
            for _, time, _, records in self._runs
            for record in records
        ]

    def first(self) -> Message[Any] | None:
        for position, time, attempt, records in self._runs:
            return Message(self, 0, position, attempt, (time, records[0]))
        return None

    def messages(self) -> list[Message[Any]]:
        indexes = count()
        return [
            Message(self, next(indexes), position, attempt, (time, record))
            for first, time, attempt, records in self._runs
            for position, record in enumerate(records, first)
        ]

    def is_settled(self, index: int | None) -> bool:
        outcomes = self._outcomes
        return self._is_done or index in outcomes or len(outcomes) == len(self.positions)

    def settle(self, index: int | None, outcome: Outcome) -> None:
        if index is None:
            return self._settle_rest(outcome)
        if outcome is ACK and self._outcomes.get(index) is ACK:
            return
        reader, position = self._reader, self.positions[index]
        with reader.store.lock:
            reader.begin()
            entry = reader.ledger.state.entries.get(position)
            if entry and entry.standing == (HELD, self._token, None):
                reader.settle([position], outcome)
            elif entry or outcome is not ACK:
                raise LeaseLost(f"message {position} is no longer held: it was given back")
            self._outcomes[index] = outcome

    def _settle_rest(self, outcome: Outcome) -> None:
        if not self.is_settled(None):
            with self._reader.store.lock:
                self._reader.begin()
                if held := self._reader.held(self.positions, self._token):
                    self._reader.settle(held, outcome)
                self._is_done = True

    extend = left_out("leases")
    settle_async = check_asyncio = left_out("asyncio")


@dataclass(eq=False)
class ReplayBackend:
    """It refers to `_owner` to keep the queue open. After `Corrupt` it goes on past the damage."""

    _owner: object
    _store: Store
    _codec: ItemCodec
    _position: int
    _page: Page | None = None
    _closed: bool = False

    @property
    def closed(self) -> bool:
        return self._closed or self._store.closed

    def next(self) -> Record[Any] | None:
        with self._store.lock:
            if self._closed:
                return None
            self._store.check_open()
            page = self._page = self._store.items.page(self._position, self._page)
            if page is None:
                return None
            position = max(self._position, page.first)
            self._position = page.end if page.damage else position + 1
        if page.damage:
            raise page.damage
        return Record(self._codec, position, (page.time, page.records[position - page.first]))

    def close(self) -> None:
        self._closed = True

    next_async = close_async = check_asyncio = left_out("asyncio")

"""What one reader holds: claiming messages, and settling them. Callers hold the store's lock."""

from collections.abc import Sequence
from itertools import count
from time import monotonic

from stowq._errors import Closed, NotFound
from stowq._native import Retry
from stowq.pure._delivery import Claim, Group, Run
from stowq.pure._events import FAIL, FATE_DEAD, FATE_RETRY, HELD, RELEASE, Hold
from stowq.pure._items import due_time
from stowq.pure._journal import now
from stowq.pure._store import Store

# The wall clock may be set while a reader sleeps towards a due time.
_LONGEST_SLEEP = 1.0
_reader_numbers = count(1)


class Holder:
    def __init__(
        self, queue: object, store: Store, group: Group, retry: Retry, holds_key: bool
    ) -> None:
        self.store = store
        self.ledger = group.ledger
        self.closed = False
        self._queue = queue  # A queue that nothing refers to closes.
        self._group = group
        self._retry = retry
        self._max_attempts = retry.attempts
        self._holds_key = holds_key
        self._number = next(_reader_numbers)

    def begin(self) -> None:
        """The start of each call."""
        if self.store.timer is None:
            self.store.start_timer()
        if self.closed:
            raise Closed("the reader is closed")
        if self._group.removed:
            raise NotFound(f"the group {self.ledger.group!r} was removed")

    def receive(
        self, max_items: int, max_bytes: int | None, timeout: float | None
    ) -> tuple[int, list[Run]]:
        """A new claim's token and messages. There are none if `timeout` passed."""
        store = self.store
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            self.begin()
            may_claim, takes_suspects = store.isolation.rule(store.groups.loaded.values())
            if may_claim:
                hold = Hold(
                    store.seat, self._number, now(), self._max_attempts, self._holds_key,
                    True, False,
                )  # fmt: skip
                claim = Claim(self.ledger.state.totals.next_token, hold, max_items, max_bytes)
                self._group.fill(claim, takes_suspects)
                if claim.runs:
                    return claim.token, claim.runs
            wait = min(_LONGEST_SLEEP, store.isolation.time_left())
            if deadline is not None and (wait := min(wait, deadline - monotonic())) <= 0:
                return 0, []
            if may_claim and (due := self._group.next_due()) is not None:
                wait = min(wait, (due - now()) / 1e6)
            store.sleepers += 1
            try:
                store.changed.wait(wait)
            finally:
                store.sleepers -= 1

    def tokens(self) -> list[int]:
        claims = self.ledger.state.claims
        return [token for token, hold in claims.items() if hold.reader == self._number]

    def held(self, positions: Sequence[int], token: int) -> list[int]:
        entries, standing = self.ledger.state.entries, (HELD, token, None)
        return [at for at in positions if at in entries and entries[at].standing == standing]

    def ack(self, positions: list[int]) -> None:
        """`positions` are sorted."""
        with self.ledger:
            if positions and positions[-1] - positions[0] < len(positions):
                self.ledger.ack(positions[0], len(positions))
            else:
                for position in positions:
                    self.ledger.ack(position, 1)
        if self.store.sleepers:
            self.store.changed.notify_all()

    # These two go from the back, or a key's first message would take the others along, unjudged.

    def release(self, positions: list[int], due: int | None) -> None:
        with self.ledger:
            for position in reversed(positions):
                self.ledger.record(RELEASE, position, due)
        self.store.changed.notify_all()

    def fail(
        self, positions: list[int], cause: tuple[str, str | None], due: int | None, fatal: bool
    ) -> None:
        ledger = self.ledger
        with ledger:
            note = ledger.note(*cause)
            for position in reversed(positions):
                wait = self._retry.wait_after(ledger.state.entries[position].attempts)
                fate: tuple[int, int] = FATE_DEAD, self._holds_key
                if not fatal and wait is not None:
                    fate = FATE_RETRY, due_time(wait) if due is None else due
                elif not fatal:
                    # A nack's caller cannot tell that this was the last attempt.
                    for follower in reversed(ledger.state.held_behind(position)):
                        ledger.record(RELEASE, follower, None)
                ledger.record(FAIL, position, note, fate)
            ledger.limit_dead_letters()
        self.store.changed.notify_all()

    def close(self) -> None:
        if not self.closed and not self.store.closed:
            self.closed = True
            if not self._group.removed:
                self.ledger.release_claims(self.tokens())
                self.store.changed.notify_all()

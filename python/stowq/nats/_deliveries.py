"""A message between its delivery and its settling, and each way in which that can end.

A note is written before the server is answered. After a crash in between, the message is delivered
again, and the note tells its next reader what was meant.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Literal, TypeAlias

from stowq._backend.front.arguments import now
from stowq._queue.poison import POISON_DEATHS
from stowq.nats._ledger import ACK, Ledger, nak
from stowq.nats._link import Headers
from stowq.nats._notes import Change, Detail, Entry, Failed, Note, State

Fate: TypeAlias = Literal["held", "acked", "settled", "lost"]

_NO_ENTRY = Entry()


class Delivery:
    __slots__ = (
        "attempt", "body", "entry", "failures", "fate", "headers", "kept_until", "lease_end",
        "ledger", "position", "reply", "seq", "shared", "silences", "since", "time", "unbegun",
    )  # fmt: skip

    def __init__(
        self, ledger: Ledger, reply: str, seq: int, time: int, headers: Headers, body: bytes
    ) -> None:
        self.ledger = ledger
        self.reply = reply
        self.seq = self.position = seq
        self.time = time
        self.headers = headers
        self.body = body
        self.entry = _NO_ENTRY
        self.attempt = 1
        self.silences = 0
        self.shared = False
        self.unbegun = False
        self.failures: tuple[Failed, ...] = ()
        self.fate: Fate = "held"
        self.kept_until = 0.0
        """By the monotonic clock, when the server may give it to another."""
        self.lease_end = inf
        self.since = 0
        """When a caller got it. 0 while it is only at hand."""

    @property
    def copy(self) -> int | None:
        return self.entry.note.copy if self.entry.note else None

    @property
    def is_settled(self) -> bool:
        return self.fate in ("acked", "settled")

    @property
    def is_poison(self) -> bool:
        return self.silences >= POISON_DEATHS

    def change(self, state: State, due: int = 0) -> Change:
        copy = 0 if state == "dead" and self.copy is None else self.copy
        unbegun = self.unbegun and state == "held"
        note = Note(
            state,
            self.ledger.generation,
            self.seq,
            self.time,
            due,
            self.attempt - unbegun,
            self.silences,
            self.reply if state == "waiting" else "",
            copy,
            0 if copy is None else len(self.body),
            self.shared and state == "held",
            unbegun,
        )
        detail = Detail(self.failures, None if copy is None else self.headers)
        return Change(self.position, self.entry.revision, note, detail)


async def record(
    ledger: Ledger, changes: Sequence[tuple[Delivery, State, int]]
) -> list[tuple[Delivery, int]]:
    """Write each delivery's note, and return those that are still ours, with their times."""
    written = []
    while changes:
        notes = [delivery.change(state, due) for delivery, state, due in changes]
        revisions = await ledger.notes.write(notes)
        beaten = []
        for change, note, revision in zip(changes, notes, revisions, strict=True):
            if revision:
                change[0].entry = Entry(revision, note.note, note.detail)
                written.append((change[0], change[2]))
            else:
                beaten.append(change)
        # A first delivery has not looked for a note, and there may be a spent one in its way.
        entries = await ledger.notes.read([delivery.position for delivery, _, _ in beaten])
        changes = []
        for change, entry in zip(beaten, entries, strict=True):
            delivery = change[0]
            if delivery.entry.note is None and _is_spent(ledger, delivery.position, entry.note):
                delivery.entry = Entry(entry.revision)
                changes.append(change)
            else:
                delivery.fate = "lost"
    return sorted(written, key=lambda each: each[0].position)


async def ack(ledger: Ledger, deliveries: Sequence[Delivery]) -> None:
    await ledger.answer([(each.reply, ACK) for each in deliveries])
    if noted := [each for each in deliveries if each.entry.note]:
        await ledger.notes.delete([(d.position, d.entry.revision, d.entry.note) for d in noted])


async def put_off(ledger: Ledger, deliveries: Sequence[tuple[Delivery, int]]) -> None:
    """Make each wait until its time. Its `attempt` is what it has spent."""
    if written := await record(ledger, [(each, "waiting", due) for each, due in deliveries]):
        # Once the server may have handed it on, a NAK would take it from its next holder.
        patience = min(each.kept_until for each, _ in written) - monotonic()
        if patience > 0:
            moment = now()
            await ledger.answer(
                [(each.reply, nak(due - moment)) for each, due in written], patience
            )


async def release(ledger: Ledger, deliveries: Sequence[Delivery], due: int = 0) -> None:
    for delivery in deliveries:
        delivery.attempt -= 1
    try:
        await put_off(ledger, [(each, due) for each in deliveries])
    finally:
        for delivery in deliveries:
            delivery.attempt += 1


async def bury(ledger: Ledger, deliveries: Sequence[Delivery]) -> None:
    if not deliveries:
        return
    await ledger.notes.write_copies([(d.position, 0, d.body) for d in deliveries if d.copy is None])
    written = await record(ledger, [(each, "dead", 0) for each in deliveries])
    await ledger.count(dead_lettered=len(written), discarded=len(written))
    await ledger.answer([(each.reply, ACK) for each, _ in written])
    await ledger.site.refresh_if_stale()
    await ledger.enforce_max_dead()


async def drop(ledger: Ledger, deliveries: Sequence[Delivery], *, for_room: bool = False) -> None:
    """For a limit. It is counted first, so that no loss is silent."""
    last = max((each.position for each in deliveries if for_room), default=0)
    await ledger.count(dropped=len(deliveries), discarded=len(deliveries), crowded_out=last)
    await ack(ledger, deliveries)


def _is_spent(ledger: Ledger, position: int, note: Note | None) -> bool:
    # A cancel that came after the delivery has lost, and learns so when its note is replaced.
    return note is None or not ledger.is_current(position, note) or note.state == "cancelled"

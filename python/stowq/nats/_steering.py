"""Changing the fate of single messages from outside a reader: cancel, and dead letters."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from stowq._backend.front.arguments import now
from stowq._errors import NotFound
from stowq._queue.codec import RAW
from stowq.nats import _wire
from stowq.nats._groups import Groups
from stowq.nats._ledger import ACK, Ledger
from stowq.nats._manifest import Manifest
from stowq.nats._notes import Change, Detail, Entry, Note
from stowq.nats._outgoing import Outgoing
from stowq.nats._writer import Writer

_PART = 500


async def cancel(groups: Groups, name: str, position: int) -> bool:
    ledger = await groups.get(name)
    while True:
        [entry] = await ledger.notes.read([position])
        note = entry.note
        if note is None or not ledger.is_current(position, note):
            done = await _cancel_undelivered(groups, ledger, position, entry.revision)
        elif note.state == "waiting":
            done = await _cancel_waiting(ledger, position, entry, note)
        else:
            return False
        if done is not None:
            return done


async def _cancel_waiting(ledger: Ledger, position: int, entry: Entry, note: Note) -> bool | None:
    # A retried dead letter that has yet to be delivered has nowhere to be acked.
    cancelled = replace(note, state="gone" if note.reply else "cancelled")
    if not (await ledger.notes.write([Change(position, entry.revision, cancelled)]))[0]:
        return None
    if note.reply:
        await ledger.count(discarded=1)
        await ledger.answer([(note.reply, ACK)])
    return True


async def _cancel_undelivered(
    groups: Groups, ledger: Ledger, position: int, over: int
) -> bool | None:
    site = ledger.site
    stored = position > (await ledger.standing()).cursor and await site.stream.get(position)
    if not stored or _wire.again(stored.headers):
        # A reader may just have found that it is not yet due.
        [entry] = await ledger.notes.read([position])
        return None if entry.revision != over else False
    await site.change(lambda manifest: groups.entry(manifest, ledger.name).mark_cancelled(position))
    note = Note("cancelled", ledger.generation, position)
    [revision] = await ledger.notes.write([Change(position, over, note)])
    if revision is None:
        return None
    if position > (await ledger.standing()).cursor:
        return True
    # It was delivered meanwhile. Its reader either honours the note, or finds it taken back.
    await ledger.notes.delete([(position, revision, note)])
    [entry] = await ledger.notes.read([position])
    return True if entry.note and entry.note.state == "gone" else None


async def dead_positions(ledger: Ledger | None, wanted: Collection[int] | None) -> list[list[int]]:
    """In parts of a size that can be held in memory."""
    dead = {position for position, _, _ in await ledger.dead()} if ledger else set()
    positions = sorted(dead if wanted is None else dead.intersection(wanted))
    return [positions[start : start + _PART] for start in range(0, len(positions), _PART)]


async def drop_dead(groups: Groups, name: str, wanted: Collection[int] | None) -> int:
    ledger, count = await groups.find(name), 0
    for part in await dead_positions(ledger, wanted):
        assert ledger is not None
        dead = await _still_dead(ledger, part)
        count += sum(await ledger.notes.delete([(at, e.revision, note) for at, e, note in dead]))
    return count


async def retry_dead(
    groups: Groups, writer: Writer, name: str, wanted: Collection[int] | None
) -> int:
    ledger, count = await groups.find(name), 0
    for part in await dead_positions(ledger, wanted):
        assert ledger is not None
        count += await _retry(ledger, writer, await _still_dead(ledger, part))
    return count


async def replace_dead(
    groups: Groups, writer: Writer, name: str, position: int, codec: str, body: bytes
) -> None:
    ledger = await groups.find(name)
    while ledger and (dead := await _still_dead(ledger, [position])):
        [(_, entry, note)] = dead
        headers = {k: v for k, v in (entry.detail.headers or {}).items() if k != _wire.CODEC}
        headers |= {} if codec == RAW else {_wire.CODEC: _wire.quoted(codec)}
        writer.check_size(Outgoing(body, dict(headers)))
        # A copy of its own, so that the body and its codec change in one step.
        copy = secrets.randbits(48) + 1
        await ledger.notes.write_copies([(position, copy, body)])
        mended = replace(note, copy=copy, size=len(body))
        detail = Detail(entry.detail.failures, headers)
        [revision] = await ledger.notes.write([Change(position, entry.revision, mended, detail)])
        await ledger.notes.erase_copies([(position, note.copy or 0 if revision else copy)])
        if revision:
            await _retry(ledger, writer, [(position, Entry(revision, mended, detail), mended)])
            return
    raise NotFound(f"{groups.site.address} has no dead letter at position {position} in {name!r}")


async def _still_dead(ledger: Ledger, positions: Sequence[int]) -> list[tuple[int, Entry, Note]]:
    entries = zip(positions, await ledger.notes.read(positions), strict=True)
    return [
        (at, each, each.note) for at, each in entries if each.note and each.note.state == "dead"
    ]


async def _retry(ledger: Ledger, writer: Writer, dead: Sequence[tuple[int, Entry, Note]]) -> int:
    """A stand-in goes to the stream's end. It names the note's revision, and so counts once."""
    site = ledger.site
    marks = [f"{ledger.id} {position} {entry.revision}" for position, entry, _ in dead]
    stand_ins = [Outgoing(b"", {_wire.AGAIN: mark}) for mark in marks]

    def count(manifest: Manifest) -> None:
        manifest.retried += len(stand_ins)

    await site.change(count)
    await writer.send(stand_ins)
    changes = [
        Change(
            position,
            entry.revision,
            Note(
                "waiting",
                ledger.generation,
                each.position,
                note.time,
                now(),
                copy=note.copy,
                size=note.size,
            ),
            Detail((), entry.detail.headers),
        )
        for (position, entry, note), each in zip(dead, stand_ins, strict=True)
    ]
    await ledger.notes.write(changes)
    return len(changes)

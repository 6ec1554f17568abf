"""Changing single messages from outside a reader: cancelling, and retrying dead letters."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable
from time import monotonic

from msgspec.structs import replace

from stowq._backend.front.arguments import now
from stowq._errors import NotFound, Unsupported
from stowq._os.waiting import Backoff
from stowq._queue.codec import RAW
from stowq.nats._queue import wire
from stowq.nats._queue.groups import Groups
from stowq.nats._queue.ledger import Detail, Ledger, Metadata, MetadataEntry
from stowq.nats._queue.session import Session
from stowq.nats._queue.storage import Manifest
from stowq.nats._queue.wire import Outgoing

_PART = 500


async def cancel(session: Session, group: str, position: int) -> bool:
    return await _settle_waiting(session.groups, await session.groups.get(group), position, False)


async def expire(session: Session, positions: Iterable[int], group: str = "default") -> int:
    """Settle and count those that are past their expiry, unless another handle holds them."""
    wanted, ledger = set(positions), await session.groups.get(group)
    held = await session.expire_held(group, wanted)
    waiting = sum([await _settle_waiting(session.groups, ledger, at, True) for at in wanted])
    await ledger.count(expired=waiting)
    return held + waiting


async def _settle_waiting(groups: Groups, ledger: Ledger, position: int, expired: bool) -> bool:
    """It starts again whenever a reader has come in between."""
    backoff, deadline = Backoff(0.002, 0.1), monotonic() + ledger.storage.ack_wait
    while True:
        [entry] = await ledger.metadata.read([position])
        if (meta := ledger.current(entry)) is None:
            if (done := await _cancel_undelivered(groups, ledger, entry, expired)) is not None:
                return done
            if monotonic() > deadline:  # That reader has died.
                return False
            await asyncio.sleep(backoff.next())
            continue
        if meta.state != "waiting" or not _may_settle(ledger, meta.expires, expired):
            return False
        # A retried dead letter that has yet to be delivered has nowhere to be acked.
        cancelled = replace(meta, state="gone" if meta.reply else "cancelled")
        if all(await ledger.metadata.write([MetadataEntry(position, entry.revision, cancelled)])):
            if meta.reply:
                await ledger.count(discarded=1)
                await ledger.ack([meta.reply])
            return True


def _may_settle(ledger: Ledger, expires: int, as_expired: bool) -> bool:
    """An expired message cannot be cancelled, unless it is a job, which waits for its outcome."""
    is_expired = 0 < expires <= now()
    return is_expired if as_expired else ledger.storage.holds_jobs or not is_expired


async def _cancel_undelivered(
    groups: Groups, ledger: Ledger, entry: MetadataEntry, expired: bool
) -> bool | None:
    """None if a reader has come in between."""
    storage, position, over = ledger.storage, entry.position, entry.revision
    priority = await storage.lane_of(position)
    cursor, _, floor = await ledger.lane_state(priority)
    stored = await storage.stream.get(position) if position >= floor else None
    if stored and position <= cursor and wire.is_early(stored.headers):
        return None  # A reader is about to find that it is not yet due.
    if not stored or position <= cursor or wire.redrive(stored.headers):
        # A reader may just have found that it is not yet due.
        [entry] = await ledger.metadata.read([position])
        return None if entry.revision != over else False
    if not _may_settle(ledger, wire.expires(stored.headers), expired):
        return False
    await storage.change(lambda it: groups.entry(it, ledger.name).mark_cancelled(position))
    meta = Metadata("cancelled", ledger.generation, position, priority=priority)
    [revision] = await ledger.metadata.write([MetadataEntry(position, over, meta)])
    if revision is None:
        return None
    if position > (await ledger.lane_state(priority)).cursor:
        return True
    # It was delivered meanwhile. Its reader either honours the metadata, or finds it taken back.
    await ledger.metadata.delete([MetadataEntry(position, revision, meta)])
    [entry] = await ledger.metadata.read([position])
    return True if entry.state == "gone" else None


async def drop_dead(session: Session, group: str, positions: set[int] | None) -> int:
    parts = _dead_in_parts(session, group, positions)
    return sum([await ledger.metadata.delete(dead) async for ledger, dead in parts])


async def retry_dead(session: Session, group: str, positions: set[int] | None) -> int:
    await _check_not_completed(session, "retry_dead")
    parts = _dead_in_parts(session, group, positions)
    return sum([await _retry(session, ledger, dead) async for ledger, dead in parts])


async def replace_dead(
    session: Session, group: str, position: int, codec: str, body: bytes
) -> None:
    await _check_not_completed(session, "replace_dead")
    ledger = await session.groups.find(group)
    while ledger:
        [entry] = await ledger.metadata.read([position])
        if entry.meta is None or entry.state != "dead":
            break
        headers = {k: v for k, v in (entry.detail.headers or {}).items() if k != wire.CODEC}
        headers |= {} if codec == RAW else {wire.CODEC: wire.quoted(codec)}
        session.writer.check_size(Outgoing(body, dict(headers)))
        # A copy of its own, so that the body and its codec change in one step.
        copy = secrets.randbits(48) + 1
        await ledger.metadata.write_copies([(position, copy, body)])
        meta = replace(entry.meta, copy=copy, size=len(body))
        replaced = entry._replace(meta=meta, detail=Detail(entry.detail.failures, headers))
        [revision] = await ledger.metadata.write([replaced])
        await ledger.metadata.erase_copies([entry if revision else replaced])
        if revision:
            await _retry(session, ledger, [replaced._replace(revision=revision)])
            return
    address = session.storage.address
    raise NotFound(f"{address} has no dead letter at position {position} in {group!r}")


async def _check_not_completed(session: Session, call: str) -> None:
    if await session.storage.is_completed():
        raise Unsupported(
            f"on NATS {call} writes to the queue, and {session.storage.address} is complete: "
            "call reopen() first"
        )


async def _dead_in_parts(
    session: Session, group: str, wanted: set[int] | None
) -> AsyncIterator[tuple[Ledger, list[MetadataEntry]]]:
    """In parts of a size that can be held in memory."""
    if ledger := await session.groups.find(group):
        dead = {each.position for each in await ledger.dead()}
        positions = sorted(dead if wanted is None else dead & wanted)
        for start in range(0, len(positions), _PART):
            entries = await ledger.metadata.read(positions[start : start + _PART])
            yield ledger, [each for each in entries if each.state == "dead"]


async def _retry(session: Session, ledger: Ledger, dead: list[MetadataEntry]) -> int:
    """Put an empty placeholder for each at the stream's end, which a reader swaps for the copy.

    It names the metadata's revision, so of two retries at once only one is delivered.
    """
    marks = [f"{ledger.id} {each.position} {each.revision}" for each in dead]
    placeholders = [Outgoing(b"", {wire.REDRIVE: mark}) for mark in marks]
    for placeholder, letter in zip(placeholders, dead, strict=True):
        if letter.meta and letter.meta.priority:
            placeholder.headers[wire.PRIORITY] = str(letter.meta.priority)

    def count(manifest: Manifest) -> None:
        manifest.retried += len(placeholders)

    await session.storage.change(count)
    await session.writer.send(placeholders)
    changes = []
    for (position, over, meta, detail), each in zip(dead, placeholders, strict=True):
        assert meta
        ready = Metadata("waiting", ledger.generation, each.position, meta.time, now())
        ready = replace(ready, copy=meta.copy, size=meta.size, priority=meta.priority)
        changes.append(MetadataEntry(position, over, ready, Detail((), detail.headers)))
    await ledger.metadata.write(changes)
    return len(changes)

"""Changing single messages from outside a reader: cancelling, and retrying dead letters."""

import secrets
from collections.abc import AsyncIterator

from msgspec.structs import replace

from stowq._backend.front.arguments import now
from stowq._errors import NotFound
from stowq._queue.codec import RAW
from stowq.nats._queue import wire
from stowq.nats._queue.groups import Groups
from stowq.nats._queue.ledger import Detail, Ledger, Metadata, MetadataEntry
from stowq.nats._queue.session import Session
from stowq.nats._queue.storage import Manifest
from stowq.nats._queue.wire import Outgoing

_PART = 500


async def cancel(session: Session, group: str, position: int) -> bool:
    """It starts again whenever a reader has come in between."""
    ledger = await session.groups.get(group)
    while True:
        [entry] = await ledger.metadata.read([position])
        if (meta := ledger.current(entry)) is None:
            if (done := await _cancel_undelivered(session.groups, ledger, entry)) is not None:
                return done
            continue
        if meta.state != "waiting":
            return False
        # A retried dead letter that has yet to be delivered has nowhere to be acked.
        cancelled = replace(meta, state="gone" if meta.reply else "cancelled")
        if all(await ledger.metadata.write([MetadataEntry(position, entry.revision, cancelled)])):
            if meta.reply:
                await ledger.count(discarded=1)
                await ledger.ack([meta.reply])
            return True


async def _cancel_undelivered(groups: Groups, ledger: Ledger, entry: MetadataEntry) -> bool | None:
    """None if a reader has come in between."""
    storage, position, over = ledger.storage, entry.position, entry.revision
    is_undelivered = position > (await ledger.consumer_state()).cursor
    stored = is_undelivered and await storage.stream.get(position)
    if not stored or wire.redrive(stored.headers):
        # A reader may just have found that it is not yet due.
        [entry] = await ledger.metadata.read([position])
        return None if entry.revision != over else False
    await storage.change(lambda it: groups.entry(it, ledger.name).mark_cancelled(position))
    meta = Metadata("cancelled", ledger.generation, position)
    [revision] = await ledger.metadata.write([MetadataEntry(position, over, meta)])
    if revision is None:
        return None
    if position > (await ledger.consumer_state()).cursor:
        return True
    # It was delivered meanwhile. Its reader either honours the metadata, or finds it taken back.
    await ledger.metadata.delete([MetadataEntry(position, revision, meta)])
    [entry] = await ledger.metadata.read([position])
    return True if entry.state == "gone" else None


async def drop_dead(session: Session, group: str, positions: set[int] | None) -> int:
    parts = _dead_in_parts(session, group, positions)
    return sum([await ledger.metadata.delete(dead) async for ledger, dead in parts])


async def retry_dead(session: Session, group: str, positions: set[int] | None) -> int:
    parts = _dead_in_parts(session, group, positions)
    return sum([await _retry(session, ledger, dead) async for ledger, dead in parts])


async def replace_dead(
    session: Session, group: str, position: int, codec: str, body: bytes
) -> None:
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

    def count(manifest: Manifest) -> None:
        manifest.retried += len(placeholders)

    await session.storage.change(count)
    await session.writer.send(placeholders)
    changes = []
    for (position, over, meta, detail), each in zip(dead, placeholders, strict=True):
        assert meta
        ready = Metadata("waiting", ledger.generation, each.position, meta.time, now())
        ready = replace(ready, copy=meta.copy, size=meta.size)
        changes.append(MetadataEntry(position, over, ready, Detail((), detail.headers)))
    await ledger.metadata.write(changes)
    return len(changes)

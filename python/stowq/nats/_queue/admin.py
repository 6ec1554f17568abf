"""Changing single messages from outside a reader: cancelling, and retrying dead letters."""

import secrets
from collections.abc import AsyncIterator, Collection, Sequence

from msgspec.structs import replace

from stowq._backend.front.arguments import now
from stowq._errors import NotFound
from stowq._queue.codec import RAW
from stowq.nats._queue import wire
from stowq.nats._queue.groups import Groups
from stowq.nats._queue.ledger import ACK, Change, Detail, Ledger, Metadata, MetadataEntry
from stowq.nats._queue.storage import Manifest
from stowq.nats._queue.wire import Outgoing
from stowq.nats._queue.writer import Writer

_Dead = list[tuple[int, MetadataEntry, Metadata]]

_PART = 500


async def cancel(groups: Groups, name: str, position: int) -> bool:
    """The two ways below return None when a reader has come in between, and it starts again."""
    ledger = await groups.get(name)
    while True:
        [entry] = await ledger.metadata.read([position])
        meta = entry.meta
        if meta is None or not ledger.is_current(position, meta):
            done = await _cancel_undelivered(groups, ledger, position, entry.revision)
        elif meta.state == "waiting":
            done = await _cancel_waiting(ledger, position, entry, meta)
        else:
            return False
        if done is not None:
            return done


async def _cancel_waiting(
    ledger: Ledger, position: int, entry: MetadataEntry, meta: Metadata
) -> bool | None:
    # A retried dead letter that has yet to be delivered has nowhere to be acked.
    cancelled = replace(meta, state="gone" if meta.reply else "cancelled")
    if not (await ledger.metadata.write([Change(position, entry.revision, cancelled)]))[0]:
        return None
    if meta.reply:
        await ledger.count(discarded=1)
        await ledger.answer([(meta.reply, ACK)])
    return True


async def _cancel_undelivered(
    groups: Groups, ledger: Ledger, position: int, over: int
) -> bool | None:
    storage = ledger.storage
    is_undelivered = position > (await ledger.consumer_state()).cursor
    stored = is_undelivered and await storage.stream.get(position)
    if not stored or wire.redrive(stored.headers):
        # A reader may just have found that it is not yet due.
        [entry] = await ledger.metadata.read([position])
        return None if entry.revision != over else False
    await storage.change(
        lambda manifest: groups.entry(manifest, ledger.name).mark_cancelled(position)
    )
    meta = Metadata("cancelled", ledger.generation, position)
    [revision] = await ledger.metadata.write([Change(position, over, meta)])
    if revision is None:
        return None
    if position > (await ledger.consumer_state()).cursor:
        return True
    # It was delivered meanwhile. Its reader either honours the metadata, or finds it taken back.
    await ledger.metadata.delete([(position, revision, meta)])
    [entry] = await ledger.metadata.read([position])
    return True if entry.meta and entry.meta.state == "gone" else None


async def drop_dead(groups: Groups, name: str, wanted: Collection[int] | None) -> int:
    count = 0
    async for ledger, dead in _dead_in_parts(groups, name, wanted):
        count += sum(await ledger.metadata.delete([(at, e.revision, meta) for at, e, meta in dead]))
    return count


async def retry_dead(
    groups: Groups, writer: Writer, name: str, wanted: Collection[int] | None
) -> int:
    parts = _dead_in_parts(groups, name, wanted)
    return sum([await _retry(ledger, writer, dead) async for ledger, dead in parts])


async def replace_dead(
    groups: Groups, writer: Writer, name: str, position: int, codec: str, body: bytes
) -> None:
    ledger = await groups.find(name)
    while ledger and (dead := await _still_dead(ledger, [position])):
        [(_, entry, meta)] = dead
        headers = {k: v for k, v in (entry.detail.headers or {}).items() if k != wire.CODEC}
        headers |= {} if codec == RAW else {wire.CODEC: wire.quoted(codec)}
        writer.check_size(Outgoing(body, dict(headers)))
        # A copy of its own, so that the body and its codec change in one step.
        copy = secrets.randbits(48) + 1
        await ledger.metadata.write_copies([(position, copy, body)])
        replaced = replace(meta, copy=copy, size=len(body))
        detail = Detail(entry.detail.failures, headers)
        change = Change(position, entry.revision, replaced, detail)
        [revision] = await ledger.metadata.write([change])
        await ledger.metadata.erase_copies([(position, meta.copy or 0 if revision else copy)])
        if revision:
            entry = MetadataEntry(revision, replaced, detail)
            await _retry(ledger, writer, [(position, entry, replaced)])
            return
    raise NotFound(
        f"{groups.storage.address} has no dead letter at position {position} in {name!r}"
    )


async def _dead_in_parts(
    groups: Groups, name: str, wanted: Collection[int] | None
) -> AsyncIterator[tuple[Ledger, _Dead]]:
    """In parts of a size that can be held in memory."""
    if ledger := await groups.find(name):
        dead = {position for position, _, _ in await ledger.dead()}
        positions = sorted(dead if wanted is None else dead.intersection(wanted))
        for start in range(0, len(positions), _PART):
            yield ledger, await _still_dead(ledger, positions[start : start + _PART])


async def _still_dead(ledger: Ledger, positions: Sequence[int]) -> _Dead:
    entries = zip(positions, await ledger.metadata.read(positions), strict=True)
    return [
        (at, each, each.meta) for at, each in entries if each.meta and each.meta.state == "dead"
    ]


async def _retry(ledger: Ledger, writer: Writer, dead: _Dead) -> int:
    """Put an empty placeholder for each at the stream's end, which a reader swaps for the copy.

    It names the metadata's revision, so of two retries at once only one is delivered.
    """
    storage = ledger.storage
    marks = [f"{ledger.id} {position} {entry.revision}" for position, entry, _ in dead]
    placeholders = [Outgoing(b"", {wire.REDRIVE: mark}) for mark in marks]

    def count(manifest: Manifest) -> None:
        manifest.retried += len(placeholders)

    await storage.change(count)
    await writer.send(placeholders)
    changes = []
    for (position, entry, meta), each in zip(dead, placeholders, strict=True):
        ready = Metadata("waiting", ledger.generation, each.position, meta.time, now())
        ready = replace(ready, copy=meta.copy, size=meta.size)
        changes.append(Change(position, entry.revision, ready, Detail((), entry.detail.headers)))
    await ledger.metadata.write(changes)
    return len(changes)

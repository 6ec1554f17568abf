"""Looking at a queue and its groups without changing them."""

import heapq
from collections.abc import Callable, Sequence

import msgspec
from nats.aio.msg import Msg

from stowq._backend.front.arguments import now, to_datetime
from stowq._os.waiting import Flag
from stowq._reports import Failure, Holding, Progress, Stats
from stowq.nats._client.stream import Stored
from stowq.nats._queue import wire
from stowq.nats._queue.groups import Groups, GroupStats
from stowq.nats._queue.holds import Listed
from stowq.nats._queue.ledger import Counters, Failed, Ledger, MetadataEntry
from stowq.nats._queue.session import Session
from stowq.nats._queue.storage import Storage

# A dead reader never answers, so answers are collected for at most this long.
_HOLDERS_WAIT = 0.25


def failures(failed: Sequence[Failed]) -> list[Failure]:
    return [Failure(to_datetime(time), error, traceback) for time, error, traceback in failed]


def found(stored: Stored | None) -> Stored | None:
    """None for a placeholder, which is no message."""
    return None if stored is None or wire.redrive(stored.headers) else stored


async def stats(session: Session, group: str) -> Stats:
    await session.storage.refresh_if_stale()
    await session.collector.expire()
    storage, counts = session.storage, await session.groups.stats_of(group)
    ledger = counts.ledger
    counters = await ledger.counters() if ledger else Counters()
    waits = list(counts.waiting.values())
    untouched = await session.groups.untouched(counts, 1)
    if untouched and (stored := await storage.stream.get(untouched[0])):
        waits.append(stored.time)
    return Stats(
        ready=counts.ready,
        delayed=len(counts.delayed),
        in_flight=counts.in_flight,
        dead=counts.dead,
        dropped=counters.dropped + storage.manifest.dropped,
        oldest_age=max(now() - min(waits), 0) / 1e6 if waits else None,
        disk_bytes=counts.span.size + counts.dead_bytes,
        paused=bool(ledger and ledger.group and ledger.group.paused),
        enqueued=max(counts.span.end - 1 - storage.manifest.retried, 0),
        acked=max(ledger.passed(counts.consumer) - counters.discarded, 0) if ledger else 0,
        dead_lettered=counters.dead_lettered,
        torn_tails=0,
        expired=counters.expired + (0 if storage.holds_jobs else len(counts.expired)),
        floor=_floor(counts, untouched),
        next=min([*untouched, *counts.unstarted], default=counts.span.end),
        tip=counts.span.end,
    )


async def dead_letters(
    groups: Groups, name: str, start: int, limit: int
) -> list[tuple[Stored, MetadataEntry]]:
    ledger, letters = await groups.find(name), list[tuple[Stored, MetadataEntry]]()
    while ledger and not letters:
        positions = heapq.nsmallest(limit, (at for at, *_ in await ledger.dead() if at >= start))
        if not positions:
            break
        letters = [(each, e) for each, e in await _copies(ledger, positions) if e.state == "dead"]
        start = positions[-1] + 1
    return letters


async def records(groups: Groups, ledgers: list[Ledger], positions: list[int]) -> list[Stored]:
    """A group's own copy goes before the stream's, which may be purged or since replaced."""
    copies = {each.seq: each for ledger in ledgers for each, _ in await _copies(ledger, positions)}
    rest = [at for at in positions if at not in copies and at > 0]
    stored = await groups.storage.stream.find([{"seq": at} for at in rest])
    copies |= {each.seq: each for each in map(found, stored) if each}
    return [copies[at] for at in positions if at in copies]


async def record(groups: Groups, position: int, name: str | None) -> Stored | None:
    if name is not None and (ledger := await groups.find(name)):
        return next(iter(await records(groups, [ledger], [position])), None)
    if stored := found(await groups.storage.stream.get(position)):
        return stored
    return next(iter(await records(groups, await groups.all(), [position])), None)


async def pending(groups: Groups, name: str, state: str, start: int, limit: int) -> list[Stored]:
    counts = await groups.stats_of(name)
    if state == "ready":
        among = [*counts.waiting, *await groups.untouched(counts, limit, start)]
    else:
        among = list(counts.expired if state == "expired" else counts.delayed)
    positions = heapq.nsmallest(limit, (at for at in among if at >= start))
    return await records(groups, [counts.ledger] if counts.ledger else [], positions)


async def backlog(session: Session, group: str = "default") -> tuple[int, int]:
    counts = await session.groups.stats_of(group)
    return _floor(counts, await session.groups.untouched(counts, 1)), counts.unsettled


def _floor(counts: GroupStats, untouched: list[int]) -> int:
    lowest = [*counts.delayed, *counts.waiting, *untouched, counts.span.end]
    if counts.in_flight or counts.abandoned:
        lowest.append(counts.consumer.floor)
    return min(lowest)


async def progress(session: Session, position: int, group: str = "default") -> Progress | None:
    storage, groups, ledger = session.storage, session.groups, await session.groups.find(group)
    unread = (0, 0, storage.manifest.unclaimed)
    priority = await _lane_of(groups, ledger, position) if storage.manifest.priorities else 0
    cursor, unacked, floor = await ledger.lane_state(priority) if ledger else unread
    [entry] = await ledger.metadata.read([position]) if ledger else [MetadataEntry(position)]
    if ledger and (meta := ledger.current(entry)):
        failed = failures(entry.detail.failures)
        if meta.state == "dead":
            return Progress("dead", meta.attempts, None, failed)
        if meta.state in ("cancelled", "gone") or meta.seq < floor:
            return Progress("settled", 0, None, [])
        if meta.state == "held":
            return Progress("held", meta.attempts, None, failed)
        return _waiting(storage, meta.due, meta.expires, meta.attempts, failed)
    if position < max(floor, storage.manifest.floor):
        return Progress("settled", 0, None, []) if position > 0 else None
    stored = found(await storage.stream.get(position))
    # One that is not yet due is held by nobody, though a reader may be looking at it.
    if ledger and position <= cursor and not (stored and wire.is_early(stored.headers)):
        if unacked == cursor + 1 - floor or await _may_be_held(groups, ledger, position, priority):
            return Progress("held", 1, None, [])
        if await ledger.metadata.read([position]) != [entry]:  # it has failed meanwhile
            return await progress(session, position, group)
        return Progress("settled", 0, None, [])
    if stored:
        return _waiting(storage, wire.due(stored.headers), wire.expires(stored.headers), 0, [])
    return None


async def _lane_of(groups: Groups, ledger: Ledger | None, position: int) -> int:
    """A dead letter's message may have been purged, and then only its metadata says."""
    [entry] = await ledger.metadata.read([position]) if ledger else [MetadataEntry(position)]
    return entry.meta.priority if entry.meta else await groups.storage.lane_of(position)


async def holdings(session: Session, limit: int, group: str = "default") -> list[Holding]:
    counts = await session.groups.stats_of(group)
    if counts.ledger is None or not counts.in_flight:
        return []
    held = await _ask_holders(counts.ledger, b"*", lambda held: len(held) >= counts.in_flight)
    return heapq.nsmallest(limit, held, key=lambda holding: holding.position)


def _waiting(
    storage: Storage, due: int, expires: int, attempts: int, failed: list[Failure]
) -> Progress:
    if 0 < expires <= now() and not storage.holds_jobs:
        return Progress("settled", 0, None, [])
    if due > now():
        return Progress("delayed", attempts, to_datetime(due), failed)
    return Progress("ready", attempts, None, failed)


async def _may_be_held(groups: Groups, ledger: Ledger, position: int, priority: int) -> bool:
    """The server says how many acks it awaits, not which, so False needs all of them listed.

    One that is on its way to a reader, or whose holder is slow or dead, is in no holder's list.
    """
    counts = await groups.stats_of(ledger.name)
    cursor, unacked, floor = counts.consumer.lane(priority)
    in_flight = unacked - sum(each == priority for each in counts.returned.values())
    if position < floor or in_flight <= 0:
        return False

    def positions(held: Sequence[Holding]) -> set[int]:
        return {each.position for each in held if each.position <= cursor}

    def decided(held: Sequence[Holding]) -> bool:
        return position in (listed := positions(held)) or len(listed) >= in_flight

    question = b"%d" % priority if counts.consumer.lanes else b"*"
    if counts.abandoned or not decided(held := await _ask_holders(ledger, question, decided)):
        return True
    return position in positions(held)


async def _ask_holders(
    ledger: Ledger, question: bytes, is_enough: Callable[[Sequence[Holding]], bool]
) -> list[Holding]:
    connection, held, enough = ledger.storage.connection, list[Holding](), Flag()

    async def collect(answer: Msg) -> None:
        if answer.data:
            pid, listed = msgspec.json.decode(answer.data, type=Listed)
            held.extend(Holding(at, 1, n, pid, pid, to_datetime(since)) for at, n, since in listed)
        if not answer.data or is_enough(held):
            enough.set()

    await connection.subscribe(inbox := connection.new_inbox(), collect)
    try:
        await connection.send(ledger.holders_subject, question, inbox)
        await enough.wait_async(_HOLDERS_WAIT)
    finally:
        await connection.unsubscribe(inbox, collect)
    return held


async def _copies(ledger: Ledger, positions: Sequence[int]) -> list[tuple[Stored, MetadataEntry]]:
    """Each message that the group has a copy of, as the stream would give it, and its entry."""
    entries = await ledger.metadata.read(positions)
    copies = await ledger.metadata.read_copies(entries)
    return [
        (Stored(each.position, "", each.detail.headers or {}, copy.body, each.meta.time), each)
        for each in entries
        if each.meta and (copy := copies.get(each.position))
    ]

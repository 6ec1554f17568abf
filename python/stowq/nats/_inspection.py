"""Looking at a queue and its groups without changing them."""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import msgspec
from nats.aio.msg import Msg

from stowq._backend.front.arguments import now, to_datetime
from stowq._errors import LeaseLost
from stowq._reports import Failure, Holding, Progress, Stats
from stowq.nats import _wire
from stowq.nats._census import Census
from stowq.nats._groups import Groups
from stowq.nats._holds import Listed
from stowq.nats._ledger import Ledger, Tally
from stowq.nats._link import Headers
from stowq.nats._notes import Entry, Failed
from stowq.nats._site import Site
from stowq.nats._stream import Stored

# A dead reader never answers, so answers are collected for at most this long.
_ROLL_CALL = 0.25


class Found(NamedTuple):
    position: int
    headers: Headers
    body: bytes
    time: int


def failures(failed: Sequence[Failed]) -> list[Failure]:
    return [Failure(to_datetime(time), error, traceback) for time, error, traceback in failed]


def found(stored: Stored | None) -> Found | None:
    """None for a stand-in, which is no message."""
    if stored is None or _wire.again(stored.headers):
        return None
    return Found(stored.seq, stored.headers, stored.body, stored.time)


async def census(groups: Groups, name: str) -> tuple[Ledger | None, Census]:
    while True:
        ledger = await groups.find(name)
        try:
            return ledger, await groups.census(ledger)
        except LeaseLost:
            continue  # a seek came in between


async def stats(groups: Groups, name: str) -> Stats:
    site, (ledger, counted) = groups.site, await census(groups, name)
    tally = await ledger.tally() if ledger else Tally()
    waits = list(counted.waiting.values())
    if stored := await site.stream.get(next(counted.untouched(), 0)):
        waits.append(stored.time)
    return Stats(
        ready=counted.ready,
        delayed=len(counted.delayed),
        in_flight=counted.in_flight,
        dead=counted.dead,
        dropped=tally.dropped + site.manifest.dropped,
        oldest_age=max(now() - min(waits), 0) / 1e6 if waits else None,
        disk_bytes=counted.span.size + counted.dead_bytes,
        paused=bool(ledger and ledger.group and ledger.group.paused),
        enqueued=max(counted.span.end - 1 - site.manifest.retried, 0),
        acked=max(ledger.passed(counted.standing) - tally.discarded, 0) if ledger else 0,
        dead_lettered=tally.dead_lettered,
        torn_tails=0,
    )


async def dead_letters(
    groups: Groups, name: str, start: int, limit: int
) -> list[tuple[Found, Entry]]:
    ledger, letters = await groups.find(name), list[tuple[Found, Entry]]()
    while ledger and not letters:
        positions = heapq.nsmallest(limit, (at for at, _, _ in await ledger.dead() if at >= start))
        if not positions:
            break
        copies = await _copies(ledger, positions)
        letters = [(each, e) for each, e in copies if e.note and e.note.state == "dead"]
        start = positions[-1] + 1
    return letters


async def records(
    groups: Groups, ledgers: Sequence[Ledger], positions: Sequence[int]
) -> list[Found]:
    """A group's own copy goes before the stream's, which may be purged or since mended."""
    copies = {
        each.position: each for ledger in ledgers for each, _ in await _copies(ledger, positions)
    }
    rest = [at for at in positions if at not in copies and at > 0]
    for stored in await groups.site.stream.find([{"seq": at} for at in rest]):
        if record := found(stored):
            copies[record.position] = record
    return [copies[at] for at in positions if at in copies]


async def record(groups: Groups, position: int, name: str | None) -> Found | None:
    if name is not None and (ledger := await groups.find(name)):
        return next(iter(await records(groups, [ledger], [position])), None)
    if stored := found(await groups.site.stream.get(position)):
        return stored
    return next(iter(await records(groups, await groups.all(), [position])), None)


async def pending(groups: Groups, name: str, state: str, start: int, limit: int) -> list[Found]:
    ledger, counted = await census(groups, name)
    if state == "ready":
        positions = list(islice(counted.ready_positions(start), limit))
    else:
        positions = heapq.nsmallest(limit, (at for at in counted.delayed if at >= start))
    return await records(groups, [ledger] if ledger else [], positions)


async def backlog(groups: Groups, name: str) -> tuple[int, int]:
    _, counted = await census(groups, name)
    lowest = [*counted.delayed, next(counted.ready_positions(), counted.span.end)]
    if counted.in_flight or counted.abandoned:
        lowest.append(counted.standing.floor)
    return min(lowest), counted.unsettled


async def progress(groups: Groups, name: str, position: int) -> Progress | None:
    site, ledger = groups.site, await groups.find(name)
    cursor, unacked, floor = await ledger.standing() if ledger else (0, 0, site.manifest.unclaimed)
    [entry] = await ledger.notes.read([position]) if ledger else [Entry()]
    if ledger and (note := entry.note) and ledger.is_current(position, note):
        failed = failures(entry.detail.failures)
        if note.state == "dead":
            return Progress("dead", note.attempts, None, failed)
        if note.state in ("cancelled", "gone") or note.seq < floor:
            return Progress("settled", 0, None, [])
        if note.state == "held":
            return Progress("held", note.attempts, None, failed)
        return _waiting(note.due, note.attempts, failed)
    if position < max(floor, 1):
        return Progress("settled", 0, None, []) if position > 0 else None
    if ledger and position <= cursor:
        if unacked == cursor + 1 - floor or await _may_be_held(groups, ledger, position):
            return Progress("held", 1, None, [])
        if await ledger.notes.read([position]) != [entry]:  # it has failed meanwhile
            return await progress(groups, name, position)
        return Progress("settled", 0, None, [])
    stored = found(await site.stream.get(position))
    return _waiting(_wire.due(stored.headers), 0, []) if stored else None


async def holdings(groups: Groups, name: str, limit: int) -> list[Holding]:
    ledger, counted = await census(groups, name)
    if ledger is None or not counted.in_flight:
        return []
    held = await _roll_call(ledger, lambda held: len(held) >= counted.in_flight)
    return heapq.nsmallest(limit, held, key=lambda holding: holding.position)


async def count(site: Site, start: int, end: int) -> int:
    span = await site.visible_span()
    stored = range(max(start, span.first), min(end, span.end))
    return len(stored) - sum(seq in stored for seq in await site.stand_ins(span))


async def locate_last(site: Site, count: int) -> int:
    span = await site.visible_span()
    start = span.end - count
    for seq in sorted(await site.stand_ins(span), reverse=True):
        start -= seq >= start
    return max(start, span.first)


def _waiting(due: int, attempts: int, failed: list[Failure]) -> Progress:
    if due > now():
        return Progress("delayed", attempts, to_datetime(due), failed)
    return Progress("ready", attempts, None, failed)


async def _may_be_held(groups: Groups, ledger: Ledger, position: int) -> bool:
    """The server says how many it awaits acks for, not which. So no only if all are accounted for.

    One that is on its way to a reader, or whose holder is slow or dead, is in no holder's list.
    """
    _, counted = await census(groups, ledger.name)
    cursor, _, floor = counted.standing
    if position < floor or not (counted.in_flight or counted.abandoned):
        return False

    def positions(held: Sequence[Holding]) -> set[int]:
        return {each.position for each in held if each.position <= cursor}

    def decided(held: Sequence[Holding]) -> bool:
        return position in (listed := positions(held)) or len(listed) >= counted.in_flight

    if counted.abandoned or not decided(held := await _roll_call(ledger, decided)):
        return True
    return position in positions(held)


async def _roll_call(
    ledger: Ledger, is_enough: Callable[[Sequence[Holding]], bool]
) -> list[Holding]:
    link, held, enough = ledger.site.link, list[Holding](), asyncio.Event()

    async def collect(answer: Msg) -> None:
        if answer.data:
            pid, listed = msgspec.json.decode(answer.data, type=Listed)
            held.extend(Holding(at, 1, n, pid, pid, to_datetime(since)) for at, n, since in listed)
        if not answer.data or is_enough(held):
            enough.set()

    await link.listen(inbox := link.new_inbox(), collect)
    try:
        await link.send(ledger.holders_subject, b"*", inbox)
        with suppress(TimeoutError):
            await asyncio.wait_for(enough.wait(), _ROLL_CALL)
    finally:
        await link.unlisten(inbox, collect)
    return held


async def _copies(ledger: Ledger, positions: Sequence[int]) -> list[tuple[Found, Entry]]:
    entries = zip(positions, await ledger.notes.read(positions), strict=True)
    copied = [
        (at, e, e.note.copy, e.note.time) for at, e in entries if e.note and e.note.copy is not None
    ]
    bodies = await ledger.notes.read_copies([(at, copy) for at, _, copy, _ in copied])
    return [
        (Found(at, entry.detail.headers or {}, body, time), entry)
        for (at, entry, _, time), body in zip(copied, bodies, strict=True)
        if body is not None
    ]

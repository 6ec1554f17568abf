"""What JetStream does not know about a message: its attempts, its failures, that it is dead.

Only a message that is out of the ordinary has a note. Every change is a compare-and-set, which is
how a holder, a canceller and the next holder agree.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from time import monotonic
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from stowq._backend.front.arguments import now
from stowq.nats._bucket import DELETED, Bucket, Write, is_live
from stowq.nats._link import Headers
from stowq.nats._scan import pages
from stowq.nats._stream import Stored

# "cancelled" has yet to be delivered and thrown away, and "gone" has been.
State: TypeAlias = Literal["waiting", "held", "dead", "cancelled", "gone"]

MARKER_LIFE = 120
"""Seconds for which the marker of a deleted note stays, so that mirrors learn of it."""

_HEADER = "Stowq-Note"
_MAX_ERROR = 2_000
_MAX_TRACEBACK = 8_000
_MAX_FAILURES = 100
_MAX_FAILURE_BYTES = 128 << 10


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    """The part that counts need. It is a header, so that a scan can leave the rest behind."""

    state: State
    generation: int
    seq: int
    """The position, except for a retried dead letter, where it is that of its stand-in."""
    time: int = 0
    due: int = 0
    attempts: int = 0
    silences: int = 0
    """Holders that neither settled it nor gave it back."""
    reply: str = ""
    """Where to ack it while it waits."""
    copy: int | None = None
    """Names the copy of its body in the bucket, which a dead letter has so as to pin no others."""
    size: int = 0
    shared: bool = False
    """It is held beside another suspect, so its holder's death would not show it to be poison."""
    unbegun: bool = False
    """It is held, but no caller has had it, so its holder's death would spend no attempt."""


class Failed(NamedTuple):
    time: int
    error: str
    traceback: str | None


class Detail(msgspec.Struct, frozen=True, omit_defaults=True):
    failures: tuple[Failed, ...] = ()
    headers: Headers | None = None
    """Those of the copy."""


class Entry(NamedTuple):
    """A position's note, if it has one, and the revision over which to write the next."""

    revision: int = 0
    note: Note | None = None
    detail: Detail = Detail()


class Change(NamedTuple):
    position: int
    over: int
    note: Note | None
    detail: Detail = Detail()


def failure(error: str, traceback: str | None = None) -> Failed:
    """One that happens now, cut to a size that can be stored."""
    traceback = traceback and _storable(traceback[-_MAX_TRACEBACK:])
    return Failed(now(), _storable(error[:_MAX_ERROR]), traceback)


class Notes:
    """The notes of one group."""

    def __init__(self, bucket: Bucket, group_id: str) -> None:
        self._bucket = bucket
        self._id = group_id
        self._lock = asyncio.Lock()
        self._mirror: dict[int, tuple[int, Note]] = {}
        self._next = 1
        self._mirrored_at = 0.0

    async def read(self, positions: Sequence[int]) -> list[Entry]:
        return list(map(_entry, await self._bucket.read_many(list(map(self._key, positions)))))

    async def write(self, changes: Sequence[Change]) -> list[int | None]:
        """The new revisions, and None where another change came first."""
        return await self._bucket.write_many(list(map(self._write, changes)))

    async def delete(self, notes: Sequence[tuple[int, int, Note | None]]) -> list[bool]:
        """Delete notes, given with their positions and revisions, and the copies that they name."""
        done = await self.write([Change(position, over, None) for position, over, _ in notes])
        await self.erase_copies(
            [
                (position, note.copy)
                for (position, _, note), revision in zip(notes, done, strict=True)
                if revision and note and note.copy is not None
            ]
        )
        return list(map(bool, done))

    async def read_copies(self, copies: Sequence[tuple[int, int]]) -> list[bytes | None]:
        entries = await self._bucket.read_many([self._copy_key(*copy) for copy in copies])
        return [entry and entry.body for entry in entries]

    async def write_copies(self, copies: Sequence[tuple[int, int, bytes]]) -> None:
        await self._bucket.write_many([Write(self._copy_key(p, n), body) for p, n, body in copies])

    async def erase_copies(self, copies: Sequence[tuple[int, int]]) -> None:
        await self._bucket.erase([self._copy_key(*copy) for copy in copies])

    async def all(self) -> dict[int, tuple[int, Note]]:
        """Revision and note by position. Only what has changed since the last call is read."""
        async with self._lock:
            asked = monotonic()
            if asked - self._mirrored_at > MARKER_LIFE / 2:
                self._mirror, self._next = {}, 1
            async for page in pages(self._bucket.stream, self._subjects, self._next, bodies=False):
                for stored in page:
                    position = int(stored.subject.rpartition(".")[2])
                    if is_live(stored):
                        self._mirror[position] = stored.seq, _note(stored)
                    else:
                        self._mirror.pop(position, None)
                self._next = page[-1].seq + 1
            self._mirrored_at = asked
            return self._mirror.copy()

    async def tidy(self, floor: int, generation: int) -> None:
        """Remove old markers, and old notes on messages that the group has passed."""
        old = ((await self._bucket.clock())() - MARKER_LIFE) * 1e6
        async with aclosing(pages(self._bucket.stream, self._subjects, bodies=False)) as scan:
            async for page in scan:
                await self._bucket.stream.delete(
                    [e.seq for e in page if e.time < old and not is_live(e)]
                )
                await self.delete(
                    [
                        (int(stored.subject.rpartition(".")[2]), stored.seq, note)
                        for stored in page
                        if stored.time < old and is_live(stored)
                        if (note := _note(stored)).state != "dead"
                        if note.seq < floor or note.generation < generation
                    ]
                )
                if page[-1].time >= old:
                    break

    @property
    def _subjects(self) -> str:
        return f"{self._bucket.prefix}group.{self._id}.note.*"

    def _key(self, position: int) -> str:
        return f"group.{self._id}.note.{position}"

    def _copy_key(self, position: int, copy: int) -> str:
        return f"group.{self._id}.copy.{position}.{copy}"

    def _write(self, change: Change) -> Write:
        key = self._key(change.position)
        if change.note is None:
            return Write(key, b"", change.over, DELETED)
        room = min(_MAX_FAILURE_BYTES, self._bucket.link.max_payload // 4)
        header = {_HEADER: msgspec.json.encode(change.note).decode()}
        return Write(key, msgspec.json.encode(_trimmed(change.detail, room)), change.over, header)


def _trimmed(detail: Detail, room: int) -> Detail:
    """The oldest tracebacks go first, and then the oldest failures."""
    failures = list(detail.failures[-_MAX_FAILURES:])
    for index, each in enumerate(failures):
        if len(msgspec.json.encode(failures)) <= room:
            break
        failures[index] = each._replace(traceback=None)
    while failures and len(msgspec.json.encode(failures)) > room:
        del failures[0]
    return Detail(tuple(failures), detail.headers)


def _note(stored: Stored) -> Note:
    return msgspec.json.decode(stored.headers[_HEADER], type=Note)


def _entry(stored: Stored | None) -> Entry:
    if stored is None or not is_live(stored):
        return Entry(stored.seq if stored else 0)
    return Entry(stored.seq, _note(stored), msgspec.json.decode(stored.body, type=Detail))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()

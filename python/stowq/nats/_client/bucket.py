"""A bucket of JetStream's key-value store, with bulk calls and a compare-and-set that holds."""

import asyncio
import json
import random
from collections.abc import Callable, Sequence
from secrets import token_hex
from time import monotonic
from typing import NamedTuple, TypeVar

import msgspec

from stowq._errors import DiskFull
from stowq._os.waiting import Backoff
from stowq.nats._client.connection import Check, Connection, Headers, Request, header_bytes
from stowq.nats._client.stream import NANOSECONDS, WRONG_SEQUENCE, Json, Stored, Stream, code

T = TypeVar("T")

_WRITER = "Stowq-Write"
_CONFIG = {
    "max_msgs_per_subject": 1,
    "allow_rollup_hdrs": True,
    "discard": "old",
    "duplicate_window": 30 * NANOSECONDS,
}
_CLOCK_LIFE = 60
# A reading that may be off by more is taken again, and the best of a few counts.
_CLOCK_DOUBT, _CLOCK_READINGS = 0.01, 4
# An older server may store a value over the last, find the account full, and then delete both.
_FIRST_TO_CHECK_ROOM = (2, 11)
_ENTRY_BYTES = 64


class Write(NamedTuple):
    """With `over`, it happens only if that is the key's revision; 0 is a key never written."""

    key: str
    body: bytes
    over: int | None = None
    headers: Headers | None = None


def _is_at_max_msgs(answer: Json) -> bool:
    return "error" in answer and answer["error"].get("description") == "maximum messages exceeded"


class Bucket:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.stream = Stream(connection, f"KV_{name}")
        self.prefix = f"$KV.{name}."
        self.replicas = 0
        self._checks_room = False
        self._clock: tuple[float, float] | None = None
        self._updating: dict[str, asyncio.Lock] = {}

    async def open(self, *, create: bool, replicas: int | None = None) -> bool:
        """Whether it exists."""
        new = {"subjects": [f"{self.prefix}>"], **_CONFIG} if create else None
        if config := await self.stream.open(new, replicas):
            self.replicas = config["num_replicas"]
            if self.connection.version < _FIRST_TO_CHECK_ROOM:
                self._checks_room = await self.stream.free_bytes(self.replicas) is not None
        return config is not None

    async def read_many(self, keys: Sequence[str]) -> list[Stored | None]:
        """The latest entries, markers of deletion included. An entry's `seq` is its revision."""
        return await self.stream.find([{"last_by_subj": self.prefix + key} for key in keys])

    async def read(self, key: str) -> Stored | None:
        return (await self.read_many([key]))[0]

    async def load(self, key: str, kind: type[T]) -> T | None:
        entry = await self.read(key)
        return msgspec.json.decode(entry.body, type=kind) if entry else None

    async def write_many(self, writes: Sequence[Write]) -> list[int | None]:
        """The new revisions, and None where `over` was not the key's revision."""
        writer = token_hex(8)
        requests = [self._request(write, writer) for write in writes]
        repeated = False

        async def note_repeat() -> None:
            nonlocal repeated
            repeated = True

        revisions: list[int | None] = []
        for write, answer in zip(writes, await self._send(requests, note_repeat), strict=True):
            if code(answer) not in (0, WRONG_SEQUENCE):
                raise self.stream.error(answer)
            revision = None if code(answer) or answer.get("duplicate") else answer["seq"]
            if revision is None and repeated:
                # What stands in the way may be this very write, whose answer was lost.
                entry = await self.read(write.key)
                revision = entry.seq if entry and entry.headers.get(_WRITER) == writer else None
            revisions.append(revision)
        return revisions

    async def write(self, key: str, body: bytes, over: int | None = None) -> int | None:
        return (await self.write_many([Write(key, body, over)]))[0]

    async def update(self, key: str, kind: type[T], change: Callable[[T | None], T]) -> T:
        """Replace a JSON value by `change` of it, which may be called again, and may mutate it."""
        # Callers in this process take turns, so that only processes contend.
        async with self._updating.setdefault(key, asyncio.Lock()):
            backoff = Backoff(0.001, 0.05)
            while True:
                entry = await self.read(key)
                value = change(msgspec.json.decode(entry.body, type=kind) if entry else None)
                body = msgspec.json.encode(value)
                if entry and entry.body == body:
                    return value
                if await self.write(key, body, entry.seq if entry else 0):
                    return value
                await asyncio.sleep(random.uniform(0, backoff.next()))

    async def clock(self) -> Callable[[], float]:
        """Unix time by the server, on which machines agree however their own clocks are set."""
        if self._clock is None or monotonic() > self._clock[0]:
            readings = [await self._read_clock()]
            while min(readings)[0] > _CLOCK_DOUBT and len(readings) < _CLOCK_READINGS:
                readings.append(await self._read_clock())
            self._clock = monotonic() + _CLOCK_LIFE, min(readings)[1]
        offset = self._clock[1]
        return lambda: monotonic() + offset

    async def _read_clock(self) -> tuple[float, float]:
        """By how much the reading may be wrong, and how far the server is ahead of `monotonic`."""
        while True:
            before = monotonic()
            await self.write("clock", b"")
            if entry := await self.read("clock"):
                after = monotonic()
                return (after - before) / 2, entry.time / 1e6 - (before + after) / 2

    async def _send(self, requests: Sequence[Request], check: Check) -> list[Json]:
        if self._checks_room and requests:
            free = await self.stream.free_bytes(self.replicas)
            size = sum(
                len(subject) + len(body) + header_bytes(headers or {}) + _ENTRY_BYTES
                for subject, body, headers in requests
            )
            if free is not None and size > free:
                raise DiskFull(
                    f"{self.stream}: the account's storage is used up; "
                    "give JetStream more room, or settle messages"
                )
        replies = await self.connection.request(requests, None, check)
        answers = [json.loads(each.data) for each in replies]
        # A bucket that must have `max_bytes` drops nothing by itself, not for `max_msgs` either.
        while refused := [at for at, each in enumerate(answers) if _is_at_max_msgs(each)]:
            most = (await self.stream.call("STREAM.INFO"))["config"]["max_msgs"]
            if most > 0:
                keep = max(most - len(refused), 0)
                await self.stream.api.purge_stream(self.stream.name, keep=keep)
            again = await self.connection.request([requests[at] for at in refused], None, check)
            for at, reply in zip(refused, again, strict=True):
                answers[at] = json.loads(reply.data)
        return answers

    def _request(self, write: Write, writer: str) -> Request:
        headers = write.headers
        if write.over is not None:
            condition = {"Nats-Expected-Last-Subject-Sequence": str(write.over), _WRITER: writer}
            if write.over and self.connection.version < (2, 10):
                # A 2.9 cluster checks the revision before it orders the writes, so two can pass.
                # It checks ids afterwards, and then only the first over this revision is stored.
                condition["Nats-Msg-Id"] = str(write.over)
            headers = condition | (headers or {})
        return self.prefix + write.key, write.body, headers

"""What is stored under a name, be it a queue, a bus or tasks: its marker, and its leases."""

import asyncio
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Literal, Self, TypeAlias

import msgspec

from stowq._errors import Error, NotFound, Unsupported
from stowq.nats._client.address import Address
from stowq.nats._client.bucket import Bucket
from stowq.nats._client.connection import Connection
from stowq.nats._client.loop import PerProcess, log, spawn
from stowq.nats._client.stream import Stored, require_jetstream

Kind: TypeAlias = Literal["queue", "bus", "tasks"]

FORMAT = 1
STREAM_PREFIX = "stowq_"
DEFAULT_ACK_WAIT = 15.0
RENEWALS = 5
"""How often a hold is renewed within `ack_wait`, so that by default it outlasts an election."""
_INNER_QUEUE = re.compile(r"(.+)/(?:queues/[^/]+|topics/[^/]+/\d+)")


class Marker(msgspec.Struct):
    kind: Kind
    ack_wait: float
    secret: bytes
    format: int = FORMAT


@dataclass(eq=False)
class Namespace:
    """A connection, and the bucket and the marker of one name."""

    address: Address
    connection: Connection
    bucket: Bucket
    marker: Marker
    closed: bool = False

    @classmethod
    async def open(cls, address: Address, kind: Kind | None, *, create: bool) -> Self:
        """`kind=None` opens whatever is there."""
        connection = await Connection.acquire(address.servers)
        try:
            await require_jetstream(connection)
            bucket = Bucket(connection, f"{STREAM_PREFIX}{address.root}")
            marker = None
            if await bucket.open(create=create, replicas=address.replicas):
                key = marker_key(address.name)
                if create and kind:
                    fresh = Marker(kind, address.ack_wait or DEFAULT_ACK_WAIT, os.urandom(32))
                    marker = await bucket.update(key, Marker, lambda stored: stored or fresh)
                else:
                    marker = await bucket.load(key, Marker)
            if marker is None:
                noun = {None: "queue, bus or tasks", "tasks": "task store"}.get(kind, kind)
                raise NotFound(f"there is no {noun} at {address}")
            _check(address, kind, bucket, marker)
            return cls(address, connection, bucket, marker)
        except BaseException:
            await connection.release()
            raise

    def key(self, *parts: object) -> str:
        return ".".join(["at", self.address.name.replace(".", "="), *map(str, parts)])

    async def read(self, *key: object) -> Stored | None:
        return await self.bucket.read(self.key(*key))

    async def write(self, body: bytes, over: Stored | None, *key: object) -> bool:
        """Store `body`, if `over` is still what `read` gives."""
        return await self.bucket.write(self.key(*key), body, over.seq if over else 0) is not None

    def below(self, relative: str) -> Address:
        """The address of a queue inside this bus or these tasks."""
        return replace(self.address.below(relative), ack_wait=self.marker.ack_wait)

    async def kind_of_owner(self) -> Kind | None:
        """What is stored under the name of which this one's would be a queue or a partition."""
        inner = _INNER_QUEUE.fullmatch(self.address.name)
        marker = await self.bucket.load(marker_key(inner[1]), Marker) if inner else None
        return marker.kind if marker else None

    async def inner_queues(self) -> list[str]:
        """The names of the queues below this one, relative to it."""
        prefix = f"{STREAM_PREFIX}{self.address.token}~"
        names: list[str] = []
        while True:
            request = ("$JS.API.STREAM.NAMES", b'{"offset":%d}' % len(names), None)
            [answer] = await self.bucket.stream.calls([request])
            names += answer["streams"] or []
            if not answer["streams"] or len(names) >= answer["total"]:
                break
        inner = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        return sorted(name.replace("~", "/").replace("=", ".") for name in inner)

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            await self.connection.release()


def open_namespace(address: Address, kind: Kind | None, *, create: bool) -> PerProcess[Namespace]:
    """A namespace for callers on any thread, and in forked children too."""
    namespace = PerProcess(str(address), partial(Namespace.open, address, kind, create=create))
    namespace.get()
    return namespace


def marker_key(name: str) -> str:
    return f"at.{name.replace('.', '=')}.marker"


def _check(address: Address, kind: Kind | None, bucket: Bucket, marker: Marker) -> None:
    if marker.format > FORMAT:
        raise Unsupported(
            f"{address} has format version {marker.format}, and this stowq reads up to {FORMAT}: "
            "upgrade stowq"
        )
    if kind not in (None, marker.kind):
        held = marker.kind if marker.kind == "tasks" else f"a {marker.kind}"
        raise ValueError(f"{address} holds {held}: give the {kind} another name")
    for name, wanted, stored in [
        ("replicas", address.replicas, bucket.replicas),
        ("ack_wait", address.ack_wait, marker.ack_wait),
    ]:
        if wanted not in (None, stored):
            raise ValueError(
                f"{address} was made with {name}={stored:g}, not {wanted:g}: leave it out"
            )


class Lease(msgspec.Struct):
    ends: float
    """By the server's clock."""
    owns: list[int] = []


LeaseTable: TypeAlias = dict[str, Lease]


class Leases:
    """One key with everybody's lease, so that a single compare-and-set decides who owns what."""

    def __init__(self, namespace: Namespace, key: str) -> None:
        ack_wait = namespace.marker.ack_wait
        self.live: LeaseTable = {}
        """The live ones, as last read."""
        self.on_renewal: Callable[[], object] = lambda: None
        self._namespace = namespace
        self._bucket = namespace.bucket
        self._key = key
        self._interval = ack_wait / RENEWALS
        self._trusted = ack_wait
        # A lease outlasts every hold that its owner renewed, so a successor finds those ready.
        self._length = ack_wait + self._interval + 0.5
        self.ours: set[str] = set()
        self._renewed_at = 0.0
        self._renewer: asyncio.Task[None] | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the leases of this process cannot have ended."""
        return monotonic() < self._renewed_at + self._trusted

    async def read(self) -> LeaseTable:
        clock = await self._bucket.clock()
        self.live = _live(await self._bucket.load(self._key, LeaseTable), clock())
        return self.live

    async def acquire(self, name: str, limit: int | None = None) -> bool:
        """Take a lease, unless there are `limit`. It is renewed until `release` or a close."""

        def admit(leases: LeaseTable) -> None:
            if limit is None or len(leases.keys() - {name}) < limit:
                leases.setdefault(name, Lease(0))

        if limit is not None and len(await self.read()) >= limit:
            return False
        if name not in await self.change(admit, name):
            return False
        self.ours.add(name)
        self._renewer = self._renewer or spawn(self._keep_renewing())
        return True

    async def release(self, name: str) -> None:
        self.ours.discard(name)
        await self.change(lambda leases: leases.pop(name, None))

    async def change(self, mutate: Callable[[LeaseTable], object], *entering: str) -> LeaseTable:
        """Change the table, and renew this process's leases. One that had ended owns nothing."""
        clock, asked = await self._bucket.clock(), monotonic()

        def changed(stored: LeaseTable | None) -> LeaseTable:
            leases = _live(stored, clock())
            for name in self.ours:
                leases.setdefault(name, Lease(0))
            mutate(leases)
            for name in leases.keys() & {*self.ours, *entering}:
                leases[name].ends = clock() + self._length
            return leases

        self.live = await self._bucket.update(self._key, LeaseTable, changed)
        self._renewed_at = asked
        return self.live

    def stop(self) -> None:
        """Let our leases run out."""
        self.ours.clear()
        if self._renewer:
            self._renewer.cancel()

    async def _keep_renewing(self) -> None:
        try:
            while self.ours:
                await asyncio.sleep(self._interval)
                if self._namespace.closed:
                    return
                try:
                    async with asyncio.timeout(self._trusted / 2):
                        await self.change(lambda _: None)
                except (Error, TimeoutError) as error:
                    log.warning("a lease at %s was not renewed: %r", self._namespace.address, error)
                self.on_renewal()
        finally:
            self._renewer = None


def _live(leases: LeaseTable | None, moment: float) -> LeaseTable:
    return {name: lease for name, lease in (leases or {}).items() if lease.ends > moment}

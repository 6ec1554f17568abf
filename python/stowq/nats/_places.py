"""What is stored under a name: a queue, a bus or tasks. Its key in the bucket tells which."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias, TypeVar

import msgspec

from stowq._errors import NotFound, Unsupported
from stowq.nats._address import Address
from stowq.nats._bucket import Bucket
from stowq.nats._link import Link
from stowq.nats._loop import PerProcess
from stowq.nats._stream import require_jetstream

T = TypeVar("T")
Kind: TypeAlias = Literal["queue", "bus", "tasks"]

FORMAT = 1
STREAM_PREFIX = "stowq_"
DEFAULT_ACK_WAIT = 15.0
RENEWALS = 5
"""How often a hold is renewed within `ack_wait`, so that by default it outlasts an election."""


class Marker(msgspec.Struct):
    kind: Kind
    ack_wait: float
    secret: bytes
    format: int = FORMAT


class Place:
    """A link, and the bucket and the marker of one name."""

    def __init__(self, address: Address, bucket: Bucket, marker: Marker) -> None:
        self.address = address
        self.link = bucket.link
        self.bucket = bucket
        self.marker = marker
        self._closed = False

    @classmethod
    async def open(cls, address: Address, kind: Kind | None, *, create: bool) -> Place:
        """`kind=None` opens whatever is there."""
        link = await Link.acquire(address.servers)
        try:
            await require_jetstream(link)
            bucket = Bucket(link, f"{STREAM_PREFIX}{address.root}")
            marker = None
            if await bucket.open(create=create, replicas=address.replicas):
                marker = await _marker(bucket, address, kind if create else None)
            if marker is None:
                noun = {None: "queue, bus or tasks", "tasks": "task store"}.get(kind, kind)
                raise NotFound(f"there is no {noun} at {address}")
            _check(address, kind, bucket, marker)
            return cls(address, bucket, marker)
        except BaseException:
            await link.release()
            raise

    def key(self, *parts: object) -> str:
        return ".".join(["at", self.address.name.replace(".", "="), *map(str, parts)])

    def below(self, relative: str) -> Address:
        """The address of a queue inside this bus or these tasks."""
        return replace(self.address.below(relative), ack_wait=self.marker.ack_wait)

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
        if not self._closed:
            self._closed = True
            await self.link.release()


def open_place(address: Address, kind: Kind | None, *, create: bool) -> PerProcess[Place]:
    """A place for callers on any thread, and in forked children too."""
    place = PerProcess(str(address), partial(Place.open, address, kind, create=create))
    place.get()
    return place


async def _marker(bucket: Bucket, address: Address, new: Kind | None) -> Marker | None:
    key = f"at.{address.name.replace('.', '=')}.marker"
    if new is None:
        return await bucket.load(key, Marker)
    fresh = Marker(new, address.ack_wait or DEFAULT_ACK_WAIT, os.urandom(32))
    return await bucket.update(key, Marker, lambda stored: stored or fresh)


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

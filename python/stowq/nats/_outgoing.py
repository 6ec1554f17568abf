"""A value on its way to the server, and back."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from secrets import token_urlsafe
from typing import Any, Protocol

from stowq._backend.front import backend
from stowq._backend.front.arguments import now
from stowq._backend.front.messages import Fields
from stowq._errors import Unsupported
from stowq._os.fork import after_fork
from stowq._queue.codec import RAW, Values
from stowq.nats import _wire
from stowq.nats._link import Headers


class Outgoing:
    """A message to store. Its `position` is 0 until the server has confirmed it."""

    __slots__ = ("alias", "body", "headers", "id", "position")

    def __init__(self, body: bytes, headers: Headers, id: str | None = None) -> None:
        self.body = body
        self.headers = headers
        self.id = id or own_id()
        """Every message has one, so that sending it again after a lost reply stores it once."""
        self.alias = 0
        self.position = 0
        headers[_wire.ID] = self.id

    @property
    def has_own_id(self) -> bool:
        """Whether stowq made up the id, since the user gave no `dedup_id`."""
        return self.id.startswith(_wire.OWN)

    def next_alias(self) -> None:
        """Go on under a new id, when a server remembers the old one but has stored nothing."""
        self.alias += 1
        self.headers[_wire.ID] = f"{self.id}{_wire.OWN}{self.alias}"


def outgoing(
    codec: str,
    body: bytes,
    key: str | None,
    headers: Mapping[str, str] | None,
    due: int | None,
    dedup_id: str | None,
) -> Outgoing:
    wire = {} if headers is None else _wire.pack(headers)
    if codec != RAW:
        wire[_wire.CODEC] = codec if codec in ("msgpack", "json") else _wire.quoted(codec)
    if key is not None:
        wire[_wire.KEY] = _wire.quoted(key)
    if due is not None and due > now():
        wire[_wire.DUE] = str(due)
    return Outgoing(body, wire, dedup_id and _wire.quoted(dedup_id))


class Incoming(Protocol):
    @property
    def headers(self) -> Headers: ...
    @property
    def body(self) -> bytes: ...
    @property
    def time(self) -> int: ...


class MessageCodec(backend.Encoder):
    """Values to messages and back. Only a topic's partition, with its one reader, `takes_keys`."""

    def __init__(self, values: Values, takes_keys: bool) -> None:
        super().__init__(values)
        self._takes_keys = takes_keys

    def pack(
        self,
        codec: str,
        body: bytes,
        key: str | None,
        headers: Mapping[str, str] | None,
        due: int | None,
        dedup_id: str | None,
    ) -> Outgoing:
        if key is not None and not self._takes_keys:
            raise no_keys("key=")
        return outgoing(codec, body, key, headers, due, dedup_id)

    def prepare_items(self, items: Iterable[object], atomic: bool) -> list[Outgoing]:
        prepared = list(map(self.prepare_item, items))
        if atomic and len(prepared) > 1:
            raise Unsupported(
                "JetStream cannot store a batch all or nothing: pass atomic=False, and give each "
                "value a dedup_id if you will repeat a call that failed"
            )
        return prepared

    def fields(self, stored: Incoming) -> Fields:
        headers = stored.headers
        return Fields(
            _wire.codec(headers),
            stored.body,
            _wire.key(headers),
            _wire.unpack(headers),
            _wire.first_stored(headers) or stored.time,
            _wire.due(headers) or None,
            _wire.dedup_id(headers),
        )

    def value(self, stored: Incoming) -> Any:
        return self.values.decode(_wire.codec(stored.headers), stored.body)


def no_keys(what: str) -> Unsupported:
    return Unsupported(
        f"{what} needs an order by key, and on NATS later messages overtake one that waits for a "
        "retry: use a topic of a Bus, which keeps order by partition"
    )


def own_id() -> str:
    return f"{_prefix}{next(_serials):x}"


@after_fork
def _start_ids() -> None:
    global _prefix, _serials
    # With no "-" in it, the prefix cannot spell a reserved header's name.
    _prefix, _serials = f"{_wire.OWN}{token_urlsafe(9).replace('-', '.')}", itertools.count()


_prefix: str
_serials: itertools.count[int]
_start_ids()

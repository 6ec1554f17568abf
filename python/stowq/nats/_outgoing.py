"""A value on its way to the server, and the checks that it passes on the caller's thread."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from datetime import datetime
from secrets import token_urlsafe

from stowq._backend.queue import Delay, Place
from stowq._native import seconds
from stowq._queue.codec import RAW
from stowq._units import Duration, whole_number
from stowq.nats import _wire
from stowq.nats._ledger import now
from stowq.nats._link import Headers
from stowq.nats._site import EARLIEST, LATEST, Start
from stowq.nats._stream import microseconds

_MAX_TEXT_BYTES = 4096
_LAST_MOMENT = microseconds(datetime.fromisoformat("9999-12-31T00:00Z"))


class Outgoing:
    __slots__ = ("alias", "body", "headers", "id", "position")

    def __init__(self, body: bytes, headers: Headers, id: str | None = None) -> None:
        self.body = body
        self.headers = headers
        self.id = id or own_id()
        """Every message has one, so that sending it again after a lost answer stores it once."""
        self.alias = 0
        self.position = 0
        headers[_wire.ID] = self.id

    @property
    def has_own_id(self) -> bool:
        return self.id.startswith(_wire.OWN)

    def next_alias(self) -> None:
        self.alias += 1
        self.headers[_wire.ID] = f"{self.id}{_wire.OWN}{self.alias}"


def outgoing(
    codec: str,
    body: bytes,
    key: str | None = None,
    headers: Mapping[str, str] | None = None,
    delay: Delay = None,
    dedup_id: str | None = None,
) -> Outgoing:
    if not isinstance(body, bytes):
        raise TypeError(f"the codec must return bytes, not {type(body).__name__}")
    wire = {} if headers is None else _wire.pack(_checked_headers(headers))
    if codec != RAW:
        wire[_wire.CODEC] = codec if codec in ("msgpack", "json") else _wire.quoted(codec)
    if key is not None:
        wire[_wire.KEY] = _wire.quoted(checked_text("key", key))
    if delay is not None and (due := due_time(delay)) > now():
        wire[_wire.DUE] = str(due)
    if dedup_id is not None and not checked_text("dedup_id", dedup_id):
        raise ValueError("dedup_id must not be empty")
    return Outgoing(body, wire, dedup_id and _wire.quoted(dedup_id))


def checked_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be text, not {type(text).__name__}")
    if len(text.encode()) > _MAX_TEXT_BYTES:
        raise ValueError(f"{name} must be at most {_MAX_TEXT_BYTES} bytes long")
    return text


def due_time(delay: Duration | datetime) -> int:
    """In microseconds of Unix time."""
    if isinstance(delay, datetime):
        return max(min(_moment("delay", delay), _LAST_MOMENT), 0)
    return round(min(now() + seconds("delay", delay) * 1e6, _LAST_MOMENT))


def lease_seconds(lease: Duration) -> float:
    if not (length := seconds("lease", lease)):
        raise ValueError("lease must be more than 0")
    return length


def start_of(place: Place) -> Start:
    if isinstance(place, datetime):
        return "time", _moment("a time", place)
    if not isinstance(place, str):
        return "position", whole_number("a position", place)
    if place not in ("earliest", "latest"):
        raise ValueError(f"expected a position, a datetime, 'earliest' or 'latest', not {place!r}")
    return EARLIEST if place == "earliest" else LATEST


def own_id() -> str:
    return f"{_prefix}{next(_serials):x}"


def _moment(name: str, moment: datetime) -> int:
    if moment.utcoffset() is None:
        raise ValueError(f"{name} must be an aware datetime, with a time zone")
    return microseconds(moment)


def _checked_headers(headers: object) -> Mapping[str, str]:
    if not isinstance(headers, Mapping) or not all(
        isinstance(text, str) for pair in headers.items() for text in pair
    ):
        raise TypeError("headers must be a mapping of text to text")
    return headers


def _start_ids() -> None:
    global _prefix, _serials
    _prefix, _serials = f"{_wire.OWN}{token_urlsafe(9).replace('-', '.')}", itertools.count()


_prefix: str
_serials: itertools.count[int]
_start_ids()
os.register_at_fork(after_in_child=_start_ids)

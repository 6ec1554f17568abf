"""A stowq message as a NATS message: the body untouched, and the rest in headers.

A message with none of our headers, as from any other NATS client, is read as bytes.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from secrets import token_urlsafe
from typing import Any, Protocol
from urllib.parse import quote, unquote

from stowq._backend.front import backend
from stowq._backend.front.arguments import PRIORITIES, Attributes, now
from stowq._backend.front.messages import Fields
from stowq._errors import Unsupported
from stowq._os.fork import after_fork
from stowq._queue.codec import RAW, Values
from stowq.nats._client.connection import Headers

ID = "Nats-Msg-Id"
CODEC = "Stowq-Codec"
KEY = "Stowq-Key"
DUE = "Stowq-Due"
"""Microseconds of Unix time."""
EXPIRES = "Stowq-Expires"
"""Microseconds of Unix time."""
PRIORITY = "Stowq-Priority"
TENANT = "Stowq-Tenant"
"""Only on a forwarded message, where it is a label."""
REDRIVE = "Stowq-Again"
"""Marks an empty message that stands for a retried dead letter: "GROUP POSITION REVISION"."""
TIME = "Stowq-Time"
"""When a forwarded message was first stored, in microseconds of Unix time."""
_PACKED = "Stowq-Headers"

MAX_HEADER_BYTES = 65_535
_NO_ATTRIBUTES = Attributes()
_PRIORITIES = {str(each): each for each in PRIORITIES}

# Quoting never leaves this mark, so it sets our own ids and suffixes apart from users' ids.
OWN = "!"

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_PLAIN_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
# The server finds its own headers by searching the whole block, values included.
_RESERVED = re.compile(r"nats-|stowq-", re.IGNORECASE)
_NATS_PY_NAMES = ("Status", "Description")


def quoted(text: str) -> str:
    """`text` in a form that no NATS server or client changes or acts on."""
    text = quote(text, safe=":/@")
    return text.replace("-", "%2D") if _RESERVED.search(text) else text


def pack(headers: Mapping[str, str]) -> Headers:
    """Users' headers as NATS headers if all of them can be, and otherwise inside one."""
    if all(is_plain(name, value) for name, value in headers.items()):
        return dict(headers)
    return {_PACKED: quoted(json.dumps(dict(headers), ensure_ascii=False, separators=(",", ":")))}


def unpack(headers: Headers) -> dict[str, str]:
    try:
        return dict(json.loads(unquote(headers[_PACKED])))
    except (KeyError, TypeError, ValueError):
        return {name: value for name, value in headers.items() if not _RESERVED.match(name)}


def codec(headers: Headers) -> str:
    return unquote(headers[CODEC]) if CODEC in headers else RAW


def due(headers: Headers) -> int:
    """0 if it has no delay."""
    return _moment(headers.get(DUE, ""))


def expires(headers: Headers) -> int:
    """0 if it never does."""
    return _moment(headers[EXPIRES]) if EXPIRES in headers else 0


def is_early(headers: Headers) -> bool:
    """Whether it is neither due nor expired yet, so that no reader can have finished with it."""
    return min(moment := due(headers), expires(headers) or moment) > now()


def priority(headers: Headers) -> int:
    return _PRIORITIES.get(headers[PRIORITY], 0) if PRIORITY in headers else 0


def lane(subject: str) -> int:
    """The priority of the messages on `subject`."""
    return _PRIORITIES.get(subject.rpartition(".")[2], 0) if subject.count(".") == 3 else 0


def redrive(headers: Headers) -> tuple[str, int, int] | None:
    if not (parts := REDRIVE in headers and re.fullmatch(r"(\w+) (\d+) (\d+)", headers[REDRIVE])):
        return None
    return parts[1], int(parts[2]), int(parts[3])


def _moment(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) <= 18 else 0


def is_plain(name: str, value: str) -> bool:
    return bool(
        _PLAIN_NAME.fullmatch(name)
        and _PLAIN_VALUE.fullmatch(value)
        and name not in _NATS_PY_NAMES
        and not _RESERVED.search(f"{name} {value}")
    )


class Outgoing:
    """A message to store. Its `position` is 0 until the server has confirmed it."""

    __slots__ = ("alias", "body", "has_own_id", "headers", "id", "position")

    def __init__(self, body: bytes, headers: Headers, id: str | None = None) -> None:
        self.body = body
        self.headers = headers
        self.id = id or own_id()
        """Every message has one, so that sending it again after a lost reply stores it once."""
        self.has_own_id = not id or id.startswith(OWN)
        """Whether stowq made up the id, since the user gave no `dedup_id`."""
        self.alias = 0
        self.position = 0
        headers[ID] = self.id

    def next_alias(self) -> None:
        """Go on under a new id, when a server remembers the old one but has stored nothing."""
        self.alias += 1
        self.headers[ID] = f"{self.id}{OWN}{self.alias}"


def outgoing(codec: str, body: bytes, attributes: Attributes | None) -> Outgoing:
    key, headers, due, dedup_id, priority, tenant, expires = attributes or _NO_ATTRIBUTES
    wire = {} if headers is None else pack(headers)
    if codec != RAW:
        wire[CODEC] = codec if codec in ("msgpack", "json") else quoted(codec)
    if key is not None:
        wire[KEY] = quoted(key)
    if due is not None and due > now():
        wire[DUE] = str(due)
    if priority:
        wire[PRIORITY] = str(priority)
    if tenant is not None:
        wire[TENANT] = quoted(tenant)
    if expires is not None:
        wire[EXPIRES] = str(max(expires, 1))
    return Outgoing(body, wire, dedup_id and quoted(dedup_id))


class Incoming(Protocol):
    headers: Headers
    body: bytes
    time: int


class MessageCodec(backend.Encoder):
    """Values to messages and back. Only a topic's partition, with its one reader, `takes_keys`."""

    def __init__(self, values: Values, takes_keys: bool) -> None:
        super().__init__(values)
        self._takes_keys = takes_keys

    def pack(self, codec: str, body: bytes, attributes: Attributes | None) -> Outgoing:
        if attributes and attributes.key is not None and not self._takes_keys:
            raise no_keys("key=")
        if attributes and attributes.tenant is not None:
            raise no_tenants("tenant=")
        return outgoing(codec, body, attributes)

    def prepare_items(self, items: Iterable[Any], atomic: bool) -> list[Outgoing]:
        # Unchecked bytes need no encoding, and the calls to find that out cost more than the rest.
        plain, prepare = None if self.values.typed else bytes, self.prepare_item
        prepared = [Outgoing(each, {}) if type(each) is plain else prepare(each) for each in items]
        if atomic and len(prepared) > 1:
            raise Unsupported(
                "JetStream cannot store a batch all or nothing: pass atomic=False, and give each "
                "value a dedup_id if you will repeat a call that failed"
            )
        return prepared

    def fields(self, stored: Incoming) -> Fields:
        headers = stored.headers
        key = unquote(headers[KEY]) if KEY in headers else None
        time = _moment(headers.get(TIME, "")) or stored.time
        id = unquote(headers.get(ID, "").partition(OWN)[0]) or None
        return Fields(
            codec(headers),
            stored.body,
            key,
            unpack(headers),
            time,
            due(headers) or None,
            id,
            priority(headers),
            unquote(headers[TENANT]) if TENANT in headers else None,
            expires(headers) or None,
        )

    def value(self, stored: Incoming) -> Any:
        return self.values.decode(codec(stored.headers), stored.body)


def no_keys(what: str) -> Unsupported:
    return Unsupported(
        f"{what} needs an order by key, and on NATS later messages overtake one that waits for a "
        "retry: use a topic of a Bus, which keeps order by partition"
    )


def no_tenants(what: str) -> Unsupported:
    return Unsupported(
        f"{what} needs tenants to take turns, and a JetStream consumer delivers in the order of "
        "storing: give each large tenant a queue of its own"
    )


def own_id() -> str:
    return f"{_prefix}{next(_serials):x}"


@after_fork
def _start_ids() -> None:
    global _prefix, _serials
    # With no "-" in it, the prefix cannot spell a reserved header's name.
    _prefix, _serials = f"{OWN}{token_urlsafe(9).replace('-', '.')}", itertools.count()


_prefix: str
_serials: Iterator[int]
_start_ids()

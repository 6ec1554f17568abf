"""A stowq message as a NATS message: the body untouched, and the rest in headers.

A message with none of our headers, as from any other NATS client, is read as bytes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

from stowq._queue.codec import RAW
from stowq.nats._link import Headers

ID = "Nats-Msg-Id"
CODEC = "Stowq-Codec"
KEY = "Stowq-Key"
DUE = "Stowq-Due"
"""Microseconds of Unix time."""
AGAIN = "Stowq-Again"
"""Marks an empty message that stands for a retried dead letter: "GROUP POSITION REVISION"."""
TIME = "Stowq-Time"
"""When a forwarded message was first stored, in microseconds of Unix time."""
_PACKED = "Stowq-Headers"

MAX_HEADER_BYTES = 65_535

# Quoting never leaves this mark, so it sets our own ids and suffixes apart from users' ids.
OWN = "!"

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_PLAIN_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
# The server finds its own headers by searching the whole block, values included.
_RESERVED = re.compile(r"nats-|stowq-", re.IGNORECASE)
_NATS_PY_NAMES = ("Status", "Description")
_FRAMING = len("NATS/1.0\r\n\r\n")


def quoted(text: str) -> str:
    """`text` in a form that no NATS server or client changes or acts on."""
    text = quote(text, safe=":/@")
    return text.replace("-", "%2D") if _RESERVED.search(text) else text


def pack(headers: Mapping[str, str]) -> Headers:
    """Users' headers as NATS headers if all of them can be, and otherwise inside one."""
    if all(_is_plain(name, value) for name, value in headers.items()):
        return dict(headers)
    return {_PACKED: quoted(json.dumps(dict(headers), ensure_ascii=False, separators=(",", ":")))}


def unpack(headers: Headers) -> dict[str, str]:
    try:
        return dict(json.loads(unquote(headers[_PACKED])))
    except (KeyError, TypeError, ValueError):
        return {name: value for name, value in headers.items() if not _RESERVED.match(name)}


def codec(headers: Headers) -> str:
    return unquote(headers[CODEC]) if CODEC in headers else RAW


def key(headers: Headers) -> str | None:
    return unquote(headers[KEY]) if KEY in headers else None


def dedup_id(headers: Headers) -> str | None:
    return unquote(headers.get(ID, "").partition(OWN)[0]) or None


def due(headers: Headers) -> int:
    """0 if it has no delay."""
    return _moment(headers.get(DUE, ""))


def first_stored(headers: Headers) -> int:
    """0 unless it was forwarded."""
    return _moment(headers.get(TIME, ""))


def again(headers: Headers) -> tuple[str, int, int] | None:
    if not (parts := AGAIN in headers and re.fullmatch(r"(\w+) (\d+) (\d+)", headers[AGAIN])):
        return None
    return parts[1], int(parts[2]), int(parts[3])


def size(headers: Headers) -> int:
    """The bytes that headers of ours take on the wire."""
    return _FRAMING + sum(len(name) + len(value) + 4 for name, value in headers.items())


def _moment(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) <= 18 else 0


def _is_plain(name: str, value: str) -> bool:
    return bool(
        _PLAIN_NAME.fullmatch(name)
        and _PLAIN_VALUE.fullmatch(value)
        and name not in _NATS_PY_NAMES
        and not _RESERVED.search(f"{name} {value}")
    )

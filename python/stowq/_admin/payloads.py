"""Message bodies as JSON and as text, in forms that can be read back without loss.

What MessagePack has and JSON lacks is written as an object with one tag: `{"$bytes": base64}`,
`{"$time": ISO 8601}`, `{"$float": "nan"}`, or `{"$map": [[key, value], ...]}`.
"""

import math
import re
from base64 import b64decode, b64encode
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from stowq._admin.text import json_text, shortened, visible
from stowq._backend.queue import Record
from stowq._errors import Corrupt, DecodeError
from stowq._queue.codec import RAW, TOMBSTONE, Values

CODECS = {name: Values(name) for name in ("msgpack", "json")}
_TAGS = ("$bytes", "$time", "$float", "$map")
_CUT_SHORT = "it ends too early"
_QUOTED = 24
# Decoding more than this for a one-line preview would make a listing slow.
_PREVIEW_DECODE_BYTES = 256 * 1024


def parse_json(text: str) -> Any:
    """Strict JSON. A `ValueError` says what is wrong."""
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"not JSON: {_flaw(text, str(error))}") from None


def _flaw(text: str, reason: str) -> str:
    found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", reason)
    if not found:
        return _CUT_SHORT if "truncated" in reason else reason
    rest = text.encode()[int(found[2]) :].decode(errors="ignore")
    if rest.lstrip("-").startswith(("NaN", "Infinity")):
        return "JSON has no NaN or Infinity: write null, or a string"
    if rest.startswith(("#", "//", "/*", "```")):
        return f"JSON has no comments or Markdown: delete {shortened(rest, _QUOTED)!r}"
    return f"{found[1]} at {shortened(rest, _QUOTED)!r}"


def parse_json_line(text: str) -> Any:
    """`parse_json` for one line of many, which may be the start of a value that has several."""
    try:
        return parse_json(text)
    except ValueError as error:
        if not str(error).endswith(_CUT_SHORT):
            raise
        raise ValueError(
            f"{error}; each value must be whole on one line, as `jq -c .` writes them, "
            "or `jq -c '.[]'` the items of an array"
        ) from None


def tagged(value: Any) -> Any:
    """A decoded value as plain JSON data. Raises `TypeError` if even tags cannot say it."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value) and not _is_tag(value):
            return {key: tagged(item) for key, item in value.items()}
        return {"$map": [[tagged(key), tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [tagged(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, bytes):
        return {"$bytes": b64encode(value).decode()}
    if isinstance(value, datetime):
        return {"$time": value.isoformat()}
    raise TypeError(f"{type(value).__name__} has no form in JSON")


def untagged(data: Any) -> Any:
    """The reverse of `tagged`. A `ValueError` names a tag that is wrongly filled."""
    try:
        return _untagged(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _untagged(data: Any) -> Any:
    if isinstance(data, list):
        return [_untagged(item) for item in data]
    if not isinstance(data, dict):
        return data
    if not _is_tag(data):
        return {key: _untagged(item) for key, item in data.items()}
    [(tag, content)] = data.items()
    try:
        if tag == "$bytes":
            return b64decode(content, validate=True)
        if tag == "$time":
            return datetime.fromisoformat(content)
        if tag == "$float":
            return float(content)
        return {_hashable(_untagged(key)): _untagged(item) for key, item in content}
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{tag} is wrongly filled: {error}") from None


def _is_tag(mapping: dict[Any, Any]) -> bool:
    return len(mapping) == 1 and next(iter(mapping)) in _TAGS


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def body_fields(record: Record[Any]) -> dict[str, Any]:
    """The body as one of `value`, `text` and `base64`: the most readable that loses nothing."""
    raw = record.raw
    if record.codec == TOMBSTONE:
        return {"deleted": True, "value": None}
    if record.codec in CODECS:
        with suppress(DecodeError, TypeError, ValueError, RecursionError):
            value = tagged(record.value)
            if CODECS[record.codec].encode(untagged(value)) == (record.codec, raw):
                return {"value": value}
    elif (text := _utf8(raw)) is not None:
        return {"text": text}
    return {"base64": b64encode(raw).decode()}


def one_line(record: Record[Any]) -> str:
    """The whole body on one line with no control characters, and still unambiguous.

    Plain text stands as it is. Other text and other values are JSON, and other bytes a literal.
    """
    if record.codec == TOMBSTONE:
        return "null"
    if record.codec in CODECS:
        with suppress(DecodeError, TypeError, RecursionError):
            value = record.value
            return value if _is_plain(value) else json_text(tagged(value))
    text = _utf8(record.raw)
    if text is None:
        return repr(record.raw)
    return text if _is_plain(text) else json_text(text)


def exact_bytes(record: Record[Any]) -> bytes:
    """Bytes and text as they were given, and any other value as a line of JSON."""
    if record.codec not in (*CODECS, TOMBSTONE):
        return record.raw
    with suppress(DecodeError):
        if isinstance(value := record.value, str):
            return value.encode()
    return f"{one_line(record)}\n".encode()


def plain_bytes(codec: str, body: bytes) -> bytes | None:
    """A stored body for a program without stowq: bytes, text or JSON. None if it is not one."""
    if codec in (RAW, "json"):
        return body
    if codec in CODECS:
        with suppress(DecodeError, TypeError, RecursionError):
            value = CODECS[codec].decode(codec, body)
            return (value if isinstance(value, str) else json_text(tagged(value))).encode()
    return None


def preview(record: Record[Any], width: int) -> str:
    """The start of `one_line`, for a listing."""
    try:
        size = len(record.raw)
    except Corrupt:
        return "(damaged)"
    if size > _PREVIEW_DECODE_BYTES:
        return f"({size:,} bytes)"
    return shortened(for_people(record), width)


def for_people(record: Record[Any]) -> str:
    """`one_line`, but a tombstone says what it is."""
    if record.codec == TOMBSTONE:
        return f"(deletes the key {json_text(record.key)})"
    return one_line(record)


def editable_text(record: Record[Any]) -> str | None:
    """The body as a person would edit it: indented JSON, or the text of bytes. None if neither."""
    if record.codec == RAW:
        return _utf8(record.raw)
    if record.codec in CODECS:
        with suppress(DecodeError, TypeError, RecursionError):
            return json_text(tagged(record.value), indent=2)
    return None


def _is_plain(value: object) -> bool:
    return isinstance(value, str) and visible(value, keep="\t") == value


def _utf8(raw: bytes) -> str | None:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return None

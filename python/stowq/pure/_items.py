"""The records of messages: making them from users' arguments, and reading them."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from io import BytesIO
from typing import Any, Generic, NamedTuple, TypeVar

from stowq._errors import Corrupt
from stowq._native import seconds
from stowq._queue.codec import RAW, Values
from stowq._reports import Failure
from stowq._units import Duration
from stowq.pure._encoding import BYTES, TEXT, TIME
from stowq.pure._journal import now

T = TypeVar("T")

KEY, HEADERS, DUE, DEDUP_ID = 4, 8, 16, 32
CODECS = (RAW, "msgpack", "json")
_NAMED_CODEC = 3
_MAX_TEXT_BYTES = 4096
_MAX_HEADER_BYTES = 256 << 10
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LAST_TIME = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND


def to_datetime(time: int) -> datetime:
    return _EPOCH + min(time, _LAST_TIME) * _MICROSECOND


def to_time(name: str, moment: datetime) -> int:
    if moment.utcoffset() is None:
        raise ValueError(f"{name} must be an aware datetime, such as datetime.now(UTC)")
    return (moment - _EPOCH) // _MICROSECOND


def due_time(delay: "Duration | datetime") -> int:
    if isinstance(delay, datetime):
        return to_time("delay", delay)
    return now() + round(min(seconds("delay", delay) * 1e6, _LAST_TIME))


def hash_key(key: str) -> int:
    """The 64-bit FNV-1a, but never 0."""
    result = 0xCBF29CE484222325
    for byte in key.encode():
        result = (result ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return result or 1


def pack_item(
    codec: str,
    body: bytes,
    key: str | None,
    headers: Mapping[str, str] | None,
    delay: "Duration | datetime | None",
    dedup_id: str | None,
) -> bytes:
    flags = CODECS.index(codec) if codec in CODECS else _NAMED_CODEC
    fields = TEXT.pack(codec) if flags == _NAMED_CODEC else b""
    if key is not None:
        flags |= KEY
        fields += _pack_text("key", key)
    if headers is not None and (packed := _pack_headers(headers)):
        flags |= HEADERS
        fields += BYTES.pack(packed)
    if delay is not None and (isinstance(delay, datetime) or seconds("delay", delay)):
        flags |= DUE
        fields += TIME.pack(due_time(delay))
    if dedup_id is not None:
        if dedup_id == "":
            raise ValueError("dedup_id must not be empty")
        flags |= DEDUP_ID
        fields += _pack_text("dedup_id", dedup_id)
    return bytes((flags,)) + fields + body


def _pack_text(name: str, text: object, limit: int = _MAX_TEXT_BYTES) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be text, not {type(text).__name__}")
    if len(data := text.encode()) > limit:
        raise ValueError(f"{name} must be at most {limit} bytes, not {len(data)}")
    return BYTES.pack(data)


def _pack_headers(headers: object) -> bytes:
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a mapping, not {type(headers).__name__}")
    texts = (text for pair in headers.items() for text in pair)
    packed = b"".join(_pack_text("each part of headers", text, _MAX_HEADER_BYTES) for text in texts)
    if len(packed) > _MAX_HEADER_BYTES:
        raise ValueError(f"headers must be at most {_MAX_HEADER_BYTES} bytes, not {len(packed)}")
    return packed


class Fields(NamedTuple):
    codec: str
    key: str | None
    headers: bytes
    due: int | None
    dedup_id: str | None
    body: bytes


def unpack_item(record: bytes) -> Fields:
    source = BytesIO(record)
    flags = source.read(1)[0]
    return Fields(
        TEXT.read(source) if flags & 3 == _NAMED_CODEC else CODECS[flags & 3],
        TEXT.read(source) if flags & KEY else None,
        BYTES.read(source) if flags & HEADERS else b"",
        TIME.read(source) if flags & DUE else None,
        TEXT.read(source) if flags & DEDUP_ID else None,
        source.read(),
    )


def value_of(record: bytes, values: Values) -> Any:
    if (flags := record[0]) < _NAMED_CODEC:
        return values.decode(CODECS[flags], record[1:]) if flags else record[1:]
    fields = unpack_item(record)
    return values.decode(fields.codec, fields.body)


class Record(Generic[T]):
    """A stored message."""

    __slots__ = ("_record", "_time", "_values", "position")

    def __init__(self, position: int, time: int, record: bytes, values: Values) -> None:
        self.position = position
        self._time = time
        self._record = record
        self._values = values

    @property
    def value(self) -> T:
        value: T = value_of(self._record, self._values)
        return value

    @property
    def raw(self) -> bytes:
        return unpack_item(self._record).body

    @property
    def codec(self) -> str:
        return unpack_item(self._record).codec

    @property
    def key(self) -> str | None:
        return unpack_item(self._record).key

    @property
    def headers(self) -> dict[str, str]:
        packed = unpack_item(self._record).headers
        source, headers = BytesIO(packed), {}
        while source.tell() < len(packed):
            name = TEXT.read(source)
            headers[name] = TEXT.read(source)
        return headers

    @property
    def timestamp(self) -> datetime:
        return to_datetime(self._time)

    @property
    def due(self) -> datetime | None:
        due = unpack_item(self._record).due
        return None if due is None else to_datetime(due)

    @property
    def dedup_id(self) -> str | None:
        return unpack_item(self._record).dedup_id


class DeadLetter(Record[T]):
    """A message that a group has given up on. If its bytes were damaged, `raw` raises `Corrupt`."""

    __slots__ = ("_damage", "attempts", "failures", "group", "queue")

    queue: str
    group: str
    attempts: int
    failures: list[Failure]
    _damage: Corrupt | None

    @property
    def raw(self) -> bytes:
        if self._damage:
            raise self._damage
        return super().raw

    @property
    def value(self) -> T:
        if self._damage:
            raise self._damage
        return super().value

"""A message as a record of the items journal: a byte of flags, optional fields, and the body."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from io import BytesIO
from typing import Any, NamedTuple, NoReturn

from stowq._backend.front import backend, messages
from stowq._backend.front.arguments import Attributes
from stowq._errors import TooLarge, Unsupported
from stowq._queue.codec import RAW, Values
from stowq._units import Delay
from stowq.pure._encoding import BYTES, I8, TEXT, TIME, U64, row

# The two lowest bits of the flags are an index into `_CODECS`, or say that a name follows.
KEY, HEADERS, DUE, DEDUP_ID, LANE, EXPIRES = 4, 8, 16, 32, 64, 128
_CODECS = (RAW, "msgpack", "json")
_NAMED_CODEC = 3
_MAX_HEADER_BYTES = 256 << 10
_CAUSE = row(U64, U64, U64)


def refuse(feature: str) -> NoReturn:
    raise Unsupported(f"stowq.pure leaves out {feature}: use stowq.Queue")


def hash_key(key: str) -> int:
    """The 64-bit FNV-1a, but never 0."""
    result = 0xCBF29CE484222325
    for byte in key.encode():
        result = (result ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return result or 1


def hash_name(name: str | None) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little") if name else 0


class Fields(NamedTuple):
    codec: str
    key: str | None
    headers: bytes
    due: int | None
    dedup_id: str | None
    priority: int
    tenant: str | None
    expires: int | None
    body: bytes

    @property
    def key_hash(self) -> int | None:
        return None if self.key is None else hash_key(self.key)

    def since(self, stored: int) -> int:
        """When a message that was stored at that time is due."""
        return stored if self.due is None else max(stored, self.due)


def _read_dedup_id(source: BytesIO) -> str | None:
    """An empty one says that a cause follows, and then the real one if there is any."""
    if not (name := TEXT.read(source)):
        _CAUSE.read(source)
        name = TEXT.read(source)
    return name or None


def unpack_item(record: bytes) -> Fields:
    source = BytesIO(record)
    flags = source.read(1)[0]
    return Fields(
        TEXT.read(source) if flags & 3 == _NAMED_CODEC else _CODECS[flags & 3],
        TEXT.read(source) if flags & KEY else None,
        BYTES.read(source) if flags & HEADERS else b"",
        TIME.read(source) if flags & DUE else None,
        _read_dedup_id(source) if flags & DEDUP_ID else None,
        I8.read(source) if flags & LANE else 0,
        TEXT.read(source) or None if flags & LANE else None,
        TIME.read(source) if flags & EXPIRES else None,
        source.read(),
    )


class ItemCodec(backend.Encoder):
    """Values to records and back. The front's `stored` is a record with its time."""

    def __init__(self, values: Values, options: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._max_bytes: int = options["max_item_bytes"]
        self._is_limited = (options["max_items"], options["max_bytes"]) != (None, None)
        # Up to this length, `bytes` with no options need no check and have no flags.
        self._longest_plain = -1 if values.typed or self._is_limited else self._max_bytes

    def prepare(
        self,
        value: object,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        priority: int = 0,
        tenant: str | None = None,
        expires: Delay = None,
    ) -> Any:
        is_plain = key is None and headers is None and delay is None and dedup_id is None
        is_plain = is_plain and tenant is None and expires is None
        is_plain = is_plain and type(priority) is int and not priority
        if is_plain and type(value) is bytes and len(value) <= self._longest_plain:
            return b"\0" + value
        return super().prepare(value, key, headers, delay, dedup_id, priority, tenant, expires)

    def prepare_items(self, items: Iterable[object], atomic: bool) -> list[bytes]:
        longest, prepare = self._longest_plain, self.prepare_item
        return [b"\0" + i if type(i) is bytes and len(i) <= longest else prepare(i) for i in items]

    def pack(self, codec: str, body: bytes, attributes: Attributes | None) -> bytes:
        if self._is_limited:
            refuse("writing to a queue that has max_items or max_bytes")
        if (size := len(body)) > self._max_bytes:
            raise TooLarge(f"the value takes {size} bytes, and max_item_bytes is {self._max_bytes}")
        flags = _CODECS.index(codec) if codec in _CODECS else _NAMED_CODEC
        fields = TEXT.pack(codec) if flags == _NAMED_CODEC else b""
        key, headers, due, dedup_id, priority, tenant, expires = attributes or Attributes()
        if key is not None:
            flags |= KEY
            fields += TEXT.pack(key)
        if headers:
            packed = b"".join(TEXT.pack(text) for pair in headers.items() for text in pair)
            if (size := len(packed)) > _MAX_HEADER_BYTES:
                raise ValueError(f"headers must be at most {_MAX_HEADER_BYTES} bytes, not {size}")
            flags |= HEADERS
            fields += BYTES.pack(packed)
        if due is not None:
            flags |= DUE
            fields += TIME.pack(due)
        if dedup_id is not None:
            flags |= DEDUP_ID
            fields += TEXT.pack(dedup_id)
        if priority or tenant is not None:
            flags |= LANE
            fields += I8.pack(priority) + TEXT.pack(tenant or "")
        if expires is not None:
            flags |= EXPIRES
            fields += TIME.pack(expires)
        return bytes((flags,)) + fields + body

    def fields(self, stored: tuple[int, bytes]) -> messages.Fields:
        codec, key, packed, due, dedup_id, priority, tenant, expires, body = unpack_item(stored[1])
        source, headers = BytesIO(packed), {}
        while source.tell() < len(packed):
            name = TEXT.read(source)
            headers[name] = TEXT.read(source)
        return messages.Fields(
            codec, body, key, headers, stored[0], due, dedup_id, priority, tenant, expires
        )

    def value(self, stored: tuple[int, bytes]) -> Any:
        record = stored[1]
        if (flags := record[0]) < _NAMED_CODEC:
            return self.values.decode(_CODECS[flags], record[1:]) if flags else record[1:]
        fields = unpack_item(record)
        return self.values.decode(fields.codec, fields.body)

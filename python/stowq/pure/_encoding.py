"""The postcard encoding. Bytes that are not of their type raise `ValueError`."""

from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache
from io import BytesIO
from typing import Any, NamedTuple


class Type(NamedTuple):
    pack: Callable[[Any], bytes]
    read: Callable[[BytesIO], Any]

    def unpack(self, data: bytes) -> Any:
        """Any bytes after the value are ignored."""
        return self.read(BytesIO(data))


# Lengths recur, and so do the positions, tokens and times of neighbouring events.
@lru_cache(maxsize=1024)
def varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def zigzag(number: int) -> bytes:
    return varint(number << 1 ^ number >> 63)


def _read_exactly(source: BytesIO, length: int) -> bytes:
    data = source.read(min(length, 1 << 32))
    if len(data) != length:
        raise ValueError("it ends too soon")
    return data


def _read_byte(source: BytesIO) -> int:
    return _read_exactly(source, 1)[0]


def _read_varint(source: BytesIO) -> int:
    number = shift = 0
    while shift < 64 and (digit := source.read(1)):
        number |= (digit[0] & 0x7F) << shift
        if digit[0] < 0x80:
            return number
        shift += 7
    raise ValueError("a number does not end")


def _read_zigzag(source: BytesIO) -> int:
    number = _read_varint(source)
    return number >> 1 ^ -(number & 1)


U8 = Type(lambda number: bytes((number,)), _read_byte)
I8 = Type(
    lambda number: number.to_bytes(signed=True),
    lambda source: int.from_bytes(_read_exactly(source, 1), signed=True),
)
BOOL = Type(U8.pack, lambda source: bool(_read_byte(source)))
U64 = Type(varint, _read_varint)
I64 = TIME = Type(zigzag, _read_zigzag)
BYTES = Type(
    lambda data: varint(len(data)) + data,
    lambda source: _read_exactly(source, _read_varint(source)),
)
TEXT = Type(lambda text: BYTES.pack(text.encode()), lambda source: BYTES.read(source).decode())


def optional(inner: Type) -> Type:
    return Type(
        lambda value: b"\0" if value is None else b"\1" + inner.pack(value),
        lambda source: inner.read(source) if _read_byte(source) else None,
    )


def many(inner: Type) -> Type:
    return Type(
        lambda values: varint(len(values)) + b"".join(map(inner.pack, values)),
        lambda source: [inner.read(source) for _ in range(_read_varint(source))],
    )


def row(*types: Type) -> Type:
    """A structure, as a tuple."""
    return Type(
        lambda values: b"".join([t.pack(value) for t, value in zip(types, values, strict=True)]),
        lambda source: tuple([t.read(source) for t in types]),
    )


def structure(kind: Any, *types: Type) -> Type:
    """A structure, as the dataclass `kind`."""
    names, inner = [field.name for field in fields(kind)], row(*types)
    return Type(
        lambda value: inner.pack([getattr(value, name) for name in names]),
        lambda source: kind(*inner.read(source)),
    )


def choice(*variants: tuple[Type, ...]) -> Type:
    """A choice, as a tuple of the variant's number and its fields."""
    rows = [row(*types) for types in variants]

    def read(source: BytesIO) -> tuple[Any, ...]:
        number = _read_varint(source)
        if number >= len(rows):
            raise ValueError(f"there is no variant {number}")
        return (number, *rows[number].read(source))

    return Type(lambda value: varint(value[0]) + rows[value[0]].pack(value[1:]), read)

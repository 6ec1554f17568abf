"""Section headers and frames: making them, and finding them in a file."""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from io import BytesIO
from itertools import accumulate, chain
from typing import NamedTuple

import zstandard
from crc32c import crc32c

from stowq._os.files import read_at
from stowq._queue.codec import TOMBSTONE
from stowq.pure._encoding import TEXT, U64, varint
from stowq.pure._manifest import VERSION, Section, with_crc

SECTION_HEADER = 32
LAST, COMPRESSED, HAS_DUE, HAS_DEDUP_ID, OUT_OF_ORDER = 1, 2, 4, 8, 16
HAS_LANE, HAS_EXPIRY, HAS_TOMBSTONE = 32, 64, 128
TAGS = HAS_DUE | HAS_DEDUP_ID | OUT_OF_ORDER | HAS_LANE | HAS_EXPIRY | HAS_TOMBSTONE
_TOMBSTONE = TEXT.pack(TOMBSTONE)

_HEADER = struct.Struct("<IIIHBBQQq")
_CHECKED = struct.Struct("<QQIIHBBQQq")  # the salt, the offset, and the header after its CRC
_SEED = struct.Struct("<QQ")
_HEADER_BYTES = _HEADER.size
_MARKER, _MARKER_OFFSET = 0xF7, 15
_FRAME_BYTES = 32 << 10
_SEARCH_BYTES = 16 << 10


class Frame(NamedTuple):
    """A good header. The frame's bytes end at `limit`, and its positions at `end`."""

    offset: int
    limit: int
    first: int
    end: int
    flags: int
    durable: int
    time: int
    body_crc: int


def section_header(section: Section) -> bytes:
    return with_crc(struct.pack("<8sIQQ", b"stowqsec", VERSION, section.salt, section.first))


def pack_batch(
    section: Section,
    records: list[bytes],
    durable: int,
    time: int,
    compressor: zstandard.ZstdCompressor | None = None,
    tagged: bool = False,
) -> tuple[bytes, int]:
    """The frames that append `records` to `section`, and the union of their flags.

    `tagged` says that the records are items, whose flags may call for tags.
    """
    offset, first = section.length, section.end
    end, union, pieces = first + len(records), 0, list[bytes]()
    for part in (records,) if len(records) == 1 else _split(records):
        count = len(part)
        flags = LAST if first + count == end else 0
        if time < section.newest:
            flags |= OUT_OF_ORDER
        if tagged:
            for record in part:
                flags |= record[0] >> 2 & (HAS_DUE | HAS_DEDUP_ID)
                flags |= record[0] >> 1 & (HAS_LANE | HAS_EXPIRY)
                if record[0] & 3 == 3 and record.startswith(_TOMBSTONE, 1):
                    flags |= HAS_TOMBSTONE
        if count == 1:
            body = varint(len(part[0])) + part[0]
        else:
            lengths = map(varint, map(len, part))
            body = b"".join(chain.from_iterable(zip(lengths, part, strict=True)))
        if compressor and len(smaller := compressor.compress(body)) + 4 < len(body):
            body = len(body).to_bytes(4, "little") + smaller
            flags |= COMPRESSED
        checked = _CHECKED.pack(
            section.salt, offset, crc32c(body), len(body), count, flags, _MARKER, first, durable,
            time,
        )  # fmt: skip
        pieces += (crc32c(checked).to_bytes(4, "little"), checked[16:], body)
        offset += _HEADER_BYTES + len(body)
        first += count
        union |= flags
    return b"".join(pieces), union


def _split(records: list[bytes]) -> list[list[bytes]]:
    # No record is empty, so a frame's count always fits its two bytes.
    if sum(map(len, records)) <= _FRAME_BYTES:
        return [records]
    sizes = list(accumulate(map(len, records), initial=0))
    parts, start = [], 0
    while start < len(records):
        stop = bisect_left(sizes, sizes[start] + _FRAME_BYTES, start + 1)
        parts.append(records[start:stop])
        start = stop
    return parts


def _parse(header: bytes, salt: int, offset: int) -> Frame | None:
    if len(header) < _HEADER_BYTES:
        return None
    crc, body_crc, length, count, flags, marker, first, durable, time = _HEADER.unpack(header)
    if marker != _MARKER or crc != crc32c(_SEED.pack(salt, offset) + header[4:]):
        return None
    limit = offset + _HEADER_BYTES + length
    return Frame(offset, limit, first, first + count, flags, durable, time, body_crc)


def next_frame(fd: int, salt: int, offset: int, limit: int) -> Frame | None:
    """The first good header that starts from `offset` to just before `limit`."""
    if offset < limit and (frame := _parse(read_at(fd, _HEADER_BYTES, offset), salt, offset)):
        return frame
    while offset < limit and (block := read_at(fd, _SEARCH_BYTES + _HEADER_BYTES, offset)):
        at, stop = -1, min(_SEARCH_BYTES, limit - offset) + _MARKER_OFFSET
        while (at := block.find(_MARKER, max(at + 1, _MARKER_OFFSET), stop)) >= 0:
            start = at - _MARKER_OFFSET
            if frame := _parse(block[start : start + _HEADER_BYTES], salt, offset + start):
                return frame
        offset += _SEARCH_BYTES
    return None


def frames(fd: int, salt: int, offset: int, limit: int) -> Iterator[Frame]:
    """Every good header from `offset` on, going past bad ones."""
    while frame := next_frame(fd, salt, offset, limit):
        yield frame
        offset = frame.limit


def offset_before(fd: int, section: Section, position: int) -> int:
    """Where a frame starts that is not after the one with `position`, found by halving."""
    low, high = SECTION_HEADER, section.length
    while position > section.first and high - low > 512:
        middle = (low + high) // 2
        frame = next_frame(fd, section.salt, middle, high)
        if frame and frame.first <= position:
            low = frame.offset
        else:
            high = middle
    return low


def read_records(fd: int, frame: Frame, longest: int) -> list[bytes] | None:
    """The records of `frame`, or None if its body is bad or longer than `longest`."""
    length = frame.limit - frame.offset - _HEADER_BYTES
    if length > longest:
        return None
    body = read_at(fd, length, frame.offset + _HEADER_BYTES)
    if len(body) != length or crc32c(body) != frame.body_crc:
        return None
    try:
        if frame.flags & COMPRESSED:
            length = int.from_bytes(body[:4], "little")
            if length > longest:
                return None
            body = zstandard.ZstdDecompressor().stream_reader(body[4:]).read(length + 1)
        records, at = [], 0
        for _ in range(frame.end - frame.first):
            # Lengths of one or two bytes are read in place: this loop runs for every message.
            size = body[at]
            if size < 0x80:
                at += 1
            elif (second := body[at + 1]) < 0x80:
                size += (second - 1) << 7
                at += 2
            else:
                source = BytesIO(body[at : at + 10])
                size = U64.read(source)
                at += source.tell()
            records.append(body[at : at + size])
            at += size
    except (IndexError, ValueError, zstandard.ZstdError):
        return None
    return records if at == len(body) == length else None

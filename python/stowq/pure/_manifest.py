"""The manifest: the options, the journals and their sections."""

from dataclasses import dataclass
from typing import Any

from crc32c import crc32c

from stowq._errors import Unsupported
from stowq.pure import _encoding as e

VERSION = 2
ITEMS, IDS, STANDBY, GROUP, INDEX, CAUSES = range(6)
_PREFIXES = {ITEMS: "items", IDS: "ids", INDEX: "index", CAUSES: "causes"}
_MAGIC = b"stowqman"
_DEFAULTS = {
    "overflow": 0,
    "max_item_bytes": 64 << 20,
    "keep": 0,
    "dedup_window": 300_000_000,
    "section_bytes": 64 << 20,
} | dict.fromkeys((
    "max_items", "max_bytes", "max_age", "max_dead", "compression", "items_per_section",
    "_keep_items", "_floor", "_retry_room", "_kinds", "_complete", "_compact", "_partitions",
    "_fence",
))  # fmt: skip
OPTION_RANGES = {
    "overflow": range(3),
    "max_item_bytes": range(1, (1 << 30) + 1),
    "compression": range(1, 23),
    "section_bytes": range(1 << 10, (4 << 30) + 1),
    "items_per_section": range(1, 1 << 63),
    "_kinds": range(1, 2),
    "_complete": range(1, 2),
    "_compact": range(1, 2),
    "_partitions": range(1, 1 << 61),
}


@dataclass(slots=True, eq=False)
class Section:
    salt: int
    first: int
    end: int
    count: int
    length: int
    created: int
    newest: int = 0
    tags: int = 0
    unsettled_since: tuple[int, int] | None = None


@dataclass(slots=True, eq=False)
class Listing:
    """What the manifest says of one journal."""

    id: int
    slot: int
    role: tuple[Any, ...]
    section_limit: int
    sections: list[Section]

    def file_name(self, section: Section) -> str:
        prefix = _PREFIXES.get(self.role[0], f"ledger{self.id}")
        return f"{prefix}-{section.first:020}-{section.salt:016x}.sec"


@dataclass(slots=True)
class Manifest:
    options: list[tuple[str, int | None]]
    largest_item: int
    ceiling: int
    pruned: int
    torn_tails: int
    settled: bool
    next_journal: int
    journals: list[Listing]

    def options_in_force(self) -> dict[str, Any]:
        return _DEFAULTS | {name: value for name, value in self.options if value is not None}


_SECTION = e.structure(
    Section, e.U64, e.U64, e.U64, e.U64, e.U64, e.TIME, e.TIME, e.U8,
    e.optional(e.row(e.U64, e.TIME)),
)  # fmt: skip
_ROLE = e.choice((), (), (), (e.TEXT, e.optional(e.U64)), (), ())
_LISTING = e.structure(Listing, e.U64, e.U64, _ROLE, e.U64, e.many(_SECTION))
_OPTIONS = e.many(e.row(e.TEXT, e.optional(e.I64)))
_MANIFEST = e.structure(
    Manifest, _OPTIONS, e.U64, e.U64, e.U64, e.U64, e.BOOL, e.U64, e.many(_LISTING)
)


def with_crc(data: bytes) -> bytes:
    return data + crc32c(data).to_bytes(4, "little")


def pack_manifest(manifest: Manifest) -> bytes:
    return with_crc(_MAGIC + VERSION.to_bytes(4, "little") + _MANIFEST.pack(manifest))


def version_of(manifest: bytes) -> int:
    return int.from_bytes(manifest[8:12], "little")


def unpack_manifest(data: bytes, path: str) -> Manifest:
    if not data.startswith(_MAGIC) or with_crc(data[:-4]) != data:
        raise ValueError("its checksum is wrong")
    if (version := version_of(data)) > VERSION:
        raise Unsupported(
            f"the queue {path} has format version {version}, and this stowq reads up to "
            f"version {VERSION}: upgrade stowq"
        )
    manifest: Manifest = _MANIFEST.unpack(data[12:-4])
    for name, value in manifest.options:
        allowed = OPTION_RANGES.get(name, range(1 << 63))
        if name not in _DEFAULTS or (value is not None and value not in allowed):
            raise Unsupported(
                f"the queue {path} has {name!r} set to {value}, which this stowq does not know: "
                "upgrade stowq"
            )
    return manifest

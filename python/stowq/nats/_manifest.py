"""A queue's options and groups: one value in the bucket, replaced by compare-and-set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from stowq._errors import Unsupported
from stowq._queue.options import from_stored, to_stored

DEFAULT_GROUP = "default"

_DEFAULTS: dict[str, Any] = {
    "max_items": None,
    "max_bytes": None,
    "max_age": None,
    "overflow": "block",
    "max_item_bytes": "64MiB",
    "max_dead": None,
    "keep": 0,
    "dedup_window": 300,
    "compression": None,
    "section_bytes": "64MiB",
    "items_per_section": None,
}
_AT_LEAST_ONE = ("max_items", "max_bytes", "max_age", "max_item_bytes")
_GROUP_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_MAX_SUSPECTS = 256
# The shortest and the longest duplicate window that a server takes, in microseconds.
_WINDOW_RANGE = (100_000, 2**63 // 1000 // 2)
_RESEND_WINDOW = 120_000_000


class Group(msgspec.Struct):
    id: str
    start: int
    generation: int = 0
    """Counts seeks. A consumer's start is fixed, so each of them makes a new one."""
    passed: int = 0
    """Messages that the consumers of earlier generations had finished with."""
    paused: bool = False
    private: bool = False
    cancelled: list[int] = []
    cancelled_below: int = 0
    """A first delivery has a note only if it is in `cancelled`, or below this."""

    def mark_cancelled(self, position: int) -> None:
        self.cancelled = sorted({*self.cancelled, position})
        if len(self.cancelled) > _MAX_SUSPECTS:
            self.cancelled_below = max(self.cancelled_below, self.cancelled.pop(0) + 1)


class Manifest(msgspec.Struct):
    options: dict[str, int | None] = {}
    """Those that were given, in the units of `to_stored`."""
    groups: dict[str, Group] = {}
    floor: int = 1
    """What is below is gone, or may be purged at any moment: no group or replay starts there."""
    settled: int = 1
    """Where a topic's last group had got when it was removed. It counts while there is no group."""
    pruned: bool = False
    dropped: int = 0
    """By a limit, while there was no group."""
    retried: int = 0
    """Messages in the stream that only stand for retried dead letters."""

    @property
    def unclaimed(self) -> int:
        """The first position that waits for a group, while there is none."""
        return max(self.floor, self.settled)

    def stored_options(self) -> dict[str, int | None]:
        return to_stored(_DEFAULTS) | self.options

    def set_options(self, options: Mapping[str, int | None]) -> None:
        for name, value in options.items():
            if value is None and _DEFAULTS.get(name) is not None:
                self.options.pop(name, None)
            else:
                self.options[name] = value


class Limits:
    """A manifest's options, ready for use. Durations are in microseconds."""

    def __init__(self, manifest: Manifest) -> None:
        stored: dict[str, Any] = manifest.stored_options()
        self.max_items: int | None = stored["max_items"]
        self.max_bytes: int | None = stored["max_bytes"]
        self.max_age: int | None = stored["max_age"]
        self.max_item_bytes: int = stored["max_item_bytes"]
        self.max_dead: int | None = stored["max_dead"]
        self.keep: int = stored["keep"]
        self.keep_items: int | None = stored.get("_keep_items")
        self.retry_room: int = stored.get("_retry_room") or 0
        self.dedup_window: int = stored["dedup_window"]
        self.overflow: str = from_stored(stored)["overflow"]
        self.bounded = self.max_items is not None or self.max_bytes is not None
        self.drops_oldest = self.bounded and self.overflow == "drop_oldest"

    @property
    def server_window(self) -> int:
        """In nanoseconds. With no dedup of users' ids, ours still make a resend safe."""
        low, high = _WINDOW_RANGE
        return min(max(self.dedup_window or _RESEND_WINDOW, low), high) * 1000


def check_options(options: Mapping[str, int | None]) -> None:
    if options.get("compression") is not None:
        raise Unsupported(
            "compression is the server's to do on NATS: leave it out, and on NATS 2.10 or later "
            "set compression on the stream"
        )
    for name in _AT_LEAST_ONE:
        if options.get(name) == 0:
            raise ValueError(f"{name} must be more than 0, or None for no limit")


def check_group_name(name: str) -> None:
    if not _GROUP_NAME.fullmatch(name):
        raise ValueError(
            f"a group's name is 1 to 128 of the characters A-Z a-z 0-9 . _ -, not {name[:140]!r}"
        )


def adopt(manifest: Manifest, given: Mapping[str, int | None], holds_messages: bool) -> None:
    """Take on the options that a handle is opened with, unless that changes a live queue."""
    for name, value in given.items():
        if manifest.options.get(name, value) != value:
            stored, wanted = (
                from_stored({name: v}).get(name) for v in (manifest.options[name], value)
            )
            raise ValueError(
                f"the queue has {name}={stored!r}, not {wanted!r}: leave it out, or change it "
                "with configure"
            )
    new = given.keys() - manifest.options.keys()
    manifest.set_options(given)
    limits = Limits(manifest)
    dropping = {"max_age", "max_dead"}
    if limits.drops_oldest:
        dropping |= {"overflow", "max_items", "max_bytes"}
    if holds_messages and new & dropping:
        raise ValueError(
            f"{min(new & dropping)} could drop messages that the queue holds: set it with configure"
        )

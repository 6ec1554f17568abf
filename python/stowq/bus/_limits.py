"""A topic's options, as the stored options of each partition's queue."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stowq._queue.options import from_stored

if TYPE_CHECKING:
    from stowq._backend.bus import Settings
    from stowq.bus._options import TopicOptions

_DAY = 86_400
_KEEP_FOR_REPLAY = 7 * _DAY
KEEP_FOR_EVER = 100 * 365 * _DAY


def limits_of(options: TopicOptions) -> dict[str, Any]:
    count, age = options._max_count, options._max_age
    max_items = count if options._never_full else options.capacity
    return {
        "max_items": max_items,
        "overflow": "drop_oldest" if options._drops_oldest else options.overflow,
        "max_age": age,
        "max_dead": options.max_dead,
        "keep": age or (KEEP_FOR_EVER if count else _KEEP_FOR_REPLAY),
        "_keep_items": max_items if options._drops_oldest and max_items else count,
        "_retry_room": max_items,
    }


def settings_of(stored: Mapping[str, int | None]) -> Settings:
    """Settings that would leave a partition with the options `stored` keeping what it does."""
    limits, count = from_stored(stored), stored.get("_keep_items")
    settings = {"capacity": limits["max_items"], "max_dead": limits["max_dead"]}
    if limits["overflow"] != "drop_oldest":
        settings["overflow"] = "reject" if limits["overflow"] == "reject" else None
    elif count is None or limits["keep"] == _KEEP_FOR_REPLAY:
        settings["overflow"], count = "drop_oldest", None
    else:
        settings["capacity"] = None
    if count is not None or limits["max_age"] is not None:
        settings["retention"] = {"count": count, "age": limits["max_age"]}
    return {name: value for name, value in settings.items() if value is not None}

"""A stream's counts, from its queue, so that they are the same in every process."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from stowq._errors import NotFound
from stowq._reports import Stats
from stowq.streams._stream import Stream


class Counts(NamedTuple):
    received: int
    relayed: int
    failed: int
    stored: int
    disk_bytes: int
    relays: dict[int, Stats]


def read_counts(stream: Stream) -> Counts:
    """It blocks."""
    queue, settings, relays = stream.queue, stream.settings, {}
    for number, relay in settings.relays.items():
        with suppress(NotFound):  # Deleted just now.
            relays[number] = queue.stats(relay.group)
    whole = next(iter(relays.values()), None) or queue.stats()
    return Counts(
        received=whole.enqueued,
        relayed=settings.past_relayed + sum(each.acked for each in relays.values()),
        failed=settings.past_failed + sum(each.dead_lettered for each in relays.values()),
        stored=queue._inner.count(0, queue._inner.locate("latest")),
        disk_bytes=whole.disk_bytes,
        relays=relays,
    )

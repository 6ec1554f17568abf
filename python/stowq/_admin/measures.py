"""Counts and rates, as `stats`, the dashboard and the metrics report them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from stowq._admin.store import DEFAULT_GROUP, Lane, Store
from stowq._reports import Stats

_PER_GROUP = ("ready", "delayed", "in_flight", "dead", "dropped", "acked", "dead_lettered")
_PER_QUEUE = ("enqueued", "disk_bytes", "torn_tails")
_RATE_WINDOW = 10


@dataclass(frozen=True)
class Measure:
    """One group's counts. `group` is None for a topic or a stream that nobody reads yet."""

    queue: str
    group: str | None
    stats: Stats

    @property
    def lag(self) -> int:
        """Messages that the group has yet to settle."""
        return self.stats.ready + self.stats.delayed + self.stats.in_flight

    def fields(self) -> dict[str, Any]:
        return {"queue": self.queue, "group": self.group, **asdict(self.stats), "lag": self.lag}


def measure_queue(store: Store, name: str) -> list[Measure]:
    """The counts of each group of the queue `name`, or none if it has been deleted."""
    with store.unless_deleted(name):
        measures = _of_lanes([Lane(name, group, store) for group in store.groups(name)])
        return measures or [Measure(name, None, store.queue(name).stats(DEFAULT_GROUP))]
    return []


def _of_lanes(lanes: Sequence[Lane]) -> list[Measure]:
    measures = []
    for lane in lanes:
        with lane.unless_deleted():
            measures.append(Measure(lane.name, lane.group, lane.queue.stats(lane.group)))
    return measures


def measure(store: Store, wanted: str | None = None, group: str | None = None) -> list[Measure]:
    """The counts of every group, or only of those asked for."""
    if group is None:
        return [each for name in store.names(wanted) for each in measure_queue(store, name)]
    return _of_lanes(store.lanes(wanted, group))


def survey(store: Store) -> tuple[list[Measure], dict[str, Exception]]:
    """For a monitor: the counts that can be read now, and the error of each queue that cannot."""
    store.refresh()
    measures: list[Measure] = []
    errors: dict[str, Exception] = {}
    for name in store.names():
        try:
            measures += measure_queue(store, name)
        except Exception as error:
            errors[name] = error
            store.forget(name)
    return measures, errors


def totals(measures: Sequence[Measure]) -> dict[str, Any]:
    """Sums over the groups. What belongs to a queue counts once, and the age is the greatest."""
    queues = {each.queue: each.stats for each in measures}.values()
    ages = [each.stats.oldest_age for each in measures if each.stats.oldest_age is not None]
    return {
        **{name: sum(getattr(each.stats, name) for each in measures) for name in _PER_GROUP},
        **{name: sum(getattr(stats, name) for stats in queues) for name in _PER_QUEUE},
        "lag": sum(each.lag for each in measures),
        "oldest_age": max(ages, default=None),
        "paused": any(each.stats.paused for each in measures),
    }


@dataclass(frozen=True)
class Flow:
    """Messages per second, and the seconds until none is ready, or None if they are not falling."""

    enqueue_rate: float
    ack_rate: float
    time_to_drain: float | None


class Flows:
    """Turns successive measures into rates over the last ten seconds."""

    def __init__(self) -> None:
        self._history: dict[tuple[str, str | None], deque[tuple[float, Measure]]] = {}

    def update(self, latest: Measure) -> Flow | None:
        """The group's flow, or None at its first measure."""
        now = time.monotonic()
        history = self._history.setdefault((latest.queue, latest.group), deque())
        while len(history) > 1 and now - history[0][0] > _RATE_WINDOW:
            history.popleft()
        history.append((now, latest))
        then, first = history[0]
        if first is latest:
            return None
        seconds, ready = now - then, latest.stats.ready
        falling = (first.stats.ready - ready) / seconds
        return Flow(
            (latest.stats.enqueued - first.stats.enqueued) / seconds,
            (latest.stats.acked - first.stats.acked) / seconds,
            ready / falling if falling > 0 else None if ready else 0,
        )

"""Prometheus metrics for a queue, bus, tasks or streams directory."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stowq._admin.measures import Measure, survey
from stowq._admin.store import Store
from stowq._backend.location import remote, shown
from stowq._errors import Error, missing_extra

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ModuleNotFoundError as error:
    raise missing_extra("metrics", "stowq.metrics") from error

__all__ = ["Collector"]

_log = logging.getLogger("stowq.metrics")


class _Series(NamedTuple):
    name: str
    summary: str
    read: Callable[[Measure], float]


_OF_A_GROUP = (
    _Series("ready_messages", "Messages that wait for a reader.", lambda m: m.stats.ready),
    _Series("delayed_messages", "Messages that are not yet due.", lambda m: m.stats.delayed),
    _Series("in_flight_messages", "Messages that readers hold.", lambda m: m.stats.in_flight),
    _Series("dead_letters", "Messages that the group has given up on.", lambda m: m.stats.dead),
    _Series("lag_messages", "Messages that the group has yet to settle.", lambda m: m.lag),
    _Series(
        "oldest_age_seconds",
        "How long the oldest ready message has waited; 0 if none is ready.",
        lambda m: m.stats.oldest_age or 0,
    ),
    _Series("paused", "1 while delivery is paused.", lambda m: m.stats.paused),
    _Series("acked_total", "Messages acked.", lambda m: m.stats.acked),
    _Series("dead_lettered_total", "Dead letters made.", lambda m: m.stats.dead_lettered),
    _Series("dropped_total", "Messages that a limit has dropped.", lambda m: m.stats.dropped),
)
_OF_A_QUEUE = (
    _Series("enqueued_total", "Messages stored.", lambda m: m.stats.enqueued),
    _Series("disk_bytes", "The size of the queue's files.", lambda m: m.stats.disk_bytes),
    _Series(
        "torn_tails_total", "Unconfirmed writes cut by recovery.", lambda m: m.stats.torn_tails
    ),
)


class _Reading(NamedTuple):
    directory: str
    measures: list[Measure]
    whole: bool


class Collector(registry.Collector):
    """Reads the directories at each scrape, so one collector reports for all their processes.

    It creates nothing and keeps nothing open. What cannot be read shows as `stowq_up 0`.
    """

    def __init__(self, *locations: str | os.PathLike[str]) -> None:
        if not locations:
            raise TypeError("Collector needs at least one directory")
        places = (os.fspath(each) if remote(each) else os.path.abspath(each) for each in locations)
        self._locations = list(dict.fromkeys(places))

    def describe(self) -> Iterator[Metric]:
        return _families([])

    def collect(self) -> Iterator[Metric]:
        return _families([_read(location) for location in self._locations])


def _read(location: str) -> _Reading:
    try:
        with Store(location) as store:
            measures, errors = survey(store)
    except (Error, OSError) as error:
        measures, errors = [], {"": error}
    for problem in errors.values():
        _log.warning("cannot read all of %s: %s", shown(location), problem)
    return _Reading(shown(location), measures, not errors)


def _families(readings: list[_Reading]) -> Iterator[Metric]:
    up = GaugeMetricFamily("stowq_up", "1 if every queue could be read.", labels=["directory"])
    of_groups: dict[tuple[str, ...], Measure] = {}
    for directory, measures, whole in readings:
        up.add_metric([directory], whole)
        for each in measures:
            name, _, partition = each.queue.partition("/")
            of_groups[directory, name, partition, each.group or ""] = each
    yield up
    of_queues = {labels[:-1]: each for labels, each in of_groups.items()}
    for series in _OF_A_GROUP:
        yield _family(series, ["directory", "queue", "partition", "group"], of_groups)
    for series in _OF_A_QUEUE:
        yield _family(series, ["directory", "queue", "partition"], of_queues)


def _family(series: _Series, names: list[str], measures: dict[tuple[str, ...], Measure]) -> Metric:
    kind = CounterMetricFamily if series.name.endswith("_total") else GaugeMetricFamily
    family = kind(f"stowq_{series.name}", series.summary, labels=names)
    for labels, each in measures.items():
        family.add_metric(labels, series.read(each))
    return family

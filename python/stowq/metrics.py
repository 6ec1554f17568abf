"""Prometheus metrics for a queue, bus, tasks or streams directory."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from stowq._admin.stats import read_stats
from stowq._admin.store import Store
from stowq._backend.location import remote, shown
from stowq._errors import Error, Stalled, missing_extra
from stowq._os.waiting import stall_timeout

try:
    from prometheus_client import Metric, registry

    from stowq._prometheus import families
except ModuleNotFoundError as error:
    raise missing_extra("metrics", "stowq.metrics") from error

__all__ = ["Collector"]

_log = logging.getLogger("stowq.metrics")


class Collector(registry.Collector):
    """A `prometheus_client` collector that reads directories at each scrape.

    One collector reports for all the processes that use them. It creates nothing and keeps nothing
    open. A directory that cannot be read shows as `stowq_up 0`, and a queue whose lock is held by a
    stopped process also as `stowq_stalled 1`; one thread then waits for that queue.

    Args:
        *locations: Queue, bus, tasks or streams directories, or their URLs. They need not exist.

    Raises:
        TypeError: No location was given.
    """

    def __init__(self, *locations: str | os.PathLike[str]) -> None:
        if not locations:
            raise TypeError("Collector needs at least one directory")
        places = (os.fspath(each) if remote(each) else os.path.abspath(each) for each in locations)
        self._locations = list(dict.fromkeys(places))

    def describe(self) -> Iterator[Metric]:
        """List the metrics without samples, so that registering the collector reads nothing."""
        return _scrape([])

    def collect(self) -> Iterator[Metric]:
        """Read every directory now. What cannot be read is logged, and hides nothing else.

        Returns:
            Each metric, with a sample for each directory, queue or group.
        """
        return _scrape(self._locations)


def _scrape(locations: Sequence[str]) -> Iterator[Metric]:
    directories: dict[tuple[str, ...], dict[str, Any]] = {}
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    queues: dict[tuple[str, ...], dict[str, Any]] = {}
    for location in locations:
        directory = shown(location)
        try:
            with stall_timeout(0), Store(location) as store:
                counts, errors = read_stats(store)
        except (Error, OSError) as failure:
            counts, errors = [], {"": failure}
        directories[directory,] = {"up": not errors}
        for each in counts:
            labels = _labels(directory, each.queue)
            queues[labels] = groups[*labels, each.group or ""] = each.fields()
        for name, error in errors.items():
            if isinstance(error, Stalled):
                queues[_labels(directory, name)] = {"stalled": True}
            _log.warning("cannot read all of %s: %s", directory, error)
    yield from families("directory", directories)
    yield from families("group", groups)
    yield from families("queue", queues)


def _labels(directory: str, queue_name: str) -> tuple[str, ...]:
    name, _, partition = queue_name.partition("/")
    return directory, name, partition

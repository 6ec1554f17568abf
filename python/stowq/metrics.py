"""Prometheus metrics for any kind of stowq directory."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from stowq._admin.stats import MOST_TASKS, counts_by_task, read_stats, task_figures, worker_counts
from stowq._admin.store import Store
from stowq._backend.location import remote, shown
from stowq._errors import Error, Stalled, missing_extra
from stowq._os.waiting import stall_timeout
from stowq.tasks._store.reports import STATES

try:
    from prometheus_client import Metric, registry

    from stowq._prometheus import Subject, families
except ModuleNotFoundError as error:
    raise missing_extra("metrics", "stowq.metrics") from error

__all__ = ["Collector"]

_log = logging.getLogger("stowq.metrics")

_Readings = defaultdict[Subject, dict[tuple[str, ...], dict[str, Any]]]


class Collector(registry.Collector):
    """A `prometheus_client` collector that reads directories at each scrape.

    One collector reports for all the processes that use them. It keeps nothing open, and creates
    nothing but the index of jobs. A directory that cannot be read shows as `stowq_up 0`, and a
    queue whose lock is held by a stopped process also as `stowq_stalled 1`; one thread then waits
    for that queue.

    Args:
        *locations: Directories of any kind, or their URLs. They need not exist.

    Raises:
        TypeError: No location was given.
    """

    def __init__(self, *locations: str | os.PathLike[str]) -> None:
        if not locations:
            raise TypeError("Collector needs at least one directory")
        places = (os.fspath(each) if remote(each) else os.path.abspath(each) for each in locations)
        self._locations: dict[str, set[str]] = {place: set() for place in places}
        """Each with the tasks that have a label of their own."""

    def describe(self) -> Iterator[Metric]:
        """List the metrics without samples, so that registering the collector reads nothing."""
        return _scrape({})

    def collect(self) -> Iterator[Metric]:
        """Read every directory now. What cannot be read is logged, and hides nothing else.

        Returns:
            Each metric, with a sample for each directory, queue, group or task.
        """
        return _scrape(self._locations)


def _scrape(locations: Mapping[str, set[str]]) -> Iterator[Metric]:
    readings: _Readings = defaultdict(dict)
    for location, named in locations.items():
        directory = shown(location)
        errors: dict[str, Exception] = {}
        try:
            with stall_timeout(0), Store(location) as store:
                counts, errors = read_stats(store)
                for each in counts:
                    labels, fields = _labels(directory, each.queue), each.fields()
                    readings["queue"][labels] = fields
                    readings["group"][*labels, each.group or ""] = fields
                if store.kind == "tasks":
                    workers = worker_counts(store)
                    readings["application"][directory,] = {"workers": workers[None]}
                    for each in counts:
                        labels = _labels(directory, each.queue)
                        readings["queue"][labels]["workers"] = workers[each.queue]
                    if not errors:  # The index of jobs reads every queue.
                        _add_tasks(readings, directory, task_figures(store, named, MOST_TASKS))
                if store.kind == "broker":
                    for task, states in counts_by_task(store, counts).items():
                        for state, count in states.items():
                            readings["jobs"][directory, task, state] = {"messages": count}
        except (Error, OSError) as failure:
            errors[""] = failure
        readings["directory"][directory,] = {"up": not errors}
        for name, error in errors.items():
            if isinstance(error, Stalled):
                readings["queue"][_labels(directory, name)] = {"stalled": True}
            _log.warning("cannot read all of %s: %s", directory, error)
    for subject in ("directory", "group", "queue", "application", "task", "jobs"):
        yield from families(subject, readings[subject])


def _add_tasks(readings: _Readings, directory: str, tasks: Mapping[str, dict[str, Any]]) -> None:
    for task, figures in tasks.items():
        readings["task"][directory, task] = figures
        for state in STATES:
            readings["jobs"][directory, task, state] = {"count": figures[state]}


def _labels(directory: str, queue_name: str) -> tuple[str, ...]:
    name, _, partition = queue_name.partition("/")
    return directory, name, partition

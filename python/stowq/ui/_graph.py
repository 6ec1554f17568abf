"""The part of a workflow around one job, in columns. Its size does not grow with the workflow's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from stowq._errors import NotFound
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.reports import JobGraph, JobInfo

Side: TypeAlias = Literal[-1, 1]
"""Towards the jobs that one waits for, or towards those that wait for it."""

_SIDES: tuple[Side, Side] = (-1, 1)
_MOST_STEPS = 3
_MOST_IN_A_STEP = 6
# The job's own neighbours are chosen from more than are drawn, so that those in trouble show.
_CANDIDATES = 50
_URGENCY = ("dead", "cancelled", "running", "scheduled", "queued", "blocked", "succeeded")


class Rest(NamedTuple):
    """The neighbours on one side of the job `of` that are not drawn."""

    of: str
    side: Side
    number: int


class Neighbourhood:
    def __init__(self, store: JobStore, centre: JobInfo) -> None:
        self._store = store
        self._graphs = {centre.id: store.graph(*store.parse_id(centre.id), _CANDIDATES)}
        self.when = self._graphs[centre.id].when
        self.jobs = {centre.id: centre}
        self._sides: dict[str, int] = {centre.id: 0}
        for side in _SIDES:
            step = [centre]
            for _ in range(_MOST_STEPS):
                step = self._extend(step, side)
        self.edges = sorted(set(self._edges()))
        """Each is a job, and one that waits for it."""

    def columns(self) -> dict[str, int]:
        """The centre is in column 0, and every edge leads to a higher one."""
        columns = dict(self._sides)
        for _ in self.jobs:  # No path has more edges than there are jobs.
            for first, then in self.edges:
                if self._sides[then] > 0:
                    columns[then] = max(columns[then], columns[first] + 1)
                else:
                    columns[first] = min(columns[first], columns[then] - 1)
        return columns

    def rests(self) -> Iterator[Rest]:
        leaving = Counter(first for first, _ in self.edges)
        arriving = Counter(then for _, then in self.edges)
        for job_id, graph in self._graphs.items():
            hidden = graph.after_count - arriving[job_id], graph.dependant_count - leaving[job_id]
            for side, number in zip(_SIDES, hidden, strict=True):
                if number > 0:
                    yield Rest(job_id, side, number)

    def _extend(self, step: Sequence[JobInfo], side: Side) -> list[JobInfo]:
        """Add some of the jobs that are one edge further out than `step`, and return them."""
        near = (each for job in step for each in _beside(self._graphs[job.id], side))
        added = []
        for job in _most_urgent({each.id: each for each in near if each.id not in self.jobs}):
            with suppress(NotFound):  # It has just expired.
                place = self._store.parse_id(job.id)
                self._graphs[job.id] = self._store.graph(*place, _MOST_IN_A_STEP)
                self.jobs[job.id], self._sides[job.id] = job, side
                added.append(job)
        return added

    def _edges(self) -> Iterator[tuple[str, str]]:
        for job_id, graph in self._graphs.items():
            yield from ((each.id, job_id) for each in graph.after if each.id in self.jobs)
            yield from ((job_id, each.id) for each in graph.dependants if each.id in self.jobs)


def _beside(graph: JobGraph, side: Side) -> Iterable[JobInfo]:
    return graph.after if side < 0 else graph.dependants


def _most_urgent(jobs: dict[str, JobInfo]) -> list[JobInfo]:
    """They keep their order, so that the picture does not shuffle as jobs end."""
    chosen = sorted(jobs, key=lambda each: _URGENCY.index(jobs[each].state))[:_MOST_IN_A_STEP]
    return [job for job_id, job in jobs.items() if job_id in chosen]

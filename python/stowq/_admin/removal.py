"""Taking messages out of a group undelivered.

A job that is removed must read "cancelled" with a reason, and those that wait for it must hear of
it. So its outcome is stored first, which counts only once the job has left its queue.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice, takewhile
from typing import Any, Self, TypeVar

from stowq._admin.browse import in_states
from stowq._admin.store import DEFAULT_GROUP, Group
from stowq._backend.queue import Record

T = TypeVar("T")

CANCELLED = "`stowq cancel` removed it from its queue"
SKIPPED = "`stowq seek` skipped it"
DROPPED_DEAD = "it was dead, and its dead letter was dropped"
OVER_A_LIMIT = "a limit that `stowq configure` set has dropped it"

_PAGE = 500
# Live workers give jobs back and producers add more, so one pass may miss some.
_PASSES = 3


def holds_jobs(group: Group) -> bool:
    """Whether this is the group from which workers take jobs."""
    return group.name == DEFAULT_GROUP and group.store.has_jobs


def cancel(group: Group, position: int) -> bool:
    """Settle one waiting message. False if it no longer waits."""
    with _removing(group, [position], CANCELLED):
        return group.queue.cancel(position, group=group.name)


def drop_dead(group: Group, positions: Sequence[int]) -> int:
    """Delete dead letters. Returns how many were still dead."""
    if not holds_jobs(group):
        return group.queue.drop_dead(positions, group=group.name)
    count = 0
    for page in _pages(positions):
        with _removing(group, page, DROPPED_DEAD):
            count += group.queue.drop_dead(page, group=group.name)
    return count


class Removal:
    """Goes around changes that remove any number of messages in one write each.

    Jobs are marked before, and at its end their dependants and waiters are told.
    """

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._marked: dict[Group, set[int]] = {}

    def mark(self, group: Group, records: Iterable[Record[Any]]) -> int:
        """Store the outcomes of jobs that are about to go. Returns how many were new.

        `records` is not read unless the group `holds_jobs`.
        """
        if not holds_jobs(group):
            return 0
        name, marked = (
            group.store.jobs_queue(group.queue_name),
            self._marked.setdefault(group, set()),
        )
        before = len(marked)
        for page in _pages(each for each in records if each.position not in marked):
            with group.store.jobs.removing(name, page, self._reason):
                marked.update(each.position for each in page)
        return len(marked) - before

    def seek(self, group: Group, target: int | None) -> None:
        """Make the group go on from position `target`, or with None from the end."""
        end = target
        for _ in range(_PASSES if holds_jobs(group) else 0):
            end = group.queue._inner.locate("latest") if target is None else target
            if not self.mark(group, waiting(group, end)):
                break
        group.queue.seek("latest" if end is None else end, group=group.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            return  # A worker's sweep tells them, as it does after a crash.
        for store in {group.store for group, marked in self._marked.items() if marked}:
            store.jobs.sweep()
        for group, marked in self._marked.items():
            name = group.store.jobs_queue(group.queue_name)
            for page in _pages(marked):
                group.store.jobs.backend.results.announce(name, page)


def waiting(group: Group, end: int) -> Iterator[Record[Any]]:
    """The ready and delayed messages before position `end`, oldest first."""
    records = (each.record for each in in_states(group, ("ready", "delayed")))
    return takewhile(lambda each: each.position < end, records)


def _removing(group: Group, positions: Sequence[int], reason: str) -> AbstractContextManager[None]:
    if not holds_jobs(group):
        return nullcontext()
    jobs, name = group.store.jobs, group.store.jobs_queue(group.queue_name)
    records = [record for position in positions if (record := jobs.message(name, position))]
    return jobs.removing(name, records, reason)


def _pages(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, _PAGE)):
        yield page

"""Counts and rates, as `stats`, the dashboard and the metrics report them."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, TypeAlias

from stowq._admin.browse import State, in_states
from stowq._admin.store import DEFAULT_GROUP, Group, Store, skipping_stalled
from stowq._errors import Corrupt
from stowq._queue.queue import Queue
from stowq._reports import Stats

Key: TypeAlias = tuple[str, str | None]

OTHER_TASKS = "(other)"
# Each task has up to 24 series of metrics, and a program may make up the names of its tasks.
MOST_TASKS = 200

_STATES: dict[str, State] = {
    "ready": "ready",
    "delayed": "delayed",
    "in_flight": "held",
    "dead": "dead",
}
# Of each queue and state.
_MOST_READ, _MOST_BYTES_READ = 10_000, 32 * 1024 * 1024
_PER_GROUP = (*_STATES, "dropped", "expired", "acked", "dead_lettered")
_PER_QUEUE = ("enqueued", "disk_bytes", "torn_tails")
_RATE_WINDOW = 10


@dataclass(frozen=True)
class GroupStats:
    """One group's counts. `group` is None for a topic or a stream that nobody reads yet."""

    queue: str
    group: str | None
    stats: Stats
    completed: bool = False

    @property
    def key(self) -> Key:
        return self.queue, self.group

    @property
    def lag(self) -> int:
        """Messages that the group has yet to settle."""
        return self.stats.ready + self.stats.delayed + self.stats.in_flight

    def fields(self) -> dict[str, Any]:
        figures = asdict(self.stats) | {"lag": self.lag, "completed": self.completed}
        return {"queue": self.queue, "group": self.group, **figures}


def queue_stats(store: Store, name: str, group_name: str | None = None) -> list[GroupStats]:
    """The counts of a queue's groups, or of the one named. Empty if the queue is not available."""
    counts = []
    with store.if_available(name):
        if isinstance(queue := store.queue(name), Queue):
            queue._inner.await_sync()
        completed = store.kind == "queue" and queue.completed
        for each in [group_name] if group_name else store.group_names(name):
            with store.if_available(name, each):
                counts.append(GroupStats(name, each, store.queue(name).stats(each), completed))
        if not (counts or group_name):
            counts.append(GroupStats(name, None, store.queue(name).stats(DEFAULT_GROUP)))
    return counts


def group_stats(store: Store, wanted: str | None, group_name: str | None) -> list[GroupStats]:
    """The counts of every group, or only of those asked for."""
    names = store.names_with_group(wanted, group_name)
    return [each for name in names for each in queue_stats(store, name, group_name)]


def read_stats(
    store: Store, wanted: str | None = None
) -> tuple[list[GroupStats], dict[str, Exception]]:
    """For a monitor: the counts that can be read now, and the error of each queue that cannot."""
    counts: list[GroupStats] = []
    errors: dict[str, Exception] = {}
    with skipping_stalled(errors.__setitem__):
        store.refresh()
        for name in store.names(wanted):
            try:
                counts += queue_stats(store, name)
            except Exception as error:
                errors[name] = error
                store.forget(name)
    return counts, errors


def totals(counts: Sequence[GroupStats]) -> dict[str, Any]:
    """Sums over the groups. What belongs to a queue counts once, and the age is the greatest.

    Positions are the lowest of any group, and are left out for several queues.
    """
    queues = {each.queue: each.stats for each in counts}.values()
    ages = [each.stats.oldest_age for each in counts if each.stats.oldest_age is not None]
    positions = {
        name: min(getattr(each.stats, name) for each in counts)
        for name in ("floor", "next", "tip")
        if len(queues) == 1
    }
    return {
        **positions,
        **{name: sum(getattr(each.stats, name) for each in counts) for name in _PER_GROUP},
        **{name: sum(getattr(stats, name) for stats in queues) for name in _PER_QUEUE},
        "lag": sum(each.lag for each in counts),
        "oldest_age": max(ages, default=None),
        "paused": any(each.stats.paused for each in counts),
        "completed": any(each.completed for each in counts),
    }


def task_figures(store: Store, named: set[str], most: int) -> dict[str, dict[str, Any]]:
    """The fields of each task's `TaskStats`. Those past the first `most` are summed as one.

    `named` remembers who came first, so that no count moves from one name to another.
    """
    figures: dict[str, dict[str, Any]] = {}
    for task, stats in store.jobs.stats().tasks.items():
        if len(named) < most:
            named.add(task)
        own = asdict(stats)
        if (sums := figures.setdefault(task if task in named else OTHER_TASKS, own)) is not own:
            for bound, count in own.pop("durations").items():
                sums["durations"][bound] += count
            for name, figure in own.items():
                sums[name] += figure
    return figures


def counts_by_task(store: Store, counts: Sequence[GroupStats]) -> dict[str, dict[str, int]]:
    """For a broker: how many of the messages in `counts` each task has in each state.

    That takes reading them, so those far down a backlog are summed as `OTHER_TASKS`.
    """
    tasks: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_STATES, 0))
    for each in counts:
        group = Group(each.queue, each.group or DEFAULT_GROUP, store)
        for field, state in _STATES.items():
            unread, room = getattr(each.stats, field), _MOST_BYTES_READ
            with group.if_available(), suppress(Corrupt):
                for found in islice(in_states(group, [state]), min(unread, _MOST_READ)):
                    name = store.task_name(found.record) or OTHER_TASKS
                    is_named = name in tasks or len(tasks) < MOST_TASKS
                    tasks[name if is_named else OTHER_TASKS][field] += 1
                    unread -= 1
                    if (room := room - len(found.record.raw)) < 0:
                        break
            if unread:
                tasks[OTHER_TASKS][field] += unread
    return dict(sorted(tasks.items(), key=lambda item: (item[0] == OTHER_TASKS, item[0])))


def worker_counts(store: Store) -> Counter[str | None]:
    """How many live worker processes serve each queue of jobs, and under None how many in all."""
    members = store.jobs.members()
    counts = Counter[str | None](name for each in members for name in each.holders)
    counts[None] = len(members)
    return counts


@dataclass(frozen=True)
class Rates:
    """Messages per second, and the seconds until none is ready, or None if they are not falling."""

    enqueue_rate: float
    ack_rate: float
    time_to_drain: float | None


class RateMeter:
    """Turns successive counts into rates over the last ten seconds."""

    def __init__(self) -> None:
        self._history: dict[Key, deque[tuple[float, GroupStats]]] = {}

    def update(self, latest: GroupStats) -> Rates | None:
        """The group's rates, or None at its first counts."""
        now = time.monotonic()
        history = self._history.setdefault(latest.key, deque())
        while len(history) > 1 and now - history[0][0] > _RATE_WINDOW:
            history.popleft()
        history.append((now, latest))
        then, first = history[0]
        if first is latest:
            return None
        seconds, ready = now - then, latest.stats.ready
        falling = (first.stats.ready - ready) / seconds
        return Rates(
            (latest.stats.enqueued - first.stats.enqueued) / seconds,
            (latest.stats.acked - first.stats.acked) / seconds,
            ready / falling if falling > 0 else None if ready else 0,
        )

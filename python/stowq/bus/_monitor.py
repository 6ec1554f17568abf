"""Backpressure and statistics: what a topic reports on demand, and `bus.monitor` as it happens."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol, TypeVar

from stowq._backend.bus import PRIVATE
from stowq._errors import Closed, NotFound, Stalled
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex, holds_a_lock
from stowq._os.threads import Scheduler, weakly
from stowq._os.waiting import stall_timeout
from stowq.bus._arguments import check_handler, checked_name
from stowq.bus._listeners import Listener, call_listeners, handler_context
from stowq.bus._options import Backpressure
from stowq.bus._partitions import Partition

L = TypeVar("L", bound=Listener)
OnWatermark = TypeVar("OnWatermark", bound=Callable[["Watermark"], object])
OnSlow = TypeVar("OnSlow", bound=Callable[["SlowConsumer"], object])

log = logging.getLogger("stowq.bus")

_CHECK_EVERY = 0.1
_REFRESH_EVERY = 1.0


@dataclass(frozen=True, slots=True)
class Watermark:
    """A partition's utilisation has crossed a watermark."""

    topic: str
    partition: int
    utilization: float


@dataclass(frozen=True, slots=True)
class SlowConsumer:
    """A group has fallen more than `Backpressure.lag` events behind on a partition."""

    topic: str
    partition: int
    group: str | None
    """None for a consumer or a subscriber with no group."""
    lag: int
    skipped: int
    """How many events `slow_consumer="advance"` has just made it skip."""


@dataclass(frozen=True, slots=True)
class PartitionStats:
    """What one partition keeps."""

    partition: int
    head: int
    """The offset of the oldest event that is kept."""
    tail: int
    """The offset after the newest event."""
    count: int
    """Events that are kept, committed ones included. Offsets may have gaps."""
    utilization: float
    """The fraction of its capacity that holds uncommitted events, or 0 if it has no capacity."""


@dataclass(frozen=True, slots=True)
class GroupStats:
    """How far one group has got."""

    lags: dict[int, int]
    """By partition, the events not yet committed."""
    offsets: dict[int, int]
    """By partition, the lowest offset not yet committed."""
    dead: int
    dropped: int
    """Events and dead letters that a limit has dropped."""

    @property
    def lag(self) -> int:
        """The events not yet committed, in all partitions."""
        return sum(self.lags.values())


@dataclass(frozen=True, slots=True)
class TopicStats:
    """What `Topic.stats` returns."""

    name: str
    partitions: list[PartitionStats]
    groups: dict[str, GroupStats]

    @property
    def count(self) -> int:
        """The events that are kept, in all partitions."""
        return sum(partition.count for partition in self.partitions)

    @property
    def utilization(self) -> float:
        """The fraction of all partitions' capacity that is in use, or 0 if there is none."""
        return sum(partition.utilization for partition in self.partitions) / len(self.partitions)

    @property
    def lag(self) -> dict[str, int]:
        """By group, the events not yet committed."""
        return {name: group.lag for name, group in self.groups.items()}


def utilization(partition: Partition[Any]) -> float:
    capacity = partition.limits.capacity
    return 0.0 if capacity is None else min(partition.used() / capacity, 1.0)


def topic_stats(name: str, partitions: Sequence[Partition[Any]], groups: list[str]) -> TopicStats:
    kept = [PartitionStats(i, *each.span(), utilization(each)) for i, each in enumerate(partitions)]
    return TopicStats(name, kept, {group: _group_stats(partitions, group) for group in groups})


def _group_stats(partitions: Sequence[Partition[Any]], group: str) -> GroupStats:
    lags, offsets, dead, dropped = {}, {}, 0, 0
    for index, partition in enumerate(partitions):
        # Another process may be half way through adding or removing the group.
        with suppress(NotFound):
            lags[index], progress = partition.lag(group), partition.progress(group)
            offsets[index] = progress.committed
            dead, dropped = dead + progress.dead, dropped + progress.dropped
    return GroupStats(lags, offsets, dead, dropped)


class MonitoredTopic(Protocol):
    """A `Topic`, as the monitor sees it."""

    def _partition(self, index: int) -> Partition[Any]: ...


class Monitor:
    """`bus.monitor`: backpressure, as it happens and on demand.

    Listeners run one at a time, in the call that caused the change or on a background thread.
    A `topic` is a `Topic` or its name, and an unknown name or group raises `NotFound`.
    """

    def __init__(self, find_topic: Callable[[str], MonitoredTopic], scheduler: Scheduler) -> None:
        self._find_topic = find_topic
        self._scheduler = scheduler
        self._watches: set[PressureWatch] = set()
        self._high: list[Listener] = []
        self._low: list[Listener] = []
        self._slow: list[Listener] = []
        self._forget_notices()
        after_fork(self._forget_notices)

    def _forget_notices(self) -> None:
        self._notices: deque[tuple[list[Listener], object]] = deque()
        # The call that runs the listeners has put its token here. Under a `Mutex` they could not
        # use the bus.
        self._notifier: dict[None, object] = {}

    def on_high_watermark(self, listener: OnWatermark) -> OnWatermark:
        """Call `listener` when a partition fills to its high watermark, once for each crossing."""
        return self._listen(self._high, listener)

    def on_low_watermark(self, listener: OnWatermark) -> OnWatermark:
        """Call `listener` when a partition that was high has drained to its low watermark."""
        return self._listen(self._low, listener)

    def on_slow_consumer(self, listener: OnSlow) -> OnSlow:
        """Call `listener` when a group becomes slow, and each time that one is advanced."""
        return self._listen(self._slow, listener)

    def utilization(self, topic: str | MonitoredTopic, partition: int) -> float:
        """The fraction of the capacity that holds uncommitted events, or 0 if there is none."""
        return utilization(self._partition(topic, partition))

    def lag(self, topic: str | MonitoredTopic, partition: int, group: str) -> int:
        """How many of the partition's events `group` has yet to commit."""
        return self._partition(topic, partition).lag(checked_name("group", group))

    def blocked_producers(self, topic: str | MonitoredTopic, partition: int) -> int:
        """How many calls in this process wait for room in the partition."""
        return len(self._partition(topic, partition).blocked())

    def _partition(self, topic: str | MonitoredTopic, index: int) -> Partition[Any]:
        return (self._find_topic(topic) if isinstance(topic, str) else topic)._partition(index)

    def _listen(self, listeners: list[Listener], listener: L) -> L:
        check_handler(listener)
        listeners.append(listener)
        for watch in self._watches.copy():
            watch.review()
        return listener

    def _notify(self) -> None:
        """Pass on the notices in their order. If another call is doing that, leave it to that."""
        token = object()
        while self._notices:
            try:
                if self._notifier.setdefault(None, token) is not token:
                    return
                while self._notices:
                    # A notice may be of another thread's call, so it gets nobody's context.
                    call_listeners(*self._notices.popleft(), handler_context)
            finally:
                if self._notifier.get(None) is token:
                    self._notifier.clear()


class PressureWatch:
    """Watches one topic for watermarks and slow groups. If nobody asks for that, it costs nothing.

    It looks after each publish and commit of this process, so that no crossing is missed, and on
    a timer for what other processes do. `refresh` applies the topic's stored settings.
    """

    def __init__(
        self,
        monitor: Monitor,
        topic: str,
        partitions: Sequence[Partition[Any]],
        refresh: Callable[[], None],
    ) -> None:
        self.is_active = False
        """Whether `check` has anything to do."""
        self._monitor = monitor
        self._topic = topic
        self._partitions = partitions
        self._refresh = refresh
        self._policy = Backpressure()
        self._has_watermarks = self._has_timer = False
        self._lag: int | None = None
        self._high: set[int] = set()
        self._slow: defaultdict[int, set[str]] = defaultdict(set)
        self._refreshed_at = monotonic()
        self._reviewing = Mutex()
        # One for each partition, so that a stalled one holds up no other.
        self._checking: dict[int, Mutex] = {}
        monitor._watches.add(self)

    def close(self) -> None:
        self._monitor._watches.discard(self)

    def review(self, policy: Backpressure | None = None) -> None:
        """Work out what is to be watched, after a change of options or listeners."""
        monitor = self._monitor
        with self._reviewing:
            self._policy = policy = policy or self._policy
            is_bounded = self._partitions[0].limits.capacity is not None
            self._has_watermarks = is_bounded and bool(monitor._high or monitor._low)
            self._lag = None if policy.slow_consumer == "ignore" else policy.lag
            self.is_active = self._has_watermarks or self._lag is not None
            if self.is_active and not self._has_timer:
                self._has_timer = True
                monitor._scheduler.later(_CHECK_EVERY, weakly(self._on_timer))

    def _on_timer(self) -> None:
        self._has_timer = False
        self.review()
        if monotonic() - self._refreshed_at > _REFRESH_EVERY:
            self._refreshed_at = monotonic()
            with suppress(Stalled), stall_timeout(0):
                self._refresh()
        self.check_all()

    def check_all(self) -> None:
        for index in range(len(self._partitions)):
            self.check(index)

    def check(self, index: int) -> None:
        """It never raises, since the publish or commit that it follows has succeeded."""
        if not self.is_active or holds_a_lock():  # After a signal handler, the timer checks.
            return
        try:
            lock = self._checking.get(index) or self._checking.setdefault(index, Mutex())
            with lock, stall_timeout(0):
                if (limit := self._lag) is not None:
                    self._check_groups(index, limit)
                if self._has_watermarks:
                    self._check_watermarks(index)
        except (Closed, Stalled):
            pass
        except Exception:
            log.exception("topic %r could not be checked for backpressure", self._topic)
        self._monitor._notify()

    def _check_watermarks(self, index: int) -> None:
        policy = self._policy
        level = utilization(self._partitions[index])
        was_high = index in self._high
        if (level <= policy.low) if was_high else (level >= policy.high):
            self._high ^= {index}
            listeners = self._monitor._low if was_high else self._monitor._high
            self._monitor._notices.append((listeners, Watermark(self._topic, index, level)))

    def _check_groups(self, index: int, limit: int) -> None:
        partition = self._partitions[index]
        groups = partition.groups()
        self._slow[index].intersection_update(groups)
        for group in groups:
            with suppress(NotFound):
                lag = partition.lag(group)
                if lag > limit:
                    self._on_slow(index, group, lag, limit)
                elif lag <= limit // 2:  # Hovering at the limit is one episode, not many.
                    self._slow[index].discard(group)

    def _on_slow(self, index: int, group: str, lag: int, limit: int) -> None:
        advance = self._policy.slow_consumer == "advance"
        skipped = self._partitions[index].advance(group, limit) if advance else 0
        name = None if group.startswith(PRIVATE) else group
        is_new = group not in self._slow[index]
        if is_new:
            self._slow[index].add(group)
            log.warning(
                "%s is %d events behind on partition %d of topic %r%s",
                "a consumer with no group" if name is None else f"group {name!r}",
                lag,
                index,
                self._topic,
                ", and skips the oldest until it catches up" if advance else "",
            )
        if is_new or skipped:
            notice = SlowConsumer(self._topic, index, name, lag, skipped)
            self._monitor._notices.append((self._monitor._slow, notice))

"""Watches one topic for watermarks, slow groups and old events.

It looks after each publish and commit of this process, so that no crossing is missed, and on a
timer for what other processes and the clock do. A topic that asks for none of this pays nothing.
"""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from stowq._backend.bus import PRIVATE
from stowq._errors import Closed, NotFound
from stowq.bus._chores import weakly
from stowq.bus._forks import renew_after_fork
from stowq.bus._stats import SlowConsumer, Watermark, utilization

if TYPE_CHECKING:
    from stowq.bus._topic_state import TopicState

log = logging.getLogger("stowq.bus")

_TICK = 0.1
_SETTINGS_STALE_AFTER = 1.0


class Pressure:
    def __init__(self, topic: TopicState[Any]) -> None:
        self.watched = False
        """Whether `check` has anything to do."""
        self._topic = topic
        self._monitor = topic._bus.monitor
        self._marks = False
        self._lag: int | None = None
        self._high: set[int] = set()
        self._slow: set[tuple[int, str]] = set()
        self._ticking = False
        self._refreshed = monotonic()
        self._lock = threading.Lock()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def review(self) -> None:
        """Work out what is to be watched, after a change of options or listeners."""
        topic, monitor = self._topic, self._monitor
        policy = topic._options.backpressure
        with self._lock:
            bounded = topic._partitions[0].capacity is not None
            self._marks = bounded and bool(monitor._high or monitor._low)
            self._lag = None if policy.slow_consumer == "ignore" else policy.lag
            self.watched = self._marks or self._lag is not None
            ages = topic._options._max_age is not None and not topic._bus.durable
            if (self.watched or ages) and not self._ticking:
                self._ticking = True
                topic._bus._lookout.later(_TICK, weakly(self._tick))

    def _tick(self) -> None:
        self._ticking = False
        self.review()
        if monotonic() - self._refreshed > _SETTINGS_STALE_AFTER:
            self._refreshed = monotonic()
            self._topic._refresh()
        for partition in self._topic._partitions:
            partition.expire()
        self.check_all()

    def check_all(self) -> None:
        for index in range(self._topic.partitions):
            self.check(index)

    def check(self, index: int) -> None:
        """It never raises, since the publish or commit that it follows has succeeded."""
        if not self.watched:
            return
        try:
            with self._lock:
                if self._lag is not None:
                    self._check_groups(index, self._lag)
                if self._marks:
                    self._check_watermarks(index)
        except Closed:
            pass
        except Exception:
            log.exception("topic %r could not be checked for backpressure", self._topic.name)
        self._monitor._tell()

    def _check_watermarks(self, index: int) -> None:
        policy = self._topic._options.backpressure
        level = utilization(self._topic._partitions[index])
        was_high = index in self._high
        if (level <= policy.low) if was_high else (level >= policy.high):
            self._high ^= {index}
            listeners = self._monitor._low if was_high else self._monitor._high
            self._monitor._news.append((listeners, Watermark(self._topic.name, index, level)))

    def _check_groups(self, index: int, limit: int) -> None:
        partition = self._topic._partitions[index]
        groups = partition.groups()
        if self._slow:
            self._slow -= {(i, name) for i, name in self._slow if i == index and name not in groups}
        for group in groups:
            with suppress(NotFound):
                lag = partition.lag(group)
                if lag > limit:
                    self._on_slow(index, group, lag, limit)
                elif lag <= limit // 2:  # Hovering at the limit is one episode, not many.
                    self._slow.discard((index, group))

    def _on_slow(self, index: int, group: str, lag: int, limit: int) -> None:
        topic = self._topic
        advance = topic._options.backpressure.slow_consumer == "advance"
        skipped = topic._partitions[index].advance(group, limit) if advance else 0
        name = None if group.startswith(PRIVATE) else group
        is_new = (index, group) not in self._slow
        if is_new:
            self._slow.add((index, group))
            log.warning(
                "%s is %d events behind on partition %d of topic %r%s",
                "a consumer with no group" if name is None else f"group {name!r}",
                lag,
                index,
                topic.name,
                ", and skips the oldest until it catches up" if advance else "",
            )
        if is_new or skipped:
            news = SlowConsumer(topic.name, index, name, lag, skipped)
            self._monitor._news.append((self._monitor._slow, news))

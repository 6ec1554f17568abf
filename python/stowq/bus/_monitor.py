"""`bus.monitor`: backpressure, as it happens and on demand."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from stowq.bus._arguments import check_handler, checked_name
from stowq.bus._forks import renew_after_fork
from stowq.bus._listeners import Listener, tell
from stowq.bus._partitions import handler_context
from stowq.bus._stats import SlowConsumer, Watermark, utilization

if TYPE_CHECKING:
    from stowq.bus._bus import Bus
    from stowq.bus._partitions import Partition
    from stowq.bus._topic import Topic

OnWatermark = TypeVar("OnWatermark", bound=Callable[[Watermark], object])
OnSlow = TypeVar("OnSlow", bound=Callable[[SlowConsumer], object])


class Monitor:
    """Listeners run one at a time, in the call that caused the news or on a background thread."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._high: list[Listener] = []
        self._low: list[Listener] = []
        self._slow: list[Listener] = []
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._news: deque[tuple[list[Listener], object]] = deque()
        self._telling = threading.Lock()

    def on_high_watermark(self, listener: OnWatermark) -> OnWatermark:
        """Call `listener` when a partition fills to its high watermark, once for each crossing."""
        self._listen(self._high, listener)
        return listener

    def on_low_watermark(self, listener: OnWatermark) -> OnWatermark:
        """Call `listener` when a partition that was high has drained to its low watermark."""
        self._listen(self._low, listener)
        return listener

    def on_slow_consumer(self, listener: OnSlow) -> OnSlow:
        """Call `listener` when a group becomes slow, and each time that one is advanced."""
        self._listen(self._slow, listener)
        return listener

    def utilization(self, topic: str | Topic[Any], partition: int) -> float:
        """The fraction of the capacity that holds uncommitted events, or 0 if there is none."""
        return utilization(self._partition(topic, partition))

    def lag(self, topic: str | Topic[Any], partition: int, group: str) -> int:
        """How many of the partition's events `group` has yet to commit."""
        return self._partition(topic, partition).lag(checked_name("group", group))

    def blocked_producers(self, topic: str | Topic[Any], partition: int) -> int:
        """How many calls in this process wait for room in the partition."""
        return len(self._partition(topic, partition).blocked())

    def _partition(self, topic: str | Topic[Any], index: int) -> Partition[Any]:
        found = self._bus._existing(topic) if isinstance(topic, str) else topic
        found._refresh()
        return found._partitions[found._checked_partition(index)]

    def _listen(self, listeners: list[Listener], listener: Listener) -> None:
        check_handler(listener)
        listeners.append(listener)
        for topic in self._bus._topics.copy().values():
            topic._pressure.review()

    def _tell(self) -> None:
        """Pass on the news in its order. If another call is doing that, leave it to that one."""
        while self._news and self._telling.acquire(blocking=False):
            try:
                while self._news:
                    # The news may be of another thread's call, so it gets nobody's context.
                    tell(*self._news.popleft(), handler_context)
            finally:
                self._telling.release()

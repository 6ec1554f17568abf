"""The recent past of each group, sampled by a thread, for the charts."""

import logging
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from stowq._admin.stats import GroupStats, Key, RateMeter, Rates, read_stats
from stowq._admin.store import Store
from stowq._errors import Error
from stowq._os.locks import Mutex
from stowq._os.threads import Thread, start_thread
from stowq._os.waiting import Flag
from stowq._reports import Stats

_INTERVAL = 1
_SECONDS_KEPT = 900

_log = logging.getLogger("stowq.ui")


class _Sample(NamedTuple):
    time: float
    counts: dict[Key, Stats]


class History:
    """Samples from `start` until nobody has looked for as long as samples are kept."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._samples: deque[_Sample] = deque(maxlen=_SECONDS_KEPT // _INTERVAL)
        self._rates: dict[Key, Rates | None] = {}
        self._mutex = Mutex()
        self._stopped = Flag()
        self._thread: Thread | None = None
        self._wanted_until = 0.0

    def start(self) -> None:
        with self._mutex:
            self._wanted_until = time.monotonic() + _SECONDS_KEPT
            if self._thread is None or not self._thread.is_alive():
                self._stopped.clear()
                self._thread = start_thread("stowq-ui", self._run)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def rates(self, each: GroupStats) -> Rates | None:
        return self._rates.get(each.key)

    def points(self, after: float, wanted: Callable[[Key], bool]) -> list[dict[str, float]]:
        """Sums over the `wanted` groups, and their rates, for each sample later than `after`."""
        with self._mutex:
            samples = list(self._samples)
        return [
            _point(before, sample, wanted)
            for before, sample in pairwise(samples)
            if sample.time > max(after, before.time)
        ]

    def _run(self) -> None:
        meter = RateMeter()
        while time.monotonic() < self._wanted_until:
            try:
                self._record(read_stats(self._store)[0], meter)
            except (Error, OSError) as error:
                # The page's own request meets the same error, and shows it.
                _log.debug("no sample: %s", error)
            if self._stopped.wait(_INTERVAL):
                return

    def _record(self, counts: list[GroupStats], meter: RateMeter) -> None:
        self._rates = {each.key: meter.update(each) for each in counts}
        with self._mutex:
            self._samples.append(_Sample(time.time(), {each.key: each.stats for each in counts}))


def _point(before: _Sample, sample: _Sample, wanted: Callable[[Key], bool]) -> dict[str, float]:
    now = {key: counts for key, counts in sample.counts.items() if wanted(key)}
    pairs = [(before.counts.get(key, counts), counts) for key, counts in now.items()]
    # An arrival counts once for each group, as it does in the depth and in the acks.
    arrived = [new.enqueued - old.enqueued for old, new in pairs]
    acked = [new.acked - old.acked for old, new in pairs]
    seconds = sample.time - before.time
    sums = {
        name: sum(getattr(counts, name) for counts in now.values())
        for name in ("ready", "delayed", "in_flight", "dead")
    }
    return sums | {
        "time": sample.time,
        "oldest_age": max((counts.oldest_age or 0 for counts in now.values()), default=0),
        "enqueue_rate": max(sum(arrived), 0) / seconds,
        "ack_rate": max(sum(acked), 0) / seconds,
    }

"""Jobs that have succeeded: each result goes to disk, and only then is its job acked."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

from stowq._backend.tasks import Result
from stowq._errors import Error
from stowq.tasks._running import RunningJob
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._worker.log import insist, log, log_success

Completion = tuple[RunningJob, Result, float]
"""The last is how long the job ran."""


class Completions:
    """Whoever flushes does so for all threads, with one sync."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._flushing = threading.Lock()
        self.waiting: deque[Completion] = deque()

    def flush(self) -> bool:
        """Finish all that was waiting at the call, and say whether there was any."""
        if not self.waiting and not self._flushing.locked():
            return False
        with self._flushing:
            batch = [self.waiting.popleft() for _ in range(len(self.waiting))]
            if batch:
                self._finish(batch)
        return True

    def _finish(self, batch: Sequence[Completion]) -> None:
        results = [result for _, result, _ in batch]
        insist("store results", lambda: self._store.put_results(results, replace=True))
        positions = defaultdict(list)
        for job, result, _ in batch:
            positions[job.queue].append(result.position)
            try:
                job.message.ack()
            except Error:
                insist(f"ack job {job.id}", partial(self._store.backend.with_room, job.message.ack))
        for queue, ended in positions.items():
            self._store.backend.results.announce(queue, ended)
        if log.isEnabledFor(logging.INFO):
            for job, _, elapsed in batch:
                log_success(job, elapsed)

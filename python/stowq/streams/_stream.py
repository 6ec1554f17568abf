"""A stream that this process has open: its queue, its commits and its measurements.

Every call on the queue that can wait goes through the stream's own bulkhead or batcher, so a
stopped holder of the queue's lock holds up neither the event loop nor another stream.
"""

from __future__ import annotations

import asyncio
import logging
import math
import struct
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from operator import add
from typing import TYPE_CHECKING, Any, TypeVar

from stowq._errors import Closed, DiskFull, Error, Full, Poisoned, Stalled, TooLarge
from stowq._native import Prepared
from stowq._os import loops
from stowq._os.files import share
from stowq._os.fork import load
from stowq._os.locks import NamedLock
from stowq._os.waiting import Backoff, stall_timeout
from stowq._queue.async_writes import Batcher, Outcome
from stowq._queue.queue import Internals, Queue
from stowq.streams import _changes
from stowq.streams._catalog import Catalog
from stowq.streams._counts import RefusalCounts, add_to_file
from stowq.streams._log import ThrottledLog
from stowq.streams._settings import StreamSettings

if TYPE_CHECKING:
    from stowq.streams._spans import Spans

T = TypeVar("T")

# Bodies of one stream that one process holds, half read or waiting.
MAX_HELD_BYTES = 256 * 2**20
# The wait for room under a limit on the queue, or for a lock held by a stopped process.
_COMMIT_TIMEOUT = 5
# How long after a commit has found the disk full it is taken to be so.
_FULL_SECONDS = 2.0
# Enough that a slow call, such as retention, does not keep the relays waiting.
_THREADS = 4
_TIMINGS = struct.Struct("<QdQdQ")


@dataclass(slots=True)
class Timings:
    """Latencies and the count of repeats, as sums to which every process can add its own."""

    requests: int = 0
    ingest_seconds: float = 0
    attempts: int = 0
    relay_seconds: float = 0
    repeats: int = 0

    def __add__(self, other: Timings) -> Timings:
        return Timings(*map(add, astuple(self), astuple(other)))


class Stream:
    """It starts closed, and `recover` opens it. `catalog_bulkhead` runs what needs that lock."""

    def __init__(
        self, catalog: Catalog, catalog_bulkhead: loops.Bulkhead, settings: StreamSettings
    ) -> None:
        self.id = settings.stream_id
        self.settings = settings
        self.bulkhead = loops.Bulkhead(_THREADS)
        self.is_open = asyncio.Event()
        self.problem: str | None = "it is being opened"
        """Why the queue cannot be used. The registry calls `recover` until this is None."""
        self.waiting = 0
        """Requests that wait for the disk."""
        self.held_bytes = 0
        self.waiting_polls = Counter[str]()
        """By pull group."""
        self.timings = Timings()
        """What this process has measured, and not yet added to the stream's file."""
        self.refusals = RefusalCounts(
            f"stream {self.id}", catalog.run_path(settings.uid, "refusals")
        )
        self.spans: Spans | None = None
        self.try_lock = partial(catalog.try_lock, settings.uid)
        self.run_path = partial(catalog.run_path, settings.uid)
        self._catalog, self._catalog_bulkhead = catalog, catalog_bulkhead
        self._open: tuple[Queue[Any], Internals[Any], Batcher] | None = None
        # Every server holds this shared, and the stream's files are deleted only once none does.
        self._open_lock: NamedLock | None = None
        self._recovering: asyncio.Task[Exception | None] | None = None
        self._found_full = -math.inf
        self._waiting_with_id = 0
        self._first_new = 0
        """A write of the commit under way that gets a lower position is a repeat."""
        self._sharing_timings = asyncio.Lock()
        self._log = ThrottledLog(f"stream {self.id}")

    @property
    def lately_found_full(self) -> bool:
        return time.monotonic() - self._found_full < _FULL_SECONDS

    async def _opened(self) -> tuple[Queue[Any], Internals[Any], Batcher]:
        if self._open is None and self._recovering is not None:
            await asyncio.wait([self._recovering])
        if self._open is None:
            raise Closed(f"the stream {self.id!r} is unavailable: {self.problem}")
        return self._open

    async def call(self, function: Callable[[Queue[Any]], T]) -> T:
        """Call `function` with the queue, off the loop."""
        queue, _, _ = await self._opened()
        return await self.bulkhead.run(partial(function, queue))

    async def check_lock(self) -> None:
        """Raise `Stalled` now, and not in a change that would hold the catalog's lock meanwhile."""
        if self._open is not None:
            await self.call(lambda queue: queue.groups)
        elif self.bulkhead.stall:
            raise Stalled(str(self.bulkhead.stall))

    async def store(
        self, prepare: Callable[[Internals[Any]], Prepared], size: int, *, may_repeat: bool
    ) -> int:
        """Store all of a request's messages or none, and return the position of the first.

        `size` is about how much memory they take until then.
        """
        arrived = time.perf_counter()
        if self.waiting >= self.settings.channel_capacity or self.held_bytes > MAX_HELD_BYTES:
            reason = self.bulkhead.stall or "try again"
            raise Full(f"{self.waiting} requests are waiting for the disk; {reason}")
        if self._catalog_bulkhead.calls and self.lately_found_full:
            # A commit would take the room that the catalog's reserve makes for a change.
            self._found_full = time.monotonic()
            raise DiskFull("the disk is full, and nothing was stored; try again later")
        self.waiting += 1
        self._waiting_with_id += may_repeat
        self.held_bytes += size
        try:
            _, inner, batcher = self._open or await self._opened()
            positions = await batcher.submit(prepare(inner), _COMMIT_TIMEOUT)
        finally:
            self.waiting -= 1
            self._waiting_with_id -= may_repeat
            self.held_bytes -= size
        self.timings.requests += 1
        self.timings.ingest_seconds += time.perf_counter() - arrived
        return positions[0]

    def _before_commit(self, inner: Internals[Any]) -> None:
        """Off the loop. The queue answers a repeat as it does a new message, so note its end."""
        self._first_new = 0
        if self._waiting_with_id:
            with suppress(Error), stall_timeout(0):  # The commit meets the error too.
                self._first_new = inner.locate("latest")

    def _after_commit(self, seconds: float, outcomes: list[Outcome]) -> None:
        for each in outcomes if self._waiting_with_id else ():
            if each and not isinstance(each, BaseException):
                self.timings.repeats += each[0] < self._first_new
                self._first_new = max(self._first_new, each[-1] + 1)
        errors = [each for each in outcomes if isinstance(each, BaseException)]
        if error := next((each for each in errors if not isinstance(each, TooLarge)), None):
            self._log.exception(error)
            self.note_error(error)
            if isinstance(error, DiskFull):
                self._found_full = time.monotonic()
            elif isinstance(error, Stalled):
                self.bulkhead.stall = error
        if self.spans:
            stored = sum(len(each) for each in outcomes if not isinstance(each, BaseException))
            self.spans.commit(seconds, stored, str(errors[0]) if errors else None)

    def note_error(self, error: BaseException) -> None:
        """After a failed sync, the queue takes writes only once it has been opened again."""
        if isinstance(error, Poisoned):
            self.problem = str(error)

    async def update(self, settings: StreamSettings) -> None:
        """Act on `settings` from now on."""
        self.settings = settings
        self._limit_batches()
        if settings.otel_endpoint != (self.spans and self.spans.endpoint):
            if self.spans is not None:
                # It waits for the collector, which must not delay a change of the settings.
                loops.hand_over(self.spans.close)
                self.spans = None
            if endpoint := settings.otel_endpoint:
                try:
                    self.spans = await loops.run(
                        lambda: load("stowq.streams._spans").Spans(self.id, endpoint)
                    )
                except Exception as error:
                    # A wrong OTEL_ variable, say. Messages matter more than their spans.
                    self._log.log(logging.ERROR, f"no spans are sent: {error}")

    def _limit_batches(self) -> None:
        if self._open is not None:
            _, _, batcher = self._open
            batcher.max_writes = self.settings.batch_max_size
            batcher.linger = self.settings.batch_interval_ms / 1000

    def recover(self) -> asyncio.Task[Exception | None]:
        """Open the queue again if it has a problem, or else see whether its stall is over.

        The task's result is the error that was in the way.
        """
        if self._recovering is None or self._recovering.done():
            self._recovering = asyncio.create_task(self._recover())
        return self._recovering

    async def _recover(self) -> Exception | None:
        if self.problem is None and self._open is not None:
            with suppress(Error):
                await self.bulkhead.probe(self._open[0].sync)
            return None
        await self._close_queue()
        try:
            queue = await self.bulkhead.probe(self._open_queue)
        except (Error, OSError) as error:
            self.problem = str(error)
            self._log.exception(error)
            return error
        before = partial(self._before_commit, queue._inner)
        batcher = Batcher(queue, before_commit=before, on_commit=self._after_commit)
        self._open = queue, queue._inner, batcher
        self.problem = None
        self._limit_batches()
        self.is_open.set()
        return None

    def _open_queue(self) -> Queue[Any]:
        self._open_lock = self._open_lock or self.try_lock("open", shared=True)
        # Only now, when the files cannot go: until then another stream could take their place.
        if self._open_lock is None or not self._catalog.read().has(self.settings):
            raise Closed("it was deleted")
        share(path := self._catalog.queue_path(self.id))
        return Queue(path, create=False)

    async def reconcile(self) -> None:
        """Make the queue's groups and retention agree with the settings, if they do not."""
        if not await self.call(partial(_changes.agrees, self.settings)):
            queue, _, _ = await self._opened()
            change = partial(_changes.reconcile, self._catalog, self.settings, queue)
            await self._catalog_bulkhead.run(change)

    async def end_replays(self, config_id: int, groups: Collection[str]) -> None:
        change = partial(_changes.end_replays, self._catalog, self.id, config_id, groups)
        await self._catalog_bulkhead.run(change)

    async def share_timings(self) -> Timings:
        """Add this process's timings to the stream's file, and return the sums of all processes."""
        # One at a time, or the answer could lack what another call has taken and not yet added.
        async with self._sharing_timings:
            own, self.timings = self.timings, Timings()
            path = self._catalog.run_path(self.settings.uid, "timings")
            sums, is_added = await loops.run(partial(add_to_file, path, _TIMINGS, astuple(own)))
            if not is_added:
                self.timings += own
            return Timings(*sums)

    async def close(self) -> None:
        if self._recovering is not None:
            await asyncio.wait([self._recovering])
        self.problem, self._recovering = "it is closing", None
        await self._close_queue()
        if self.spans is not None:
            await self.bulkhead.run(self.spans.close)
        if self._open_lock is not None:
            await self.share_timings()
            if self.refusals.unshared:
                await self.refusals.share()
            self._open_lock.release()

    async def _close_queue(self) -> None:
        was_open, self._open = self._open, None
        self.is_open.clear()
        if was_open is not None:
            queue, _, batcher = was_open
            # A close in the middle of a commit would leave its requests in doubt.
            backoff = Backoff(0.001, 0.1)
            while batcher.is_busy:
                await asyncio.sleep(backoff.next())
            with suppress(Error):  # All that was confirmed is on disk already.
                await self.bulkhead.run(queue.close)

"""A stream that this process has open: its queue, its intake and its relays."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Coroutine
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from stowq._errors import Closed, DiskFull, Error, NotFound, Poisoned, TooLarge
from stowq._os.files import share
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader
from stowq._reports import Stats
from stowq.streams import _changes
from stowq.streams._intake import Intake
from stowq.streams._log import Complaints
from stowq.streams._relay import GRACE, Relay
from stowq.streams._settings import RelaySettings, StreamSettings
from stowq.streams._timings import Sums, Timings

if TYPE_CHECKING:
    from stowq.streams._registry import View
    from stowq.streams._spans import Spans

# How long a commit that found the disk full counts as news.
_FULL_FOR = 2.0


class Stream:
    """`follow`, `mend` and `close` are called by the view, one at a time."""

    def __init__(self, view: View, settings: StreamSettings) -> None:
        self.view = view
        self.settings = settings
        self.id = settings.stream_id
        self.intake = Intake(self)
        self.timings = Timings(self.run_path("timings"))
        self.spans: Spans | None = None
        self.problem: str | None = "it is being opened"
        """Why the queue cannot be used. The view keeps opening it again until this is None."""
        self._found_full = -math.inf
        self._queue: Queue[Any] | None = None
        self._in_use: BinaryIO | None = None
        self._relays: dict[int, Relay] = {}
        self._ending: set[asyncio.Task[None]] = set()
        self._sharing = asyncio.Lock()
        self._complaints = Complaints(f"stream {self.id}")

    @property
    def queue(self) -> Queue[Any]:
        if self._queue is None:
            raise Closed(f"the stream {self.id!r} is unavailable: {self.problem}")
        return self._queue

    @property
    def lately_found_full(self) -> bool:
        return time.monotonic() - self._found_full < _FULL_FOR

    def run_path(self, name: str) -> Path:
        return self.view.catalog.run_path(self.settings.uid, name)

    async def follow(self, settings: StreamSettings) -> None:
        """Act on `settings` from now on."""
        self.settings = settings
        self.view.allowance.update(settings)
        self._match_relays()
        if settings.otel_endpoint != (self.spans and self.spans.endpoint):
            self._close_spans()
            if endpoint := settings.otel_endpoint:
                try:
                    self.spans = await asyncio.to_thread(_open_spans, self.id, endpoint)
                except Exception as error:
                    # A wrong OTEL_ variable, say. Messages matter more than their spans.
                    self._complaints.log(logging.ERROR, f"no spans are sent: {error}")

    async def mend(self) -> None:
        """Open the queue, which also recovers it after a failed sync."""
        await self._close_queue(grace=0)
        if shortage := self.view.allowance.grant(self.settings):
            self.problem = shortage
            return
        try:
            self._queue = await asyncio.to_thread(self._open_queue)
        except (Error, OSError) as error:
            self.problem = str(error)
            self._complaints.about(error)
        else:
            self.problem = None
            self._match_relays()

    def _open_queue(self) -> Queue[Any]:
        # Under the lock, or the stream could be deleted and another made in its place meanwhile.
        catalog = self.view.catalog
        with catalog.editing() as contents:
            if contents.stream(self.id).uid != self.settings.uid:
                raise Closed("it was deleted")
            self._in_use = self._in_use or catalog.try_lock(self.settings.uid, "open", shared=True)
        share(catalog.queue_path(self.id))
        return Queue(catalog.queue_path(self.id), create=False)

    async def open_reader(self, relay: RelaySettings) -> Reader[Any]:
        def open_reader(queue: Queue[Any]) -> Reader[Any]:
            _changes.tidy(self.view.catalog, self.settings, queue)
            return queue._inner.reader(
                relay.group,
                retry=relay.retry,
                on_dead="hold_key" if relay.on_dead == "hold" else "continue",
                # No message can kill a relay, and one handed out alone would stop the other relays.
                quarantines=False,
            )

        return await asyncio.to_thread(open_reader, self.queue)

    def _match_relays(self) -> None:
        wanted = self.settings.relays if self._queue is not None else {}
        for number, relay in list(self._relays.items()):
            if wanted.get(number) != relay.settings:
                self._stop_relay(number, GRACE if number in wanted else 0)
        for number, settings in wanted.items():
            if number not in self._relays:
                self._relays[number] = Relay(self, settings)
            self._relays[number].look_again()

    def _stop_relay(self, number: int, grace: float) -> None:
        relay = self._relays.pop(number)
        relay.stop(grace)
        self._await_at_close(relay.task)

    def _await_at_close(self, work: asyncio.Task[None] | Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._ending.add(task)
        task.add_done_callback(self._ending.discard)

    def _close_spans(self) -> None:
        if self.spans is not None:
            self._await_at_close(asyncio.to_thread(self.spans.close))
            self.spans = None

    def notice(self, error: BaseException) -> None:
        if isinstance(error, Poisoned):
            self.problem = str(error)

    def commit_failed(self, error: BaseException) -> None:
        if not isinstance(error, TooLarge):
            self._complaints.about(error)
        if isinstance(error, DiskFull):
            self._found_full = time.monotonic()
        self.notice(error)

    def apply_retention(self) -> None:
        """It blocks."""
        _changes.tidy(self.view.catalog, self.settings, self.queue)
        # The queue's own, since `settings` may be out of date.
        _changes.apply_retention(self.queue, timedelta(seconds=self.queue.options["keep"] or 0))

    async def share_timings(self) -> Sums:
        # One at a time, or the answer could lack what another call has taken and not yet added.
        async with self._sharing:
            return await asyncio.to_thread(self.timings.share, self.timings.take())

    async def close(self, grace: float) -> None:
        self.problem = "it is closing"
        await self._close_queue(grace)
        self._close_spans()
        await asyncio.gather(*self._ending, return_exceptions=True)
        if self._in_use is not None:
            await self.share_timings()
            self._in_use.close()
        self.view.allowance.give_back(self.settings)

    async def _close_queue(self, grace: float) -> None:
        relays = [relay.task for relay in self._relays.values()]
        for number in list(self._relays):
            self._stop_relay(number, grace)
        await asyncio.gather(*(self._ending if grace else relays), return_exceptions=True)
        queue, self._queue = self._queue, None
        await self.intake.drain()
        if queue is not None:
            # All that was confirmed is on disk already.
            with suppress(Error):
                await asyncio.to_thread(queue.close)


def _open_spans(stream_id: str, endpoint: str) -> Spans:
    spans: Spans = import_module("stowq.streams._spans").Spans(stream_id, endpoint)
    return spans


class Counts(NamedTuple):
    received: int
    relayed: int
    failed: int
    stored: int
    disk_bytes: int
    relays: dict[int, Stats]


def read_counts(stream: Stream) -> Counts:
    """It blocks."""
    queue, settings, relays = stream.queue, stream.settings, {}
    for number, relay in settings.relays.items():
        with suppress(NotFound):  # Deleted just now.
            relays[number] = queue.stats(relay.group)
    whole = next(iter(relays.values()), None) or queue.stats()
    return Counts(
        received=whole.enqueued,
        relayed=settings.past_relayed + sum(each.acked for each in relays.values()),
        failed=settings.past_failed + sum(each.dead_lettered for each in relays.values()),
        stored=queue._inner.count(0, queue._inner.locate("latest")),
        disk_bytes=whole.disk_bytes,
        relays=relays,
    )

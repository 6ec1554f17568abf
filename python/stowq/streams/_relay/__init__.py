"""A running relay: it takes its group's messages and delivers them.

One process at a time leads a relay, so its limit on deliveries holds however many servers there
are. A message is taken only when it can be sent at once, or in the look for a probe, so a crash
costs few others an attempt.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from stowq._errors import Closed, Corrupt, Error, LeaseLost, NotFound
from stowq._native import Message
from stowq._os import loops
from stowq._os.readiness import readable
from stowq.streams._filters import Filter, Undecidable
from stowq.streams._log import ThrottledLog
from stowq.streams._relay import health
from stowq.streams._relay.breaker import Breaker, Verdict
from stowq.streams._relay.endpoint import Cause, DeliveryFailure, Endpoint
from stowq.streams._relay.sources import ReplaySource, Source, outwait
from stowq.streams._settings import BODY_HEADERS, RelaySettings, ReplaySettings
from stowq.streams._stream import Stream

T = TypeVar("T")

# A leader that dies wakes nobody, so the other servers try its lock this often.
_TAKEOVER_POLL = 0.1
_PAUSE_AFTER_ERROR = 1.0
# How often a replay looks whether a retry is due, or a pause is over.
_REPLAY_POLL = 0.1
# The least time between two writes of the health file.
_SHARE_EVERY = 0.05
# A page of candidates for a probe ends early once their bodies add up to this.
_PAGE_BYTES = 16 * 2**20
# How long the pages that a look has gone through stay out of its way.
_PASSED_SECONDS = 3
# A larger body is filtered off the loop.
_SMALL_BODY = 16 * 1024
_DEAD = "it is now a dead letter"
_REPLAY_FAILED = "its replay has failed"
_CODEC_TYPES = {"json": "application/json", "msgpack": "application/msgpack"}


class Relay:
    """`refresh` catches up with changes to the settings, and may stop the relay."""

    def __init__(
        self, stream: Stream, settings: RelaySettings, refresh: Callable[[], Awaitable[None]]
    ) -> None:
        self.settings = settings
        self._stream, self._refresh = stream, refresh
        self._retry = settings.retry
        self._id_prefix = f"msg_{stream.settings.uid}_{settings.config_id}_"
        self._log = ThrottledLog(f"stream {stream.id}, relay {settings.config_id}")
        self._workers: set[asyncio.Task[None]] = set()
        self._vacancy = asyncio.Event()
        self._settings_changed = asyncio.Event()
        chosen = settings.filter
        self._filter = None if chosen is None else Filter(chosen.headers, chosen.body)
        self._health = health.Health(settings.revision)
        self._health_changed = asyncio.Event()
        self._storing: asyncio.Future[bool] | None = None
        self._breaker = Breaker(settings, self._health)
        self._replaying: ReplaySource | None = None
        self._stopping = False
        self._grace = 0.0
        self._task = asyncio.create_task(self._run(), name=f"stowq {stream.id} {settings.group}")

    def stop(self, grace: float) -> asyncio.Task[None]:
        """Start no more deliveries. The task ends when those in flight have, or after `grace`."""
        self._stopping, self._grace = True, grace
        self._task.cancel()
        return self._task

    def recheck_settings(self) -> None:
        """The stream's settings have changed, and may allow more deliveries or have a replay."""
        self._vacancy.set()
        self._settings_changed.set()

    @property
    def _limit(self) -> int:
        stream = self._stream.settings
        is_single = stream.ordering_required or self._health.is_backing_off
        return 1 if is_single else stream.relay_worker_count

    @property
    def _next_replay(self) -> ReplaySettings | None:
        current = self._stream.settings.relays.get(self.settings.config_id)
        return current.replays.waiting[0] if current and current.replays.waiting else None

    async def _run(self) -> None:
        while not self._stopping:
            try:
                await self._stream.is_open.wait()
                if (leadership := self._stream.try_lock(self.settings.group)) is None:
                    await asyncio.sleep(_TAKEOVER_POLL)
                    continue
                try:
                    await self._lead()
                finally:
                    leadership.release()
            except Exception as error:
                await self._report(error)
                await asyncio.sleep(_PAUSE_AFTER_ERROR)

    async def _lead(self) -> None:
        stream, settings = self._stream, self.settings
        await stream.reconcile()
        self._health = await loops.run(partial(health.load, stream, settings))
        self._breaker = Breaker(settings, self._health)
        async with AsyncExitStack() as ending:
            source = await stream.call(partial(Source, stream, settings, settings.group))
            ending.push_async_callback(source.close)
            # The first call may wait, so it is not made on the loop.
            await self._off_loop(source.reader.fileno)
            endpoint = Endpoint(settings)
            ending.push_async_callback(endpoint.close)
            ending.push_async_callback(self._close_replay)
            ending.push_async_callback(self._store_health)
            _start(ending, self._share_health())
            ending.push_async_callback(self._finish_deliveries)
            _start(ending, self._run_replays(endpoint))
            while True:
                if not await self._dispatch(source, endpoint):
                    await readable(source.reader, None)

    async def _off_loop(self, call: Callable[[], T]) -> T:
        return await outwait(self._stream, call)

    async def _share_health(self) -> None:
        while True:
            await self._health_changed.wait()
            await asyncio.sleep(_SHARE_EVERY if await self._store_health() else _PAUSE_AFTER_ERROR)

    async def _store_health(self) -> bool:
        if self._storing is not None:  # A write outlives the task that began it.
            await asyncio.wait([self._storing])
        is_deleted = self._stopping and not self._grace
        if self._health_changed.is_set() and not is_deleted:
            self._health_changed.clear()
            encoded = msgspec.json.encode(self._health)
            store = partial(health.store, self._stream, self.settings, encoded)
            self._storing = asyncio.ensure_future(loops.run(store))
            if not await asyncio.shield(self._storing):
                self._health_changed.set()
                return False
        return True

    async def _run_replays(self, endpoint: Endpoint) -> None:
        while True:
            try:
                self._settings_changed.clear()
                if (replay := self._next_replay) is None:
                    await self._settings_changed.wait()
                    continue
                with suppress(NotFound):  # Its group was removed, which ends it.
                    await self._run_replay(replay, endpoint)
                await self._close_replay()
                await self._stream.end_replays(self.settings.config_id, [replay.group])
                await self._refresh()
            except Exception as error:
                await self._report(error)
                await self._close_replay()
                await asyncio.sleep(_PAUSE_AFTER_ERROR)

    async def _run_replay(self, replay: ReplaySettings, endpoint: Endpoint) -> None:
        opening = partial(ReplaySource, self._stream, self.settings, replay)
        source = self._replaying = await self._stream.call(opening)
        while self._next_replay == replay:
            self._vacancy.clear()
            if not await self._dispatch(source, endpoint):
                if source.is_done:
                    return
                await _wait(self._vacancy, _REPLAY_POLL)

    async def _close_replay(self) -> None:
        if self._replaying is not None:
            await self._replaying.close()
            self._replaying = None

    async def _dispatch(self, source: Source, endpoint: Endpoint) -> bool:
        """Wait until a delivery may start, and start it. False if no message was ready."""
        while (wait := self._health.wait_left()) or len(self._workers) >= self._limit:
            self._vacancy.clear()
            await _wait(self._vacancy, wait or None)
        if self._health.is_open:
            message = await self._choose_probe(source)
        else:
            message = await self._receive(source)
        if message is not None:
            self._workers.add(asyncio.create_task(self._work(source, endpoint, message)))
        return message is not None

    async def _receive(self, source: Source) -> Message[Any] | None:
        while True:
            try:
                return await source.receive()
            except Corrupt as error:
                if not error.positions:
                    raise
                await self._report(error)  # They are dead letters now, and the rest flow.

    async def _choose_probe(self, source: Source) -> Message[Any] | None:
        """A queue gives its lowest ready message, so those before the probe are held a moment."""
        if not (page := await self._hold_page(source)):
            return None
        for _ in range(self._breaker.pages - 1):
            if not (further := await self._hold_page(source)):
                break
            await self._off_loop(partial(_release_all, page.values(), _PASSED_SECONDS))
            page = further
        probe = page.pop(self._breaker.choose(page))
        await self._off_loop(partial(_release_all, page.values(), 0))
        return probe

    async def _hold_page(self, source: Source) -> dict[int, Message[Any]]:
        page: dict[int, Message[Any]] = {}
        size = 0
        while len(page) < self._breaker.page_size and size < _PAGE_BYTES:
            if (message := await self._receive(source)) is None:
                break
            if await self._is_wanted(source, message):
                page[message.position] = message
                size += len(message.raw)
        return page

    async def _work(self, source: Source, endpoint: Endpoint, message: Message[Any]) -> None:
        """Deliver `message`, and then more of the relay's own for as long as some are ready."""
        is_replayed = isinstance(source, ReplaySource)
        try:
            while True:
                if await self._is_wanted(source, message):
                    is_over_limit = len(self._workers) > self._limit
                    if self._stopping or is_over_limit or self._health.wait_left():
                        await self._off_loop(message.release)
                        return
                    await self._deliver(source, endpoint, message)
                if self._stopping or is_replayed or self._health.is_backing_off:
                    return
                if not (ready := source.reader._poll(1)):
                    return
                message = ready[0]
        except Exception as error:
            if not (is_replayed and isinstance(error, NotFound)):  # Else the replay was cancelled.
                await self._report(error)
            await self._release_after_error(message)
        finally:
            self._workers.discard(asyncio.current_task())
            self._vacancy.set()

    async def _is_wanted(self, source: Source, message: Message[Any]) -> bool:
        """False for a message that the filter does not pick, which is then settled."""
        await self._refresh()
        if self._filter is None or self._stopping:  # The filter of a changed relay may pick it.
            return True
        body = message.raw
        matches = partial(self._filter.matches, self._headers_of(message), body)
        try:
            if matches() if len(body) <= _SMALL_BODY else await loops.run(matches):
                return True
        except Undecidable as error:
            reason = f"the filter cannot be applied: {error}"
            await self._off_loop(partial(message.reject, reason))
            self._log.log(logging.ERROR, f"message {message.position}: {reason}; {_fate(source)}")
            return False
        await source.skip(message)
        self._health.filtered += 1
        self._health_changed.set()
        return False

    async def _release_after_error(self, message: Message[Any]) -> None:
        """Its reader stays open, so a message that could not be settled would be held for ever."""
        while not (message._settled or self._stopping):
            await asyncio.sleep(_PAUSE_AFTER_ERROR)
            try:
                await self._off_loop(message.release)
            except (LeaseLost, Closed, NotFound):
                return
            except Error as error:
                await self._report(error)

    def _headers_of(self, message: Message[Any]) -> dict[str, str]:
        stored = message.headers
        passed = (*BODY_HEADERS, *self._stream.settings.keep_headers)
        headers = {name: stored[name] for name in passed if name in stored}
        if message.codec in _CODEC_TYPES:
            headers["content-type"] = _CODEC_TYPES[message.codec]
        return headers

    async def _deliver(self, source: Source, endpoint: Endpoint, message: Message[Any]) -> None:
        stream, started, is_probe = self._stream, time.perf_counter(), self._health.is_open
        # With the time, since a restored backup gives positions out for a second time.
        millis = int(message.timestamp.timestamp() * 1000)
        delivery_id = f"{self._id_prefix}{message.position}_{millis}"
        failure = await endpoint.send(delivery_id, message.raw, self._headers_of(message))
        seconds = time.perf_counter() - started
        stream.timings.attempts += 1
        stream.timings.relay_seconds += seconds
        if stream.spans:
            reason = failure and failure.reason
            stream.spans.relay(seconds, self.settings.config_id, message, reason)
        if failure is not None:
            await self._fail(source, message, failure, is_probe=is_probe)
            return
        if self._health.is_open:
            self._log.log(logging.INFO, "the endpoint works again")
        if self._breaker.note_success(message.position):
            self._health_changed.set()
            self._vacancy.set()
        if not message._try_ack():
            await self._off_loop(message.ack)

    async def _fail(
        self, source: Source, message: Message[Any], failure: DeliveryFailure, *, is_probe: bool
    ) -> None:
        if failure.cause is Cause.GONE:
            await self._refresh()
        wait, reason = self._retry.wait_after(message.attempt), failure.reason
        is_last = wait is None
        verdict = self._breaker.note_failure(message, failure, is_probe=is_probe, is_last=is_last)
        self._health_changed.set()
        self._vacancy.set()
        level = logging.WARNING
        # A wait for the whole relay is in its health alone, where a resume or a change can end it.
        asked = 0 if failure.slows_relay else failure.retry_after
        if failure.cause is Cause.GONE and self._stopping:  # It may have another endpoint by now.
            outcome, settle = "it will be tried again", partial(message.release)
        elif failure.cause is Cause.GONE:
            await source.pause_relay()
            level, outcome = logging.ERROR, "the relay is paused until it is resumed"
            settle = partial(message.release)
        elif verdict is Verdict.SPARE:
            outcome = "the relay backs off, and no attempt is spent"
            settle = partial(message.release, delay=asked)
        elif wait is None or verdict is Verdict.GIVE_UP:
            level, outcome = logging.ERROR, _fate(source)
            settle = partial(message.reject, reason)
        else:
            outcome = "it will be tried again"
            settle = partial(message.nack, reason, delay=max(wait, asked))
        with suppress(LeaseLost):
            await self._off_loop(settle)
        attempt = f"message {message.position}, attempt {message.attempt}"
        self._log.log(level, f"{attempt}: {reason}; {outcome}")

    async def _report(self, error: Exception) -> None:
        # Another process may have just deleted the relay, and then its errors are no news.
        with suppress(Error, OSError):
            await self._refresh()
        if not (self._stopping or isinstance(error, Closed)):
            self._log.exception(error)
            self._stream.note_error(error)

    async def _finish_deliveries(self) -> None:
        try:
            if self._workers and self._grace:
                await asyncio.wait(self._workers, timeout=self._grace)
        finally:
            workers, self._workers = self._workers, set()
            for worker in workers:
                worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


def _fate(source: Source) -> str:
    """What becomes of a message that is given up. A replay's dead letters go with its group."""
    return _REPLAY_FAILED if isinstance(source, ReplaySource) else _DEAD


def _release_all(messages: Iterable[Message[Any]], delay: float) -> None:
    for message in messages:
        if not message._settled:  # This is called again after a stall.
            message.release(delay=delay)


def _start(ending: AsyncExitStack, work: Coroutine[Any, Any, None]) -> None:
    """Run `work` until `ending` unwinds."""
    task = asyncio.create_task(work)
    ending.push_async_callback(asyncio.wait, [task])
    ending.callback(task.cancel)


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()

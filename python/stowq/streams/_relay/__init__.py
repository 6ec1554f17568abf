"""A running relay: it takes its group's messages and delivers them.

One process at a time leads a relay, so its limit on deliveries holds however many servers there
are. A message is taken only when it can be sent at once, so a crash costs no other an attempt.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from stowq._errors import Closed, Corrupt, Error, LeaseLost, Stalled
from stowq._native import Message
from stowq._os.readiness import readable
from stowq._os.waiting import Backoff
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader
from stowq.streams._log import ThrottledLog
from stowq.streams._relay.endpoint import DeliveryFailure, Endpoint
from stowq.streams._settings import RelaySettings
from stowq.streams._stream import Stream

T = TypeVar("T")

# A leader that dies wakes nobody, so the other servers try its lock this often.
_TAKEOVER_POLL = 0.1
_PAUSE_AFTER_ERROR = 1.0
_BODY_HEADERS = ("content-type", "content-encoding")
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
        self._stopping = False
        self._grace = 0.0
        self._task = asyncio.create_task(self._run(), name=f"stowq {stream.id} {settings.group}")

    def stop(self, grace: float) -> asyncio.Task[None]:
        """Start no more deliveries. The task ends when those in flight have, or after `grace`."""
        self._stopping, self._grace = True, grace
        self._task.cancel()
        return self._task

    def recheck_limit(self) -> None:
        """The stream's settings have changed, and may allow more deliveries in flight."""
        self._vacancy.set()

    @property
    def _limit(self) -> int:
        stream = self._stream.settings
        return 1 if stream.ordering_required else stream.relay_worker_count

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
        await self._stream.reconcile()
        async with AsyncExitStack() as ending:
            reader = await self._stream.call(self._open_reader)
            ending.push_async_callback(self._off_loop, reader.close)
            endpoint = Endpoint(self.settings)
            ending.push_async_callback(endpoint.close)
            ending.push_async_callback(self._finish_deliveries)
            await self._dispatch(reader, endpoint)

    def _open_reader(self, queue: Queue[Any]) -> Reader[Any]:
        reader = queue._inner.reader(
            self.settings.group,
            retry=self._retry,
            on_dead="hold_key" if self.settings.on_dead == "hold" else "continue",
            # No message can kill a relay, and one in quarantine would stop the other relays.
            quarantines=False,
        )
        reader.fileno()  # The first call may wait, so it is made here and not on the loop.
        return reader

    async def _off_loop(self, call: Callable[[], T]) -> T:
        """Outwaits a stall, so that a message that was delivered meanwhile is not sent again."""
        backoff = Backoff(0.01, _PAUSE_AFTER_ERROR)
        while True:
            with suppress(Stalled):
                return await self._stream.bulkhead.run(call)
            await asyncio.sleep(backoff.next())  # `try_recv` raises at once for a known stall.

    async def _dispatch(self, reader: Reader[Any], endpoint: Endpoint) -> None:
        while True:
            while len(self._workers) >= self._limit:
                self._vacancy.clear()
                await self._vacancy.wait()
            try:
                message = await self._try_receive(reader)
            except Corrupt as error:
                if not error.positions:
                    raise
                await self._report(error)  # They are dead letters now, and the rest flow.
                continue
            if message is None:
                await readable(reader, None)
            else:
                self._workers.add(asyncio.create_task(self._work(reader, endpoint, message)))

    async def _try_receive(self, reader: Reader[Any]) -> Message[Any] | None:
        try:
            batch = reader._poll(1, decisive=True)
        except Stalled:  # The lock is busy. `recv_async` would keep trying it on the loop.
            return await self._off_loop(reader.try_recv)
        return batch[0] if batch else None

    async def _work(self, reader: Reader[Any], endpoint: Endpoint, message: Message[Any]) -> None:
        """Deliver `message`, and then more for as long as some are ready."""
        try:
            while True:
                await self._refresh()
                if self._stopping or len(self._workers) > self._limit:
                    await self._off_loop(message.release)
                    return
                await self._deliver(endpoint, message)
                if self._stopping or not (ready := reader._poll(1)):
                    return
                message = ready[0]
        except Exception as error:
            await self._report(error)
            await self._release_after_error(message)
        finally:
            self._workers.discard(asyncio.current_task())
            self._vacancy.set()

    async def _release_after_error(self, message: Message[Any]) -> None:
        """Its reader stays open, so a message that could not be settled would be held for ever."""
        while not (message._settled or self._stopping):
            await asyncio.sleep(_PAUSE_AFTER_ERROR)
            try:
                await self._off_loop(message.release)
            except (LeaseLost, Closed):
                return
            except Error as error:
                await self._report(error)

    async def _deliver(self, endpoint: Endpoint, message: Message[Any]) -> None:
        stream, started = self._stream, time.perf_counter()
        stored = message.headers
        passed = (*_BODY_HEADERS, *stream.settings.keep_headers)
        headers = {name: stored[name] for name in passed if name in stored}
        if message.codec in _CODEC_TYPES:
            headers["content-type"] = _CODEC_TYPES[message.codec]
        # With the time, since a restored backup gives positions out for a second time.
        millis = int(message.timestamp.timestamp() * 1000)
        delivery_id = f"{self._id_prefix}{message.position}_{millis}"
        failure = await endpoint.send(delivery_id, message.raw, headers)
        seconds = time.perf_counter() - started
        stream.timings.attempts += 1
        stream.timings.relay_seconds += seconds
        if stream.spans:
            reason = failure and failure.reason
            stream.spans.relay(seconds, self.settings.config_id, message, reason)
        if failure is not None:
            await self._fail(message, failure)
        elif not message._try_ack():
            await self._off_loop(message.ack)

    async def _fail(self, message: Message[Any], failure: DeliveryFailure) -> None:
        wait = self._retry.wait_after(message.attempt)
        with suppress(LeaseLost):
            if wait is None:
                await self._off_loop(partial(message.reject, failure.reason))
            else:
                delay = max(wait, failure.retry_after)
                await self._off_loop(partial(message.nack, failure.reason, delay=delay))
        outcome = "it is now a dead letter" if wait is None else "it will be tried again"
        self._log.log(
            logging.ERROR if wait is None else logging.WARNING,
            f"message {message.position}, attempt {message.attempt}: {failure.reason}; {outcome}",
        )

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

"""A running relay: it takes its group's messages and delivers them.

One process at a time runs a relay, so its limit on deliveries holds however many servers there are.
A message is taken only when it can be sent at once, so a crash costs no other message an attempt.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stowq._errors import Corrupt, Error, LeaseLost
from stowq._native import Message, Record
from stowq._queue.reader import Reader
from stowq.streams._log import Complaints
from stowq.streams._relay.endpoint import Endpoint, Setback
from stowq.streams._settings import RelaySettings

if TYPE_CHECKING:
    from stowq.streams._stream import Stream

# How long deliveries in flight get to finish, when their relay is changed or the server stops.
GRACE = 5.0
_TAKEOVER_POLL = 0.1
_PAUSE_AFTER_ERROR = 1.0
_BODY_HEADERS = ("content-type", "content-encoding")
_CODEC_TYPES = {"json": "application/json", "msgpack": "application/msgpack"}


class Relay:
    def __init__(self, stream: Stream, settings: RelaySettings) -> None:
        self.settings = settings
        self._stream = stream
        self._retry = settings.retry
        self._id_prefix = f"msg_{stream.settings.uid}_{settings.config_id}_"
        self._complaints = Complaints(f"stream {stream.id}, relay {settings.config_id}")
        self._workers: set[asyncio.Task[None]] = set()
        self._vacancy = asyncio.Event()
        self._stopping = False
        self._grace = 0.0
        self.task = asyncio.create_task(self._run(), name=f"stowq {stream.id} {settings.group}")

    def stop(self, grace: float) -> None:
        """Start no more deliveries. `task` ends when those in flight have, or after `grace`."""
        if not self._stopping:
            self._stopping, self._grace = True, grace
            self.task.cancel()

    def look_again(self) -> None:
        """The stream's settings have changed."""
        self._vacancy.set()

    async def _run(self) -> None:
        catalog, uid = self._stream.view.catalog, self._stream.settings.uid
        while not self._stopping:
            try:
                if (turn := catalog.try_lock(uid, self.settings.group)) is None:
                    await asyncio.sleep(_TAKEOVER_POLL)
                    continue
                with turn:
                    await self._take_turn()
            except Exception as error:
                self._trouble(error)
                await asyncio.sleep(_PAUSE_AFTER_ERROR)

    async def _take_turn(self) -> None:
        reader = await self._stream.open_reader(self.settings)
        endpoint = Endpoint(self.settings)
        try:
            await self._dispatch(reader, endpoint)
        finally:
            try:
                await self._finish_deliveries()
            finally:
                await endpoint.close()
                await asyncio.to_thread(reader.close)

    async def _dispatch(self, reader: Reader[Any], endpoint: Endpoint) -> None:
        while True:
            while len(self._workers) >= self._width:
                self._vacancy.clear()
                await self._vacancy.wait()
            try:
                message = await reader.recv_async()
            except Corrupt as error:
                if not error.positions:
                    raise
                self._trouble(error)
                continue
            if message is not None:
                worker = asyncio.create_task(self._work(reader, endpoint, message))
                self._workers.add(worker)

    @property
    def _width(self) -> int:
        stream = self._stream.settings
        return 1 if stream.ordering_required else stream.relay_worker_count

    async def _work(self, reader: Reader[Any], endpoint: Endpoint, message: Message[Any]) -> None:
        """Deliver `message`, and then more for as long as some are ready."""
        view = self._stream.view
        try:
            while True:
                if view.is_stale():
                    await view.refresh()
                if self._stopping or len(self._workers) > self._width:
                    message.release()
                    return
                await self._deliver(endpoint, message)
                if self._stopping or not (ready := reader._poll(1)):
                    return
                message = ready[0]
        except Exception as error:
            self._trouble(error)
            await self._give_back(message)
        finally:
            self._workers.discard(asyncio.current_task())
            self._vacancy.set()

    async def _give_back(self, message: Message[Any]) -> None:
        """Its reader stays open, so a message that could not be settled must be tried again."""
        while not (message._settled or self._stopping):
            await asyncio.sleep(_PAUSE_AFTER_ERROR)
            try:
                message.release()
            except LeaseLost:
                return
            except Error as error:
                self._trouble(error)

    async def _deliver(self, endpoint: Endpoint, message: Message[Any]) -> None:
        stream, started = self._stream, time.perf_counter()
        stored = message.headers
        passed = (*_BODY_HEADERS, *stream.settings.keep_headers)
        headers = {name: stored[name] for name in passed if name in stored}
        if message.codec in _CODEC_TYPES:
            headers["content-type"] = _CODEC_TYPES[message.codec]
        setback = await endpoint.send(self._delivery_id(message), message.raw, headers)
        seconds = time.perf_counter() - started
        stream.timings.delivered(seconds)
        if stream.spans:
            stream.spans.relay(
                seconds, self.settings.config_id, message, setback and setback.reason
            )
        if setback is None:
            message.ack()
        else:
            self._fail(message, setback)
            # A failure can come with no wait at all, and then nothing else would get to run.
            await asyncio.sleep(0)

    def _delivery_id(self, record: Record[Any]) -> str:
        # With the time, since a restored backup gives positions out for a second time.
        return f"{self._id_prefix}{record.position}_{int(record.timestamp.timestamp() * 1000)}"

    def _fail(self, message: Message[Any], setback: Setback) -> None:
        wait = self._retry.wait_after(message.attempt)
        with suppress(LeaseLost):
            if wait is None:
                message.reject(setback.reason)
            else:
                message.nack(setback.reason, delay=max(wait, setback.retry_after))
        outcome = "it is now a dead letter" if wait is None else "it will be tried again"
        self._complaints.log(
            logging.ERROR if wait is None else logging.WARNING,
            f"message {message.position}, attempt {message.attempt}: {setback.reason}; {outcome}",
        )

    def _trouble(self, error: Exception) -> None:
        if not self._stopping:
            self._complaints.about(error)
            self._stream.notice(error)

    async def _finish_deliveries(self) -> None:
        try:
            if self._workers and self._grace:
                await asyncio.wait(self._workers, timeout=self._grace)
        finally:
            workers, self._workers = self._workers, set()
            for worker in workers:
                worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)

"""Where a relay's messages come from: its own group, and the groups of its replays."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from stowq._errors import NotFound, Stalled
from stowq._native import Message
from stowq._os.waiting import Backoff
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader
from stowq.streams._settings import RelaySettings, ReplaySettings
from stowq.streams._stream import Stream

T = TypeVar("T")

_LONGEST_PAUSE = 1.0
# A message that is skipped waits so long, so that no worker takes it before it is cancelled.
_SKIP_SECONDS = 5


async def outwait(stream: Stream, call: Callable[[], T]) -> T:
    """Call off the loop and outwait a stall, so that a delivered message is not sent again."""
    backoff = Backoff(0.01, _LONGEST_PAUSE)
    while True:
        with suppress(Stalled):
            return await stream.bulkhead.run(call)
        await asyncio.sleep(backoff.next())  # `try_recv` raises at once for a known stall.


class Source:
    """The messages of one group. Making it blocks."""

    def __init__(self, stream: Stream, relay: RelaySettings, group: str, queue: Queue[Any]) -> None:
        self._stream, self._queue, self._group = stream, queue, group
        self._relay_group = relay.group
        self.reader: Reader[Any] = queue._inner.reader(
            group,
            retry=relay.retry,
            on_dead=relay.reader_on_dead if group == relay.group else "continue",
            # No message can kill a relay, and one in quarantine would stop the other relays.
            quarantines=False,
        )

    async def receive(self) -> Message[Any] | None:
        """A message that is ready now."""
        try:
            batch = self.reader._poll(1, decisive=True)
        except Stalled:  # The lock is busy. `recv_async` would keep trying it on the loop.
            return await outwait(self._stream, self.reader.try_recv)
        return batch[0] if batch else None

    async def skip(self, message: Message[Any]) -> None:
        """Settle `message` with no ack, since the group's acks are the count of deliveries."""

        def cancel() -> None:
            if not message._settled:
                message.release(delay=_SKIP_SECONDS)
            self._queue.cancel(message.position, group=self._group)

        await outwait(self._stream, cancel)

    async def pause_relay(self) -> None:
        """It is on disk when this returns."""
        await outwait(self._stream, partial(self._queue.pause, self._relay_group))

    async def close(self) -> None:
        await outwait(self._stream, self.reader.close)


class ReplaySource(Source):
    """The messages that a replay has chosen, one span at a time."""

    def __init__(
        self, stream: Stream, relay: RelaySettings, replay: ReplaySettings, queue: Queue[Any]
    ) -> None:
        if replay.group not in queue.groups:  # A reader would make it again.
            raise NotFound(f"the group {replay.group} was removed")
        super().__init__(stream, relay, replay.group, queue)
        self._spans = replay.spans
        self.is_done = False

    async def receive(self) -> Message[Any] | None:
        while await outwait(self._stream, self._enter_span):
            if (message := await super().receive()) is None:
                break
            if not await outwait(self._stream, partial(self._leave_to_relay, message.position)):
                return message
            await self.skip(message)
        return None

    def _enter_span(self) -> bool:
        """Confine the reader to the first span that is not settled. False if none, or if paused."""
        queue = self._queue
        while True:
            floor, unsettled = queue._inner.backlog(self._group)
            span = next((span for span in self._spans if span[1] > floor), None)
            if span is None or not unsettled:
                self.is_done = True
                return False
            if floor >= span[0]:
                self.reader._bound(1, span[1])  # A stream is one partition, and never grows.
                return not queue.stats(self._relay_group).paused
            queue.seek(span[0], group=self._group)

    def _leave_to_relay(self, position: int) -> bool:
        """Whether the relay's own group will deliver it. A dead letter there is retried."""
        progress = self._queue._inner.progress(position, self._relay_group)
        if progress is not None and progress.state == "dead":
            self._queue.retry_dead([position], group=self._relay_group)
        return progress is not None and progress.state != "settled"

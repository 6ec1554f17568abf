"""Reading a stream in order, claiming nothing."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from secrets import token_hex

from stowq.nats._pulls import Inbox, numbers
from stowq.nats._stream import NANOSECONDS, Stored, Stream

# Making a consumer costs a cluster about as much as this many single reads.
_SINGLE_READS = 16
_PAGE = 1000
_PAGE_BYTES = 4 << 20
_IDLE_LIMIT = 30
_SILENCE = 1


class Scan:
    """Short stretches are read from the leader, and long ones through a passing consumer.

    The end is always the leader's word, since that consumer may sit on a replica that lags.
    """

    def __init__(self, stream: Stream, subject: str, start: int, *, bodies: bool = True) -> None:
        self._stream = stream
        self._subject = subject
        self._bodies = bodies
        self.next = max(start, 1)
        self._streak = 0
        self._consumer: tuple[str, Inbox] | None = None
        self._turn = 0
        self.lock = asyncio.Lock()
        """Held around `page` by a caller that another may close the scan under."""

    async def page(self) -> list[Stored]:
        """The next few messages, or none at the present end."""
        page = await self._pulled() if self._streak >= _SINGLE_READS else []
        if not page:
            [stored] = await self._stream.find([{"seq": self.next, "next_by_subj": self._subject}])
            page = [stored] if stored else []
            self._streak = self._streak + 1 if stored else 0
        if page:
            self.next = page[-1].seq + 1
        return page

    async def close(self) -> None:
        async with self.lock:
            await self._drop_consumer()

    async def _drop_consumer(self) -> None:
        self._streak = 0
        if self._consumer:
            (name, inbox), self._consumer = self._consumer, None
            await inbox.close()
            # If this is lost, the server deletes the consumer when it has been idle.
            await self._stream.link.ask([self._stream.request("CONSUMER.DELETE", consumer=name)])

    async def _pulled(self) -> list[Stored]:
        name, inbox = self._consumer or await self._make_consumer()
        pull = await inbox.pull(name, _PAGE, max_bytes=_PAGE_BYTES)
        healthy = await inbox.finish(pull, _SILENCE)
        page = []
        for message in inbox.collect():
            _, _, seq, turn, time = numbers(message.reply)
            if turn != self._turn + 1:
                healthy = False  # one was lost on the way
                break
            self._turn = turn
            if seq >= self.next:
                page.append(Stored(seq, message.subject, message.headers or {}, message.data, time))
        if not healthy or not page:
            await self._drop_consumer()
        return page

    async def _make_consumer(self) -> tuple[str, Inbox]:
        name, inbox = f"scan_{token_hex(8)}", Inbox(self._stream)
        self._consumer, self._turn = (name, inbox), 0
        config = {
            "name": name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.next,
            "filter_subject": self._subject,
            "ack_policy": "none",
            "headers_only": not self._bodies,
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": _IDLE_LIMIT * NANOSECONDS,
        }
        await inbox.open()
        body = {"stream_name": self._stream.name, "config": config}
        # If it fails, so does the pull, and single reads go on.
        await self._stream.link.ask([self._stream.request("CONSUMER.CREATE", body, name)])
        return name, inbox


async def pages(
    stream: Stream, subject: str, start: int = 1, *, bodies: bool = True
) -> AsyncGenerator[list[Stored]]:
    """All from `start` to the present end. Leaving early needs `contextlib.aclosing`."""
    scan = Scan(stream, subject, start, bodies=bodies)
    try:
        while page := await scan.page():
            yield page
    finally:
        await scan.close()

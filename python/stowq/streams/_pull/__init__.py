"""A pull group in this process: it lends messages to workers, and settles them by their receipts.

A loan is in the group's ledger and belongs to no process, so a server can die with nothing lost.
Long polls wait in line on the loop. Only the first has a reader and is woken by the queue, so a
message costs the same however many are waiting.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeAlias, TypeVar

from stowq._errors import Closed, Corrupt, Error, NotFound
from stowq._native import Message
from stowq._os import loops
from stowq._os.readiness import readable
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader
from stowq.streams._log import ThrottledLog
from stowq.streams._pull.polls import Poll
from stowq.streams._pull.receipts import loan_in, receipt_for
from stowq.streams._settings import GroupSettings
from stowq.streams._stream import Stream

T = TypeVar("T")
Verdict: TypeAlias = Literal["ack", "nack", "release", "extend"]
_Messages: TypeAlias = Sequence[Message[Any]]
_Encode: TypeAlias = Callable[[Iterable[tuple[Message[Any], str]]], bytes]

# An answer takes no more messages once they add up to this.
_ANSWER_BYTES = 2**20


class PullGroup:
    """`refresh` catches up with changes to the settings, and may stop the group."""

    def __init__(
        self, stream: Stream, settings: GroupSettings, refresh: Callable[[], Awaitable[None]]
    ) -> None:
        self.settings = settings
        self._stream, self._refresh = stream, refresh
        self._retry = settings.retry
        self._log = ThrottledLog(f"stream {stream.id}, group {settings.group}")
        self._line = asyncio.Lock()
        self._polls: dict[Poll, asyncio.Task[object]] = {}
        self._stopping = False

    def end_waits(self) -> None:
        for poll in self._polls:
            poll.end_wait()

    def stop(self) -> Awaitable[object]:
        """Lend no more. The result is done once what was being taken has been given back."""
        self._stopping = True
        for poll in self._polls:
            poll.abandon()
        return asyncio.gather(*self._polls.values(), return_exceptions=True)

    async def receive(self, poll: Poll, encode: _Encode) -> bytes | None:
        """What `encode` makes of the messages lent and their receipts, or None if none were."""
        if self._stopping:
            return None
        # A task of its own, since a claim that is under way cannot be cancelled, only undone.
        self._polls[poll] = task = asyncio.create_task(self._serve(poll, encode))
        task.add_done_callback(partial(self._forget, poll))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            poll.abandon()
            raise

    def _forget(self, poll: Poll, task: asyncio.Task[bytes | None]) -> None:
        del self._polls[poll]
        if not task.cancelled():
            task.exception()  # It has been logged, and the request may be gone.

    async def _serve(self, poll: Poll, encode: _Encode) -> bytes | None:
        try:
            messages = await self._with_group(partial(self._lend, poll))
        except (Error, OSError):
            if self._stopping:
                return None
            raise
        if not messages:
            return None
        receipts, answer = await loops.run(partial(self._answer, messages, encode))
        # The key may have been changed during the wait, in another process.
        with suppress(Error, OSError):
            await self._refresh()
        if not poll.is_abandoned:
            return answer
        with suppress(Error, OSError):  # Their lease ends in any case.
            await self.settle(receipts, "release")
        return None

    def _answer(self, messages: _Messages, encode: _Encode) -> tuple[list[str], bytes]:
        receipts = [receipt_for(each._loan, self.settings.receipt_secret) for each in messages]
        return receipts, encode(zip(messages, receipts, strict=True))

    async def _lend(self, poll: Poll) -> _Messages:
        messages = await self._stream.call(partial(self._take_once, poll))
        if messages or not poll.may_wait:
            return messages
        self._stream.waiting_polls[self.settings.group] += 1
        try:
            if not await poll.wait_for(self._line.acquire()):
                return ()
            try:
                return await self._wait_at_the_front(poll)
            finally:
                self._line.release()
        finally:
            self._stream.waiting_polls -= Counter([self.settings.group])

    async def _wait_at_the_front(self, poll: Poll) -> _Messages:
        reader = await self._stream.call(partial(self._open_reader, poll))
        try:
            await self._stream.bulkhead.run(reader.fileno)  # The first call may wait.
            while not poll.is_abandoned:
                messages = await self._stream.bulkhead.run(partial(self._take, reader, poll))
                if messages or not (poll.may_wait and await poll.wait_for(readable(reader, None))):
                    return messages
            return ()
        finally:
            loops.hand_over(reader.close)

    def _open_reader(self, poll: Poll, queue: Queue[Any]) -> Reader[Any]:
        return queue._inner.reader(
            self.settings.group,
            retry=self._retry,
            on_dead=self.settings.reader_on_dead,
            lease=poll.lease,
            lends=True,
        )

    def _take_once(self, poll: Poll, queue: Queue[Any]) -> _Messages:
        with self._open_reader(poll, queue) as reader:
            return self._take(reader, poll)

    def _take(self, reader: Reader[Any], poll: Poll) -> _Messages:
        """One by one: a batch can have several of one key, which a worker might run at once."""
        messages: list[Message[Any]] = []
        size, most = 0, 1 if self._stream.settings.ordering_required else poll.max_items
        while len(messages) < most and size < _ANSWER_BYTES and not poll.is_abandoned:
            try:
                message = reader.try_recv()
            except Error as error:
                if isinstance(error, Corrupt) and error.positions:
                    self._log.exception(error)  # They are dead letters now, and the rest flow.
                    continue
                if messages:
                    break  # These are on loan already, and the next request meets the error.
                raise
            if message is None:
                break
            messages.append(message)
            size += len(message.raw) + sum(map(len, chain(*message.headers.items())))
        return messages

    async def settle(
        self,
        receipts: Sequence[str],
        verdict: Verdict,
        *,
        error: str | None = None,
        seconds: float | None = None,
    ) -> list[str]:
        """Returns the receipts that were no longer good. A repeated one counts once."""

        def settle(queue: Queue[Any]) -> list[str]:
            loans = {each: loan_in(each, self.settings.receipt_secret) for each in receipts}
            signed = [(receipt, loan) for receipt, loan in loans.items() if loan is not None]
            lost = queue._inner.settle_loans(
                self.settings.group,
                [loan for _, loan in signed],
                verdict,
                self._retry,
                self.settings.reader_on_dead,
                error or "",
                seconds,
            )
            ended = {signed[index][0] for index in lost}
            return [receipt for receipt, loan in loans.items() if loan is None or receipt in ended]

        return await self._with_group(partial(self._stream.call, settle))

    async def _with_group(self, call: Callable[[], Awaitable[T]]) -> T:
        """Await `call`, and again with a new group if a program has removed the queue's."""
        try:
            try:
                return await call()
            except NotFound:
                await self._refresh()
                if self._stopping:
                    raise
            await self._stream.reconcile()
            return await call()
        except (Error, OSError) as error:
            with suppress(Error, OSError):
                await self._refresh()
            if not (self._stopping or isinstance(error, Closed)):
                self._log.exception(error)
                self._stream.note_error(error)
            raise

"""Storing from an event loop, with group commit.

While one commit is on its way to the disk the writes of the next gather, so they share a thread, a
sync and a wake-up of the loop. Callbacks drive it: a task would add to the wait of a lone write.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, TypeAlias

from stowq._errors import Full, Stalled
from stowq._native import Internals, Prepared, Queue
from stowq._os.loops import hand_over
from stowq._queue.options import blocks_when_full
from stowq._queue.polling import room_backoff

Outcome: TypeAlias = Sequence[int] | BaseException
# The items, the future of their positions, and the deadline on the loop's clock.
_Write: TypeAlias = tuple[Prepared, "asyncio.Future[Sequence[int]]", float]

# Of many writes that wait for room, most tries are for the first few.
_FEW = 32
# One further back may fit where those do not, so all are tried after this long for each of them.
# That is ten times what trying it costs.
_PAUSE_PER_WRITE = 5e-5


class Batcher:
    """Commits one loop's writes to one queue, a batch at a time. Each write has its own outcome.

    Args:
        before_commit: Called on the commit's thread, just before it.
        on_commit: Called after a commit with its seconds, and the outcomes of the writes it ended.
        on_idle: Called when no write is left.
    """

    def __init__(
        self,
        queue: Queue[Any],
        *,
        before_commit: Callable[[], object] | None = None,
        on_commit: Callable[[float, list[Outcome]], object] | None = None,
        on_idle: Callable[[], object] | None = None,
    ) -> None:
        self.max_writes = sys.maxsize
        """The most writes in one commit."""
        self.linger = 0.0
        """Under load, the longest that a write waits for others to join it."""
        self.inner = Internals(queue)
        self._before_commit, self._on_commit, self._on_idle = before_commit, on_commit, on_idle
        self._loop = asyncio.get_running_loop()
        self._pending: list[_Write] = []
        self._pending_since = 0.0
        self._first_deadline = inf
        """No pending write has an earlier one."""
        self._few, self._try_all_at = _FEW, 0.0
        self.is_busy = False
        self._backoff = room_backoff()
        # Set while only blocked writes would be tried, so that a new one need not wait it out.
        self._retry: asyncio.TimerHandle | None = None

    def submit(self, prepared: Prepared, timeout: float | None) -> asyncio.Future[Sequence[int]]:
        """The write's positions. If it is cancelled before its commit starts, nothing is stored."""
        loop, pending = self._loop, self._pending
        if not pending:
            self._pending_since = loop.time()
        # Not `create_future`, which is one more call of Python code.
        future: asyncio.Future[Sequence[int]] = asyncio.Future(loop=loop)
        if timeout is None:
            pending.append((prepared, future, inf))
        else:
            pending.append((prepared, future, deadline := loop.time() + timeout))
            self._first_deadline = min(self._first_deadline, deadline)
        if not self.is_busy:
            self.start()
        elif self._retry is not None:
            self._commit()
        return future

    def start(self) -> None:
        """While it is not busy: commit soon what has been submitted by then."""
        self.is_busy = True
        self._loop.call_soon(self._commit)

    def _gather(self, gathered: int) -> None:
        """Go on gathering for as long as every turn of the loop brings more writes."""
        is_growing = gathered < len(self._pending) < self.max_writes
        if is_growing and self._loop.time() < self._pending_since + self.linger:
            self._loop.call_soon(self._gather, len(self._pending))
        else:
            self._commit()

    def _commit(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None
        pending, writes = self._pending, list[_Write]()
        most = self.max_writes
        if self._loop.time() < min(self._try_all_at, self._first_deadline):
            most = min(most, self._few)
        while pending and not writes:
            taken = pending[:most]
            del pending[:most]
            writes = [write for write in taken if not write[1].done()]
        if writes:
            hand_over(partial(self._store, writes, most))
            return
        self.is_busy = False
        if self._on_idle is not None:
            self._on_idle()

    def _store(self, writes: list[_Write], most: int) -> None:
        """On a thread. It waits neither for room nor for long, since `_conclude` tries again."""
        outcomes: Sequence[Outcome]
        retried: tuple[type[Exception], ...] = (Stalled,)
        started = time.perf_counter()
        try:
            if self._before_commit is not None:
                self._before_commit()
            outcomes = self.inner.store_each([write[0] for write in writes])
            if Full in map(type, outcomes) and blocks_when_full(self.inner):
                retried = (Full, Stalled)
        except BaseException as error:  # Even after a panic, the callers must not wait on.
            outcomes, retried = [error] * len(writes), ()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(
                self._conclude, writes, most, outcomes, retried, started
            )

    def _conclude(
        self,
        writes: list[_Write],
        most: int,
        outcomes: Sequence[Outcome],
        retried: tuple[type[Exception], ...],
        started: float,
    ) -> None:
        now, blocked, ended = self._loop.time(), list[_Write](), list[Outcome]()
        for write, outcome in zip(writes, outcomes, strict=True):
            _, future, deadline = write
            if future.done():
                continue
            # An `isinstance` that fails is slow, and nearly every outcome is a list.
            if type(outcome) is list or not isinstance(outcome, BaseException):
                future.set_result(outcome)
            elif isinstance(outcome, retried) and now < deadline:
                blocked.append(write)
                continue
            else:
                future.set_exception(outcome)
            ended.append(outcome)
        if len(writes) == self.max_writes and isinstance(last := outcomes[-1], retried):
            self._fail_overdue(last, now, blocked)
        if len(blocked) < len(writes):
            self._backoff.reset()
        has_new_writes = self._pending and len(blocked) < most
        self._pending[:0] = blocked
        self._few = max(_FEW, 2 * len(ended))
        if most == self.max_writes and len(blocked) > _FEW and Full in retried:
            self._try_all_at = now + len(blocked) * _PAUSE_PER_WRITE
            self._first_deadline = min(write[2] for write in self._pending)
        if blocked and not has_new_writes:
            first_deadline = min(write[2] for write in blocked)
            if most < self.max_writes:
                first_deadline = self._first_deadline
            due = min(now + self._backoff.next(), first_deadline)
            self._retry = self._loop.call_at(due, self._commit)
        else:
            # Behind the callers that were just woken, so that their next writes come along.
            self._loop.call_soon(self._gather, 0)
        if ended and self._on_commit is not None:
            self._on_commit(time.perf_counter() - started, ended)

    def _fail_overdue(self, error: BaseException, now: float, blocked: list[_Write]) -> None:
        """Writes behind a full batch that is blocked must not each wait for a try of their own."""
        if now < self._first_deadline:
            return
        for _, future, deadline in self._pending:
            if deadline <= now and not future.done():
                future.set_exception(error)
        self._pending = [write for write in self._pending if not write[1].done()]
        self._first_deadline = min((write[2] for write in blocked + self._pending), default=inf)


# Each exists only while it has writes, so that it keeps no queue open.
_batchers: dict[tuple[asyncio.AbstractEventLoop, Queue[Any]], Batcher] = {}


def batcher_of(queue: Queue[Any]) -> Batcher:
    """The one that the running loop's writers to `queue` share. Submit to it before any await."""
    key = asyncio.get_running_loop(), queue
    if (batcher := _batchers.get(key)) is None:
        for other in list(_batchers):
            if other[0].is_closed():
                _batchers.pop(other, None)
        batcher = _batchers[key] = Batcher(queue, on_idle=partial(_batchers.pop, key, None))
        batcher.start()  # So that it goes even if it gets no write.
    return batcher

"""`Gate`: JetStream cannot pass over a message, so a job that must wait is claimed and put off."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol, cast

from stowq._backend.queue import Message, Queue, Reader, Record
from stowq._backend.tasks import Permit, TaskLimits, Worker
from stowq._native import Retry

# Each pair is the wait of the first job in line, and the longest gap between those behind it.
_FOR_A_SLOT = 0.025, 0.01
_FOR_A_NEWER_WORKER = 2.0, 0.004
# Jobs that come back go before fresh ones. However slow the store, they get a quarter of the time.
_PACE_IN_ROUNDS = 4
_SHORTEST_ROUND = 0.00001
# More jobs come back than can start, so that those which were cancelled meanwhile leave no hole.
_JOBS_PER_START = 16
# A long line is packed closer, so that its jobs still come back about this often.
_ROUND_SECONDS = 600
# Neither of those makes a line cost more than 200 returns a second.
_CHEAP_STEP = 0.005
# Jobs that are due this close together come back at once, with one wake-up.
_GRAIN = 0.01
_STRETCH_SECONDS = 1


class Limits(Protocol):
    """The counts on the server. Neither call waits for its limit."""

    def take_turn(self, task: str, count: int, period: float) -> float:
        """Count a start and return 0, or return the seconds until it is worth asking again."""

    def take_slot(self, task: str, limit: int) -> Callable[[], object] | None:
        """One of `limit` slots, as the function that frees it."""


class Gate:
    """`stowq._backend.tasks.Gate` describes its methods."""

    def __init__(self, worker: Worker, limits: Limits, queue: Callable[[str], Queue[Any]]) -> None:
        self._worker, self._limits, self._queue = worker, limits, queue
        self._lines: dict[tuple[str, str, str], _Line] = {}
        self._round = _SHORTEST_ROUND
        """How long it takes to receive a job and put it off."""
        self._limited_until = 0.0
        """The Unix time at which the last job that a limit put off comes back."""
        # These three are of a run: jobs that are put off one after another.
        self._checked: set[_Line] = set()
        self._last_put_off: float | None = None
        self._is_in_run = False

    def open(self, queue: str, rank: int) -> Reader[Any]:
        """Tasks share a queue but not a retry policy, so the queue itself gives up on none."""
        return self._queue(queue).reader(retry=Retry(attempts=None))

    def receive(self, queue: str, reader: Reader[Any]) -> Message[Any] | None:
        if not self._is_in_run:
            self._checked.clear()
            self._last_put_off = None
        self._is_in_run = False
        while message := reader.try_recv():
            if not cast("Any", self._queue(queue))._inner.is_expired(message):
                break
            try:
                self._worker.expire(queue, message)
            except BaseException:
                message.release(delay=1)
                raise
        return message

    def admit(self, queue: str, message: Message[Any], task: TaskLimits | None) -> Permit | None:
        if task is None:
            line = self._line(queue, message.headers["task"], "task")
            self._put_off(line, queue, message, *self._at_our_pace(*_FOR_A_NEWER_WORKER))
            return None
        line, free_slot = self._line(queue, task.name, "rate"), None
        wait, gap = line.wait_left(time.time()), 0.0
        try:
            if task.concurrency and not wait:
                free_slot = self._limits.take_slot(task.name, task.concurrency)
                if not free_slot:
                    line = self._line(queue, task.name, "slot")
                    wait, gap = self._at_our_pace(*_FOR_A_SLOT)
            if task.rate and not gap:
                starts, period = task.rate
                wait = wait or self._limits.take_turn(task.name, starts, period)
                gap = period / starts
            if not wait:
                free, free_slot = free_slot or (lambda: None), None
                return Permit(free, free)  # It is the last check, so a turn is seldom wasted.
        finally:
            if free_slot:
                free_slot()
        due = self._put_off(line, queue, message, wait, gap)
        self._limited_until = max(self._limited_until, due)
        return None

    def expired(self, queue: str, limit: int) -> Sequence[Record[Any]]:
        """A job that was put off comes back at its expiry."""
        return []

    def review(self) -> None:
        """Each job that comes back is looked at anew."""

    def is_waiting(self) -> bool:
        return time.time() < self._limited_until + _GRAIN

    def next_turn(self) -> float:
        """The jobs that wait are delayed ones, and their queues keep the time."""
        return inf

    def close(self) -> None:
        pass

    def _line(self, queue: str, task: str, waits_for: str) -> _Line:
        key = queue, task, waits_for
        return self._lines.get(key) or self._lines.setdefault(key, _Line())

    def _at_our_pace(self, wait: float, gap: float) -> tuple[float, float]:
        pace = _PACE_IN_ROUNDS * self._round
        return max(wait, pace), max(gap, pace)

    def _put_off(
        self, line: _Line, queue: str, message: Message[Any], wait: float, gap: float
    ) -> float:
        """Give the job back at no cost in attempts, and return the Unix time of its return."""

        def is_gone(position: int) -> bool:
            progress = self._queue(queue)._inner.progress(position)
            return progress is None or progress.state == "settled"

        # To keep up with its limit, a line may take half of the time instead of a quarter.
        pace = min(_PACE_IN_ROUNDS * self._round, max(gap, 2 * self._round))
        now = time.time()
        if self._last_put_off is not None:
            # It grows by doubling, so that one stall does not spread out the whole line.
            self._round = max(min(now - self._last_put_off, 2 * self._round), _SHORTEST_ROUND)
        self._last_put_off, self._is_in_run = now, True
        # Once for a run of jobs, since each look is a round trip.
        if line not in self._checked:
            self._checked.add(line)
            line.check(now, message.position, is_gone)
        due = line.join(now, message.position, wait=wait, gap=gap, pace=pace)
        # Never so short that it rounds to nothing, and comes straight back.
        message.release(delay=max(due - time.time(), 0.001))
        return due


@dataclass(slots=True)
class _Stretch:
    """About a second of the line, and the position of its first job."""

    due: float
    position: int
    jobs: int = 0


class _Line:
    """The jobs of one task in one queue that this process has put off for one reason.

    Such a job returns to its queue with a delay, and nothing can call it back early. So the delays
    are spread out: some job is due at every moment at which one may start, and the cost of the
    others, which are put off again, stays bounded however many wait.
    """

    def __init__(self) -> None:
        self._stretches: deque[_Stretch] = deque()
        self._length = 0
        self._turn = 0.0
        """When the next job may start."""
        self._end = self._paced_end = self._joined = self._checked = 0.0
        self._newest = -1

    def wait_left(self, now: float) -> float:
        """For how long no job can start, as far as the last refusal tells."""
        return max(self._turn - now, 0) if now >= self._joined else 0

    def join(self, now: float, position: int, *, wait: float, gap: float, pace: float) -> float:
        """The Unix time at which one more job comes back.

        None can start for `wait` seconds, and after that one can every `gap`. The store can bear
        one return every `pace`.
        """
        if now < self._joined - 1:  # the clock was set back
            self._clear()
        self._joined, self._newest = now, max(self._newest, position)
        self._drop_returned(now)
        turn = now + wait
        if self._turn <= now or turn < self._turn - _GRAIN:
            self._turn = turn
            return turn
        wanted = min(gap / _JOBS_PER_START, _ROUND_SECONDS / (self._length + 1))
        self._end = max(self._end, now) + max(wanted, min(_CHEAP_STEP, gap / 2), pace)
        self._paced_end = max(self._paced_end, turn) + pace
        due = turn + max(_floor(self._end - turn, gap), _floor(self._paced_end - turn, _GRAIN))
        if not self._stretches or due >= self._stretches[-1].due + _STRETCH_SECONDS:
            self._stretches.append(_Stretch(due, position))
        self._stretches[-1].jobs += 1
        self._length += 1
        return due

    def check(self, now: float, position: int, is_gone: Callable[[int], bool]) -> None:
        """Before a job joins, start a new line if it would wait behind cancelled jobs.

        Three jobs stand for all. A needless new line only brings some jobs back early, once.
        """
        if position <= self._newest and 0 <= now - self._checked < _STRETCH_SECONDS:
            return
        self._checked = now
        self._drop_returned(now)
        stretches = self._stretches
        places = {0, len(stretches) // 2, len(stretches) - 1} if stretches else ()
        if any(is_gone(stretches[place].position) for place in places):
            self._clear()

    def _drop_returned(self, now: float) -> None:
        while self._stretches and self._stretches[0].due <= now:
            self._length -= self._stretches.popleft().jobs

    def _clear(self) -> None:
        self._stretches.clear()
        self._length = 0
        self._turn = self._end = self._paced_end = 0.0


def _floor(seconds: float, step: float) -> float:
    return max(seconds // step * step, 0)

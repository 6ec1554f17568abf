"""When jobs that cannot start yet come back.

Such a job returns to its queue with a delay, and nothing can call it back early. So the delays are
spread out: some job is due at every moment at which one may start, and the cost of the others,
which are put off again, stays bounded however many wait.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

# More jobs come back than can start, so that those which were cancelled meanwhile leave no hole.
_JOBS_PER_START = 16
# A long line is packed closer, so that its jobs still come back about this often.
_ROUND_SECONDS = 600
# Neither of those makes a line cost more than 200 returns a second.
_CHEAP_STEP = 0.005
# Jobs that are due this close together come back at once, with one wake-up.
_GRAIN = 0.01
_STRETCH_SECONDS = 1


@dataclass(slots=True)
class _Stretch:
    """About a second of the line, and the position of its first job."""

    due: float
    position: int
    jobs: int = 0


class Line:
    """The jobs of one task in one queue that this process has put off for one reason."""

    def __init__(self) -> None:
        self._stretches: deque[_Stretch] = deque()
        self._length = 0
        self._turn = 0.0
        """When the next job may start."""
        self._end = 0.0
        self._paced_end = 0.0
        self._joined = 0.0
        self._checked = 0.0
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

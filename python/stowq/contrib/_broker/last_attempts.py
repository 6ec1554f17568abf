"""Finds the messages that have run out of attempts, so that the framework can store their failure.

The queue makes them dead letters by itself, often because their holder has died and can tell
nobody. So a message is noted when it is received near its limit, and any worker looks for it later.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from stowq import DeadLetter, Message, Queue, Retry
from stowq._os.locks import NamedLock
from stowq._os.threads import attempt
from stowq.contrib._broker.directory import BrokerDirectory

# A report runs the user's code, which may raise, or kill this worker too.
_MOST_REPORTS = 3
# For the note of a message that was purged.
_NOTE_SECONDS = 30 * 86_400


class LastAttempts:
    """Those of one queue, for a reader with the policy `retry`."""

    def __init__(self, directory: BrokerDirectory, name: str, retry: Retry) -> None:
        self._directory, self._name, self._limit = directory, name, retry.attempts
        self._prefix = f"last:{json.dumps(name)}:"
        self._dead_lettered = 0

    def note(self, held: Message[Any]) -> None:
        """Call it before the message runs."""
        if self._is_near_limit(held):
            attempt(partial(self._write, held.position, 0))

    def forget(self, held: Message[Any]) -> None:
        """Call it before an ack or a rejection, whose outcome the framework knows."""
        if self._is_near_limit(held):
            attempt(partial(self._directory.values.delete, f"{self._prefix}{held.position}"))

    def report(self, tell: Callable[[DeadLetter[Any]], object]) -> None:
        """Call `tell` with each that has died, in one worker. It logs what that raises."""
        attempt(partial(self._report, tell))

    def _report(self, tell: Callable[[DeadLetter[Any]], object]) -> None:
        queue = self._directory.queue(self._name)
        if (count := queue.stats().dead_lettered) == self._dead_lettered:
            return
        lock = NamedLock(self._directory.root / "run" / "reports.lock")
        if lock.try_acquire():
            try:
                self._tell_of_noted(queue, tell)
            finally:
                lock.release()
            self._dead_lettered = count

    def _tell_of_noted(self, queue: Queue[Any], tell: Callable[[DeadLetter[Any]], object]) -> None:
        values = self._directory.values
        if not values.under(self._prefix):
            return
        for letter in queue.dead_letters():
            # Read only now, since a holder that rejects it forgets it first.
            if (reports := values.get(key := f"{self._prefix}{letter.position}")) is not None:
                if int(reports) < _MOST_REPORTS:
                    self._write(letter.position, int(reports) + 1)
                    tell(letter)
                values.delete(key)

    def _is_near_limit(self, held: Message[Any]) -> bool:
        # One attempt early, since a holder may die before it has written the note.
        return self._limit is not None and held.attempt >= max(self._limit - 1, 2)

    def _write(self, position: int, reports: int) -> None:
        self._directory.values.set(f"{self._prefix}{position}", b"%d" % reports, _NOTE_SECONDS)


def cause_of(letter: DeadLetter[Any]) -> str:
    """For the error that the framework stores."""
    return f"it is a dead letter after {letter.attempts} attempts: {letter.failures[-1].error}"

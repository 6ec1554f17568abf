"""Sleeps that never miss a signal.

Python runs a signal's handler between instructions. If the signal comes just before a thread goes
to sleep, nothing interrupts the sleep, and the handler waits for its end. So none may be long.
"""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threading import Lock

LONGEST_SLEEP = 0.25


def acquire(lock: Lock, timeout: float | None = None) -> bool:
    """Wait for `lock`, and say whether it came before the timeout."""
    left = inf if timeout is None else timeout
    end = monotonic() + left
    while not lock.acquire(timeout=min(left, LONGEST_SLEEP)):
        if (left := end - monotonic()) <= 0:
            return False
    return True

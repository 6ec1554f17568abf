"""Logging that an outage cannot turn into a flood."""

import logging
import math
import time
from collections import Counter

from stowq._errors import Error

_logger = logging.getLogger("stowq.streams")

_QUIET_SECONDS = 10


class ThrottledLog:
    """At most one line per level every few seconds, which counts those left out before it."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._last: dict[int, float] = {}
        self._left_out = Counter[int]()

    def log(self, level: int, text: str, *, trace: BaseException | None = None) -> None:
        now = time.monotonic()
        if now - self._last.get(level, -math.inf) < _QUIET_SECONDS:
            self._left_out[level] += 1
            return
        self._last[level] = now
        if count := self._left_out.pop(level, 0):
            text += f" ({count:,} more since the last line)"
        _logger.log(level, "%s: %s", self._subject, text, exc_info=trace)

    def exception(self, error: BaseException) -> None:
        """With a traceback only if it is not the kind of error that explains itself."""
        trace = None if isinstance(error, Error | OSError) else error
        self.log(logging.ERROR, str(error), trace=trace)

"""Whether a failure is the message's or the endpoint's, and when a relay may send. It does no I/O.

One message that fails says nothing about the endpoint, and follows its own schedule. Several in a
row open the breaker: from then on one probe goes at a time, and no message spends an attempt.
"""

import math
import time
from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from stowq._native import Message
from stowq.streams._relay.endpoint import Cause, DeliveryFailure
from stowq.streams._relay.health import Health
from stowq.streams._settings import RelaySettings

# So many messages that fail in a row are taken for an outage, whatever the answers were.
_OPENS_AT = 5
# The first wait for a probe is the relay's first wait for a retry, within these bounds.
_FIRST_WAIT = 0.05, 1.0
# A recovery is noticed within this time.
_LONGEST_WAIT = 10.0
# A probe is chosen from a page of so many ready messages at most, to get past poison ones.
_LARGEST_PAGE = 256
# A longer run of poison is paged through, this far at most.
_MOST_PAGES = 256
# How many messages that have had a turn as the probe are remembered.
_MOST_PROBED = 1024
# No probe may overtake an ordered message, so poison there looks like an outage. One such message
# is given up after this long, and the next after twice as long: a week costs eight.
_PATIENCE = 1800.0


class Verdict(Enum):
    CHARGE = auto()
    """The message spends an attempt."""
    SPARE = auto()
    GIVE_UP = auto()


class Breaker:
    """Changes `health`, which is all that the next leader needs."""

    def __init__(self, settings: RelaySettings, health: Health) -> None:
        self._health = health
        self._is_enabled = settings.circuit_breaker
        least, most = _FIRST_WAIT
        wait = most if settings.retry_backoff_ms is None else settings.retry_backoff_ms / 1000
        self._first_wait = min(max(wait, least), most)
        self.page_size = 1
        """Among how many ready messages the next probe should be chosen."""
        self._full_looks = 0
        self._probed: set[int] = set()
        self._suspects_end = 0
        """Probes have passed the messages before this position, which may be poison."""
        self._failed_suspects = 0

    @property
    def pages(self) -> int:
        """How many pages the next look for a probe should go through: 1, 2, 1, 4, 1, 2, 1, 8, ...

        A look that is twice as long comes half as often, so an outage costs little CPU.
        """
        return math.gcd(max(self._full_looks, 1), _MOST_PAGES)

    def choose(self, page: Collection[int]) -> int:
        """The position to probe with: the furthest of `page` that has not had a turn."""
        if len(self._probed) >= _MOST_PROBED:
            self._probed.clear()
        if self._probed.issuperset(page):
            self._probed.difference_update(page)
        chosen = max(set(page) - self._probed)
        self._probed.add(chosen)
        return chosen

    def note_success(self, position: int) -> bool:
        """Returns whether that has changed the relay's health."""
        health = self._health
        if health.is_open:
            # The endpoint may have been well all along, so these must not open the breaker again.
            self._suspects_end = max(self._probed, default=0) + 1
            self.page_size, self._full_looks, self._probed = 1, 0, set()
        else:
            # If it was a suspect, the run of poison ends here, or was an outage.
            self._suspects_end = min(self._suspects_end, position)
        self._failed_suspects = 0
        was_failing = health.failures > 0 or health.is_backing_off
        health.recover()
        return was_failing

    def note_failure(
        self, message: Message[Any], failure: DeliveryFailure, *, is_probe: bool, is_last: bool
    ) -> Verdict:
        """`is_last` says whether a charge would make `message` a dead letter."""
        health, cause = self._health, failure.cause
        health.last_error = failure.reason
        if cause is Cause.GONE:
            return Verdict.SPARE
        if cause is Cause.REFUSED:
            self.note_success(message.position)
        if cause in (Cause.REFUSED, Cause.UNSENDABLE):
            return Verdict.CHARGE
        was_told_to_wait = health.wait_left() > 0
        health.failures += 1
        if failure.slows_relay:
            health.hold_for(failure.retry_after)
        if health.is_open:
            return self._after_probe(message, failure) if is_probe else Verdict.SPARE
        if self._is_enabled and self._is_outage(message, cause, is_last=is_last):
            health.patience = _PATIENCE
            health.gives_up_at = time.time() + _PATIENCE
            self._wait_for_probe(self._first_wait, cause)
            return Verdict.SPARE
        return Verdict.SPARE if was_told_to_wait else Verdict.CHARGE

    def _is_outage(self, message: Message[Any], cause: Cause, *, is_last: bool) -> bool:
        failing = self._health.failing
        # Poison messages are retried side by side once the rest have gone, which is no news.
        is_news = message.attempt == 1
        if is_news and cause is Cause.UNCLEAR and message.position < self._suspects_end:
            # One success may have been a fluke, so it vouches for no more than a page.
            self._failed_suspects += 1
            is_news = self._failed_suspects > _LARGEST_PAGE
        if is_news or cause is Cause.UNREACHABLE:
            failing.add(message.position)
        if message.position not in failing:
            return False
        if cause is Cause.UNCLEAR:
            return len(failing) >= _OPENS_AT
        return len(failing) > 1 and (is_last or self._health.failures >= _OPENS_AT)

    def _after_probe(self, message: Message[Any], failure: DeliveryFailure) -> Verdict:
        health, now = self._health, time.time()
        self._wait_for_probe(min(2 * health.probe_wait, _LONGEST_WAIT), failure.cause)
        if failure.cause is Cause.UNREACHABLE or failure.slows_relay:
            health.gives_up_at = now + health.patience
        elif message.key is not None and now >= health.gives_up_at:
            health.patience *= 2
            health.gives_up_at = now + health.patience
            return Verdict.GIVE_UP
        return Verdict.SPARE

    def _wait_for_probe(self, seconds: float, cause: Cause) -> None:
        self._health.probe_wait = seconds
        self._health.hold_for(seconds)
        # An endpoint that takes no connection has seen no message, so there is none to get past.
        # The page does not shrink, since an earlier probe may be what took the endpoint down.
        if cause is Cause.UNREACHABLE:
            self._full_looks = 0
        else:
            self.page_size = min(8 * self.page_size, _LARGEST_PAGE)
            self._full_looks += self.page_size == _LARGEST_PAGE

"""Handing out suspected poison messages alone, for a limited time."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from time import monotonic

from stowq.pure._delivery import Group
from stowq.pure._events import DEATHS_TO_GO_ALONE, HELD

_SECONDS = 4.5

_log = logging.getLogger("stowq")


class Isolation:
    """Only a death makes a suspect, so a handle's are all there from its opening."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._end: float | None = None

    def time_left(self) -> float:
        """Until `rule` changes by itself."""
        left = 0 if self._end is None else self._end - monotonic()
        return left if left > 0 else math.inf

    def rule(self, groups: Iterable[Group]) -> tuple[bool, bool]:
        """Whether the process may claim anything now, and whether that may be a suspect."""
        states = [group.ledger.state for group in groups]
        if self._end is None:
            if not any(state.suspects for state in states):
                return True, False
            self._end = monotonic() + _SECONDS
            _log.warning("isolating suspected poison messages of the queue %s", self._path)
        holds = [hold for state in states for hold in state.claims.values()]
        if monotonic() < self._end:
            return not any(hold.alone for hold in holds), not holds
        # The next death of a suspect that is out of attempts must be its alone among the suspects.
        return True, not any(
            entry.attempts > (state.claims[entry.standing[1]].max_attempts or math.inf)
            for state in states
            if state.suspects
            for entry in state.entries.values()
            if entry.standing[0] == HELD and entry.deaths >= DEATHS_TO_GO_ALONE
        )

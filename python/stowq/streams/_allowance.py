"""The descriptors that streams may have, so that some are always left to answer requests with."""

from __future__ import annotations

import logging

from stowq._os import descriptors
from stowq.streams._log import Complaints
from stowq.streams._settings import StreamSettings

# Its directory, its queue's lock and newest section, and the lock that says that it is open.
_PER_STREAM = 4
# Its turn, its ledger, the two ends of its reader's pipe, and a connection.
_PER_RELAY = 5
_LEAST_SPARE = 64


class Allowance:
    def __init__(self, subject: str) -> None:
        self._granted: dict[str, int] = {}
        self._complaints = Complaints(subject)

    def shortage(self, *, streams: int = 0, relays: int = 0) -> str | None:
        """Why so many more cannot be opened, or None if they can."""
        limit = descriptors.limit()
        wanted = sum(self._granted.values()) + streams * _PER_STREAM + relays * _PER_RELAY
        if wanted <= limit - max(_LEAST_SPARE, limit // 4):
            return None
        return (
            f"the server may open {limit:,} files, which is too few for more streams and relays: "
            f"raise `ulimit -n`, by {2 * _PER_STREAM} for each stream and {2 * _PER_RELAY} for "
            "each relay"
        )

    def grant(self, stream: StreamSettings) -> str | None:
        """Set aside what `stream` needs. Returns the shortage, which is logged, if there is one."""
        self.give_back(stream)
        if shortage := self.shortage(streams=1, relays=len(stream.relays)):
            text = f"the stream {stream.stream_id!r} is unavailable: {shortage}"
            self._complaints.log(logging.ERROR, text)
        else:
            self._granted[stream.uid] = _needs(stream)
        return shortage

    def update(self, stream: StreamSettings) -> None:
        if stream.uid in self._granted:
            self._granted[stream.uid] = _needs(stream)

    def give_back(self, stream: StreamSettings) -> None:
        self._granted.pop(stream.uid, None)


def _needs(stream: StreamSettings) -> int:
    return _PER_STREAM + _PER_RELAY * len(stream.relays)

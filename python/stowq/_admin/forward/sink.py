"""What a broker must offer to be forwarded to."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple, Protocol, Self

from stowq._backend.queue import Record


class Waiting(Exception):
    """The broker is away or has no room. Calling again goes on from where the call stopped."""


class Copy(NamedTuple):
    """What is sent of a message. It outlives the hold on it."""

    id: str
    """The same each time that the message is sent, with nothing to remember."""
    body: bytes
    codec: str
    key: str | None
    headers: dict[str, str]
    time: datetime

    @classmethod
    def of(cls, source: str, record: Record[Any]) -> Self:
        # The time and the body tell apart the directories of two machines, and a mended message.
        body, key, time = record.raw, record.key, record.timestamp
        digest = sha256(f"{source} {record.position} {time} {key!r} ".encode())
        digest.update(body)
        return cls(digest.hexdigest()[:32], body, record.codec, key, record.headers, time)


class Sending(Protocol):
    def finish(self) -> dict[int, str]:
        """Returns once all is confirmed, with the reasons for what can never be taken, by index."""


class Sink(Protocol):
    def connect(self, sources: Sequence[str]) -> None:
        """Reach the broker, and get ready for these queues. Others may follow."""

    def send(self, source: str, copies: Sequence[Copy]) -> Sending:
        """Begin to store messages of the queue `source`, keeping the order of each key."""

    def close(self) -> None: ...

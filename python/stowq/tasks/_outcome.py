"""What is stored about a job that has succeeded or was cancelled. A dead job is a dead letter."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

import msgspec

NOTHING = msgspec.Raw(msgspec.msgpack.encode(None))


class Outcome(msgspec.Struct, array_like=True, gc=False):
    state: Literal["succeeded", "cancelled"]
    task: str | None
    attempts: int
    failures: list[tuple[datetime, str, str | None]]
    enqueued: datetime | None
    started: float | None
    finished: float
    value: msgspec.Raw = NOTHING
    identity: str | None = None
    """See `_ids.identity`. None in a result that stowq 0.1 stored."""


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Outcome).decode

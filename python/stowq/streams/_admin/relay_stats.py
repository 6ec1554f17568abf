"""A relay's figures: the counts of its groups, and what its leader knows of the endpoint."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from stowq._errors import NotFound
from stowq._queue.queue import Queue
from stowq.streams._admin.responses import ResponseBody
from stowq.streams._relay import health
from stowq.streams._settings import RelaySettings
from stowq.streams._stream import Stream


class RelayStats(ResponseBody):
    config_id: int
    ready: int
    delayed: int
    in_flight: int
    dead: int
    relayed: int
    dropped: int
    oldest_age_seconds: float | None
    paused: bool
    state: Literal["running", "backingOff", "paused"]
    consecutive_failures: int
    last_error: str | None = Field(description="It stays when the endpoint works again.")
    next_attempt_at: datetime | None = Field(description="While the relay backs off.")
    filtered: int
    replays: int = Field(description="Replays of ranges and positions that have not ended.")


def figures(stream: Stream, relay: RelaySettings, queue: Queue[Any]) -> dict[str, Any]:
    """For `RelayStats`, and for the table in `stowq._prometheus`. It blocks."""
    counts, known = asdict(queue.stats(relay.group)), health.load(stream, relay)
    counts["acked"] += relay.replays.relayed
    counts["dead_lettered"] += relay.replays.failed
    for replay in relay.replays.waiting:
        with suppress(NotFound):  # It has ended just now.
            stats = queue.stats(replay.group)
            begun = {
                name: getattr(stats, name)
                for name in ("delayed", "in_flight", "acked", "dead_lettered")
            }
            # Its group also has the messages that were not chosen, so its own `ready` is too high.
            for name, count in (*begun.items(), ("ready", replay.count - sum(begun.values()))):
                counts[name] += max(count, 0)
    # After a Retry-After, the leader waits for a success, which an idle relay never has.
    is_backing_off = known.is_open or known.wait_left() > 0
    state = "paused" if counts["paused"] else "backingOff" if is_backing_off else "running"
    is_due = state == "backingOff"
    return counts | {
        "config_id": relay.config_id,
        "relayed": counts["acked"],
        "oldest_age_seconds": counts["oldest_age"],
        "state": state,
        "backing_off": is_backing_off,
        "consecutive_failures": known.failures,
        "last_error": known.last_error,
        "next_attempt_at": datetime.fromtimestamp(known.held_until, UTC) if is_due else None,
        "filtered": known.filtered,
        "replays": len(relay.replays.waiting),
    }

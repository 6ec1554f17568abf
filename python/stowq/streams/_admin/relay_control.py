"""The routes that pause and resume a relay, replay messages through it, and rotate its secret."""

from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from fastapi import APIRouter

from stowq._errors import NotFound
from stowq._os import loops
from stowq._queue.queue import Queue
from stowq.streams import _changes
from stowq.streams._admin import relay_stats, requests
from stowq.streams._admin.relay_stats import RelayStats
from stowq.streams._admin.responses import Count, SigningSecret
from stowq.streams._admin.routes import TheRegistry, TheRelay, TheStream
from stowq.streams._changes import Conflict, first_kept
from stowq.streams._refusals import Refusal
from stowq.streams._relay import health
from stowq.streams._settings import RelaySettings, Span
from stowq.streams._signatures import new_secret
from stowq.streams._stream import Stream

router = APIRouter(prefix="/admin/streams/{streamId}/relays/{configId}", tags=["relays"])

# The finest step of a message's time.
_TICK = timedelta(microseconds=1)
# They are stored in the settings.
_MAX_SPANS = 1000
# From 2017 to 2096.
_UNIX_SECONDS = range(1_500_000_000, 4_000_000_000)


@router.put("/pause", operation_id="pause_relay_by_put")
@router.post("/pause")
async def pause_relay(stream: TheStream, relay: TheRelay) -> RelayStats:
    """Start no more deliveries. Messages wait, and none expires."""
    await stream.call(lambda queue: queue.pause(relay.group))
    return await _stats(stream, relay)


@router.put("/resume", operation_id="resume_relay_by_put")
@router.post("/resume")
async def resume_relay(registry: TheRegistry, stream: TheStream, relay: TheRelay) -> RelayStats:
    """End a pause, and also a back-off, so that the endpoint is tried at once."""
    if (await loops.run(partial(health.load, stream, relay))).is_backing_off:
        relay = await registry.change(_changes.restart_relay, stream.id, relay.config_id)
    await stream.call(partial(_resume, relay))
    return await _stats(stream, relay)


def _resume(relay: RelaySettings, queue: Queue[Any]) -> None:
    queue.resume(relay.group)
    for replay in relay.replays.waiting:  # `stowq pause` pauses all of a stream's groups.
        with suppress(NotFound):  # It has ended just now.
            queue.resume(replay.group)


async def _stats(stream: Stream, relay: RelaySettings) -> RelayStats:
    return RelayStats(**await stream.call(partial(relay_stats.figures, stream, relay)))


@router.post("/secret/rotate")
async def rotate_signing_secret(
    registry: TheRegistry,
    stream: TheStream,
    relay: TheRelay,
    body: requests.SecretRotation | None = None,
) -> SigningSecret:
    """Sign with a new secret, and for `overlapSeconds` with the old one as well."""
    body = body or requests.SecretRotation()
    secret = body.signing_secret or new_secret()
    fields = {"signingSecret": secret, "overlapSeconds": body.overlap_seconds}
    await registry.change(_changes.change_relay, stream.id, relay.config_id, fields)
    return SigningSecret(signing_secret=secret)


@router.post("/replay")
async def replay_messages(
    registry: TheRegistry, stream: TheStream, relay: TheRelay, body: requests.ReplayChoice
) -> Count:
    """Send kept messages again through this relay: from a time on, a range, or `positions`."""
    if isinstance(body.start, datetime) and body.end is None:
        return Count(count=await stream.call(partial(_rewind, stream, relay, body.start)))
    spans, waiting = await stream.call(
        lambda queue: _without_waiting(_spans(body, queue), relay, queue)
    )
    added = await registry.change(_changes.add_replay, stream.id, relay.config_id, spans)
    return Count(count=added + waiting)


@router.delete("/replay")
async def cancel_replays(registry: TheRegistry, stream: TheStream, relay: TheRelay) -> Count:
    """Give up the replays of ranges and positions that have not ended, and count them."""
    groups = [each.group for each in relay.replays.waiting]
    await stream.check_lock()
    await registry.change(_changes.end_replays, stream.id, relay.config_id, groups)
    return Count(count=len(groups))


def _rewind(stream: Stream, relay: RelaySettings, time: datetime, queue: Queue[Any]) -> int:
    start = max(queue._inner.locate(time), first_kept(queue, stream.settings.retention))
    if not (count := queue._inner.count(start, queue._inner.locate("latest"))):
        return 0
    floor, unsettled = queue._inner.backlog(relay.group)
    if unsettled and queue._inner.count(floor, max(floor, start)):
        raise Conflict(
            f"relay {relay.config_id} has yet to deliver earlier messages, which a replay "
            "would skip; wait for them, replay from an earlier time, or give `to` as well"
        )
    queue.seek(start, group=relay.group)
    return count


def _spans(choice: requests.ReplayChoice, queue: Queue[Any]) -> list[Span]:
    if choice.positions is None:
        start, end = choice.start or 0, choice.end
        assert end is not None
        for name, bound in (("from", start), ("to", end)):
            if isinstance(bound, int) and _is_unix_time(bound, queue):
                raise Refusal(
                    400,
                    f"{name}: a number is a position, and this looks like a Unix time; give a time "
                    "such as 2030-01-31T09:00:00Z",
                )
        if isinstance(start, datetime):
            start = queue._inner.locate(start)
        return [(start, queue._inner.locate(end + _TICK) if isinstance(end, datetime) else end + 1)]
    spans: list[Span] = []
    for position in sorted(set(choice.positions)):
        first = spans.pop()[0] if spans and spans[-1][1] == position else position
        spans.append((first, position + 1))
    return spans


def _is_unix_time(number: int, queue: Queue[Any]) -> bool:
    """In seconds or milliseconds, and past every position."""
    is_like = number in _UNIX_SECONDS or number // 1000 in _UNIX_SECONDS
    return is_like and number > queue._inner.locate("latest")


def _without_waiting(
    chosen: list[Span], relay: RelaySettings, queue: Queue[Any]
) -> tuple[list[Span], int]:
    """`chosen` less the messages that the relay has yet to deliver, and how many those are.

    This cannot be left until the replay gets to them: by then they look like all the delivered.
    """
    inner = queue._inner
    latest, (floor, _) = inner.locate("latest"), inner.backlog(relay.group)
    spans: list[Span] = []
    waiting = 0

    def keep(start: int, end: int) -> None:
        if start < end and inner.count(start, end):
            spans.append((start, end))
        if len(spans) > _MAX_SPANS:
            raise Conflict(
                f"messages that {relay.label} has yet to deliver cut the range into more than "
                f"{_MAX_SPANS:,} parts, which is the limit; replay a smaller range"
            )

    for start, chosen_end in chosen:
        position, end = max(start, floor), min(chosen_end, latest)
        while position < end:
            progress = inner.progress(position, relay.group)
            if progress is None or progress.state in ("settled", "dead"):
                position = inner.locate(position + 1)
            else:
                keep(start, position)
                waiting += 1
                start = position = position + 1
        keep(start, end)
    return spans, waiting
